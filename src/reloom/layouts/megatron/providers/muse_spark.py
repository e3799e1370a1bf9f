"""Muse Spark's model config. Bridge builds a hybrid model from it, and wraps transformers' own towers."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers.base import UNSTRETCHED, Provider, paired_layers, require_unstretched
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.tables.base import is_on
from reloom.model.blocks.gated_residual import GatedResidualAttention, GatedResidualExperts
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision import VISION
from reloom.model.vision_settings import section, vision_settings

_SOURCE, _SCALE = "hf_config", "softmax_scale"
_FROZEN = tuple(
    f"freeze_{part}" for part in ("language_model", "vision_model", "audio_model", "vision_projection")
)


def _read_layers(args: Config, fields: Fields) -> Fields:
    require_unstretched(fields)
    if not fields.get("expert_latent_size") or not all(args.get("moe_layer_freq") or [0]):
        raise ReloomError("The run should have experts on a latent in every layer, as Muse Spark has.")
    root = fields["head_size"] ** 0.5
    # The last digits are left out, so that the config gets the number back that it had.
    return {"query_scale": float(f"{setting(args, _SCALE, float, 1 / root) * root:.14g}")}


def _write_layers(structure: Structure) -> dict[str, Any]:
    scale = structure["query_scale"] / structure["head_size"] ** 0.5
    return paired_layers(structure) | UNSTRETCHED | {_SCALE: scale, "position_embedding_type": "rope"}


def _read_towers(args: Config, fields: Fields) -> Fields:
    if is_on(args, "hf_model_text_only"):
        return {"vision": ""}
    return vision_settings("muse", section(args, _SOURCE))


def _write_towers(structure: Structure) -> dict[str, Any]:
    """transformers checks these two sizes as it builds the towers. Bridge's export fills in the others."""
    text = {"hidden_size": structure["hidden_size"], "num_attention_heads": structure["heads"]}
    config = {"model_type": "muse_spark", "architectures": ["MuseSparkForConditionalGeneration"]}
    towers = {"vision_config": structure["vision_config"], **structure["vision_links"]}
    return {_SOURCE: config | towers | {"text_config": text}}


MUSE_SPARK = Provider(
    classes=["muse_spark_open.muse_spark_open_config.MuseSparkModelConfig"],
    builder="muse_spark_open.MuseSparkModelBuilder",
    transformer="muse_spark_open.muse_spark_open_config.MuseSparkTransformerConfig",
    fixed={"vision": "muse", "mixer": GatedResidualAttention, "feed": GatedResidualExperts},
    settings=[
        Derived((_SCALE,), _read_layers, _write_layers),
        Derived((_SOURCE, *_FROZEN), _read_towers, _write_towers),
        Key("output_multiplier", "logit_multiplier", default=0.19611613513818404),
        Key("post_norm_epsilon", "output_norm_eps", default=1e-8),
        Key("residual_gate_temperature", "residual_temperature", default=0.3),
        Key("final_logit_softcapping", "logit_cap", default=20.0, null=0.0),
    ],
    tower=[Rule("", VISION)],
    renaming=Renaming(layers_for_each=2),
    lacks=["--pp", "--etp"],
    numbers_layers=True,
)
