"""What the families with gated DeltaNet layers share."""

from collections.abc import Sequence
from typing import Any

from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import FULL, layer_types
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.delta_net import DeltaNet
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.family import Family
from reloom.model.layering import per_layer
from reloom.model.packing import Pack, Rule
from reloom.model.structure import Structure

_LINEAR = "linear_attention"


def _read_mixers(config: Config, fields: Fields) -> Fields:
    every = setting({"full_attention_interval": 4, **config}, "full_attention_interval", int)
    types = layer_types(
        config, fields, (FULL, _LINEAR), lambda layer: _LINEAR if (layer + 1) % every else FULL
    )
    return {"mixer": per_layer(Attention if kind == FULL else DeltaNet for kind in types)}


def _write_mixers(structure: Structure) -> dict[str, Any]:
    types = [_LINEAR if mixer and issubclass(mixer, DeltaNet) else FULL for mixer in structure.each("mixer")]
    every = types.index(FULL) + 1 if FULL in types else len(types) + 1
    is_regular = all((kind == FULL) == ((layer + 1) % every == 0) for layer, kind in enumerate(types))
    # Megatron-Bridge and SGLang read the interval alone.
    return {"layer_types": types} | ({"full_attention_interval": every} if is_regular else {})


MIXERS = Derived(("layer_types", "full_attention_interval"), _read_mixers, _write_mixers)
SIZES: list[Setting] = [
    Key("linear_num_key_heads", "delta_key_heads", default=16),
    Key("linear_key_head_dim", "delta_key_size", default=128),
    Key("linear_num_value_heads", "delta_value_heads", default=32),
    Key("linear_value_head_dim", "delta_value_size", default=128),
    Key("linear_conv_kernel_dim", "delta_kernel", default=4),
]

LAYER = [
    Rule("self_attn.q_proj", Pack("attention.query", "attention.gate", per="head")),
    Rule("input_layernorm", "delta.norm"),
    Rule("linear_attn.conv1d", Pack("delta.query_conv", "delta.key_conv", "delta.value_conv")),
    Rule("linear_attn.A_log", "delta.log_decay.weight"),
    Rule("linear_attn.dt_bias", "delta.step.bias"),
    Rule("linear_attn.norm", "delta.output_norm"),
    Rule("linear_attn.out_proj", "delta.output"),
]
PREDICTION = [
    Rule("mtp.pre_fc_norm_embedding", "predictions.{}.prediction.embedding_norm"),
    Rule("mtp.pre_fc_norm_hidden", "predictions.{}.prediction.hidden_norm"),
    Rule("mtp.fc", "predictions.{}.prediction.projection"),
    Rule("mtp.norm", "predictions.{}.prediction.final_norm"),
]


def family(
    model_type: str, stem: str, settings: Sequence[Setting], layer: Sequence[Rule], **more: Any
) -> Family:
    """`layer` names DeltaNet's input projections, in which these families differ."""
    return decoder_family(
        model_type,
        stem,
        [MIXERS, *SIZES, *settings],
        [*LAYER, *layer],
        predictions="mtp.layers.{}.",
        outside=PREDICTION,
        # All but the norm of DeltaNet's output.
        centred=["*.norm.weight", "*final_norm.weight", "*.attention.*", "*.prediction.*"],
        prediction_mixer=Attention,
        qk_norm=True,
        attention_gate=True,
        **more,
    )
