"""Inkling 2's model config, from which Bridge builds a hybrid model with two layers for each of its own."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables import inkling2_keys
from reloom.layouts.megatron.providers.base import Provider, paired_layers
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.tables.base import is_on
from reloom.model.blocks.depth_mixing import MixingAttention, MixingExperts
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision import VISION
from reloom.model.vision_settings import section, vision_settings

_LOCAL, _WINDOW = "inkling2_local_layers", "inkling2_sliding_window"
_ALWAYS = ("inkling2_value_norm", "inkling2_attn_res_normalize_values")  # transformers cannot turn these off.
_IDLE = ("inkling2_compile_ops", "freeze_language_model", "freeze_vision_model", "freeze_vision_projection")
_FIXED_IN_CODE = dict.fromkeys(
    ("hidden_act", "num_channels", "rope_theta", "rope_parameters", "intermediate_size")
)


def _read(args: Config, fields: Fields) -> Fields:
    for name in _ALWAYS:
        if not is_on(args, name):
            raise ReloomError(f"The run's {name} is off, and transformers' Inkling 2 always has it.")
    if fields["feed"] is not Experts or not isinstance(local := args.get(_LOCAL) or [], list | tuple):
        raise ReloomError(f"The run should have experts in every layer, and a list as its {_LOCAL}.")
    slides = [layer in local for layer in range(fields["layers"])]
    tower = inkling2_keys.whole_tower({**section(args, "vision_config"), **_FIXED_IN_CODE})
    return (
        inkling2_keys.layer_fields(slides, setting(args, _WINDOW, int))
        | vision_settings("inkling", {"vision_config": tower, "image_token_id": args.get("image_token_id")})
        | {"feed": MixingExperts}
    )


def _write(structure: Structure) -> dict[str, Any]:
    windows, tower = structure.each("window"), structure["vision_config"]
    return {
        **paired_layers(structure),
        **dict.fromkeys(_ALWAYS, True),
        **dict.fromkeys(("window_size", "window_attn_skip_freq")),
        _LOCAL: [layer for layer, window in enumerate(windows) if window],
        _WINDOW: max(windows) or 1024,
        "vision_config": {**tower, **inkling2_keys.published_tower(tower)},
        "image_token_id": structure["vision_links"]["image_token_id"],
        # Otherwise the experts would not call the activation that its spec gives them.
        "use_te_activation_func": True,
        "bias_gelu_fusion": False,
        "moe_token_dispatcher_type": "alltoall",
    }


INKLING2 = Provider(
    classes=["inkling.inkling2_config.Inkling2ModelConfig"],
    builder="inkling.inkling2_builder.Inkling2ModelBuilder",
    transformer="inkling.inkling2_config.Inkling2TransformerConfig",
    fixed={"vision": "inkling", "mixer": MixingAttention, "embedding_norm": True},
    settings=[
        Derived((_LOCAL, _WINDOW, "vision_config", "image_token_id", *_ALWAYS, *_IDLE), _read, _write),
        Key("inkling2_rel_dim", "distance_size"),
        Key("inkling2_rel_extent", "distance_reach"),
        Key("inkling2_qk_clip_threshold", "qk_clip"),
        Key("inkling2_rel_clip_threshold", "distance_clip"),
        Key("inkling2_log_scaling_alpha", "late_growth", default=0.1),
        Key("inkling2_log_scaling_n_floor", "late_growth_start"),
        Key("inkling2_sconv_kernel_size", "conv_kernel"),
        Key("inkling2_attn_res_block_size", "depth_span"),
        # Bridge takes a cap of zero for none, and transformers would divide by it.
        Key("inkling2_mlp_gate_softcap", "gate_cap"),
        Key("inkling2_mlp_up_softcap", "up_cap"),
        Key("inkling2_final_logit_softcap", "logit_cap"),
        Key("inkling2_unpadded_vocab_size", "output_tokens", default=lambda fields: fields["vocab_size"]),
    ],
    tower=[Rule("vision.", VISION), Rule("embed_norm", "embedding.norm", state_of="embed_norm")],
    renaming=Renaming(layers_for_each=2),
    lacks=["--pp", "--etp"],
    keeps_groups_whole=True,
    numbers_layers=True,
)
