"""Kimi's vision tower, whose own code and transformers spell its settings and name its tensors differently."""

from typing import Any

from reloom.errors import Unmapped
from reloom.model.config import Config, agreed
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.vision_settings import section

_TOWER = "vision_config"
_SIZES = ("num_attention_heads", "num_hidden_layers", "hidden_size", "intermediate_size")
# Each pair is transformers' key and the published one, by the section that holds it.
_TWINS = [
    *(((_TOWER, key), (_TOWER, f"vt_{key}")) for key in _SIZES),
    *(
        ((_TOWER, f"pos_emb_{axis}"), (_TOWER, f"init_pos_emb_{axis}"))
        for axis in ("height", "width", "time")
    ),
    (("", "projection_hidden_size"), (_TOWER, "mm_hidden_size")),
    (("", "projection_layer_norm_eps"), (_TOWER, "projector_ln_eps")),
    (("", "image_token_id"), ("", "media_placeholder_token_id")),
]
# The model's own code and serving engines obey these; transformers has only these values.
_USUAL = {"pos_emb_type": "divided_fixed", "video_attn_type": "spatial_temporal", "merge_type": "sd2_tpool"}
_USUAL |= {"mm_projector_type": "patchmerger", "projector_hidden_act": "gelu"}

_QKV = Pack("attn.q_proj", "attn.k_proj", "attn.v_proj")
_LAYER = {"norm0": "norm1", "norm1": "norm2", "wo": "attn.proj", "mlp.fc0": "mlp.fc1", "mlp.fc1": "mlp.fc2"}
# The roles are transformers' names in memory.
NAMES = [
    Rule("vision_tower.patch_embed.proj", "vision_tower.patch_embed.proj"),
    Rule("vision_tower.patch_embed.pos_emb.weight", "vision_tower.patch_embed.pos_emb.weight"),
    *within(
        "vision_tower.encoder.blocks.{}.",
        "vision_tower.layers.{}.",
        [Rule("wqkv", _QKV, paired=True), *(Rule(name, role) for name, role in _LAYER.items())],
    ),
    Rule("vision_tower.encoder.final_layernorm", "vision_tower.final_layernorm"),
    Rule("mm_projector.pre_norm", "mm_projector.pre_norm"),
    Rule("mm_projector.proj.0", "mm_projector.in_proj"),
    Rule("mm_projector.proj.2", "mm_projector.out_proj"),
]
LIVE = [
    *(Rule(role, role) for rule in NAMES for role in rule.roles),
    Rule("vision_tower.patch_embed.pos_emb.position_embeddings", "vision_tower.patch_embed.pos_emb.weight"),
]


def in_both_spellings(config: Config) -> dict[str, Any]:
    parts = {"": dict(config), _TOWER: dict(section(config, _TOWER))}
    for key, usual in _USUAL.items():
        if (value := parts[_TOWER].get(key)) not in (None, usual):
            raise Unmapped(f"The tower's {key} is {value!r:.80}, and transformers has only {usual}.")
    for twins in _TWINS:
        if (value := agreed({key: parts[part].get(key) for part, key in twins})) is not None:
            for part, key in twins:
                parts[part][key] = value
    return parts[""] | ({_TOWER: parts[_TOWER]} if parts[_TOWER] else {})


def as_published(config: Config, text_size: int) -> dict[str, Any]:
    """Adds the published keys to a config that has all of transformers', in the place of any that it carried."""
    published = {key for _, (_, key) in _TWINS}
    tower = {key: value for key, value in config[_TOWER].items() if key not in published}
    return in_both_spellings({**config, _TOWER: tower | _USUAL | {"text_hidden_size": text_size}})
