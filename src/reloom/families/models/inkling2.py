"""Inkling 2."""

from dataclasses import replace
from typing import Any

from reloom.errors import Unmapped
from reloom.families.tables import inkling2_keys, inkling2_names, latent
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.vision import with_vision
from reloom.families.tables.windows import layer_types, of_both_kinds
from reloom.model.blocks.depth_mixing import MixingAttention, MixingExperts
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_SLIDING, _FULL, _LISTED = "hybrid_sliding", "hybrid", "local_layer_ids"
# The layers with a window have these of their own. Each has its setting and its default.
_LOCAL = {"swa_num_attention_heads": ("heads", 48), "swa_num_key_value_heads": ("kv_heads", 8)}
_LOCAL["swa_head_dim"] = ("head_size", 128)
_SIZES = {"num_attention_heads": "heads", "num_key_value_heads": "kv_heads", "head_dim": "head_size"}
# Other readers obey these, and transformers has only these values.
_USUAL = dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), True)
_USUAL |= dict.fromkeys(("q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"), False)


def _read_layers(config: Config, fields: Fields) -> Fields:
    types = layer_types(
        config, fields, (_SLIDING, _FULL), lambda layer: _SLIDING if (layer + 1) % 6 else _FULL
    )
    slides = [kind == _SLIDING for kind in types]
    if config.get(_LISTED) not in (None, [layer for layer, each in enumerate(slides) if each]):
        raise Unmapped(f"transformers ignores {_LISTED}, which disagrees with layer_types.")
    local = {name: setting({key: usual, **config}, key, int) for key, (name, usual) in _LOCAL.items()}
    window = setting({"sliding_window_size": 1024, **config}, "sliding_window_size", int)
    sizes = {name: per_layer(local[name] if each else fields[name] for each in slides) for name in local}
    return sizes | inkling2_keys.layer_fields(slides, window)


def _write_layers(structure: Structure) -> dict[str, Any]:
    windows = structure.each("window")
    return {
        **{key: of_both_kinds(structure, name)[0] for key, name in _SIZES.items()},
        **{key: of_both_kinds(structure, name)[1] for key, (name, _) in _LOCAL.items()},
        "layer_types": [_SLIDING if window else _FULL for window in windows],
        _LISTED: [layer for layer, window in enumerate(windows) if window],
        "sliding_window_size": max(windows) or 1024,
        "log_scaling_n_floor": round(structure["late_growth_start"]),
        "intermediate_size": structure["expert_size"],
        "sconv_kernel_size": structure["conv_kernel"],
        "model_max_length": structure["max_positions"],
    }


_TEXT = decoder_family(
    "inkling2_text",
    "",
    settings=[
        *latent.expert_counts(),
        Derived((), lambda config, fields: {"ffn_size": fields["expert_size"]}),
        Key("route_scale", "router_scale", default=8.0),
        Key("scoring_func", "router_score", default="sigmoid", means={"sigmoid": "sigmoid"}),
        Key("unpadded_vocab_size", "output_tokens", default=200058),
        Key("d_rel", "distance_size", default=16),
        Key("rel_extent", "distance_reach", default=1024),
        Key("qk_l2_clip_threshold", "qk_clip", default=22.627416997969522),
        Key("rel_l2_clip_threshold", "distance_clip", default=8.0),
        Key("log_scaling_alpha", "late_growth", default=0.1),
        Key("log_scaling_n_floor", "late_growth_start", default=128000.0),
        Key("conv_kernel_size", "conv_kernel", default=4),
        Key("n_layers_per_attn_res_block", "depth_span", default=6),
        Key("mlp_gate_softcap", "gate_cap", default=4.0),
        Key("mlp_up_softcap", "up_cap", default=25.0),
        Key("final_logit_softcapping", "logit_cap", default=30.0),
        Derived(
            ("layer_types", _LISTED, "sliding_window_size", *_LOCAL, *inkling2_keys.OF_TEXT),
            _read_layers,
            _write_layers,
        ),
        *(Usually(key, value, stated=True) for key, value in _USUAL.items()),
        Usually("n_shared_experts", 0, stated=True),
        Usually("hidden_act", "silu"),
    ],
    outside=inkling2_names.STORED,
    defaults={"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 1048576}
    | dict.fromkeys(("intermediate_size", "hidden_act", "rope_theta", "rope_scaling"), UNUSED),
    quantised={},
    positions="none",
    activation="silu",
    embedding_norm=True,
    mixer=MixingAttention,
    feed=MixingExperts,
    router_normalised=True,
    router_selection_bias=True,
)

_JOINED = with_vision(
    replace(
        _TEXT,
        live_rules=inkling2_names.LIVE,
        respelt=lambda config: inkling2_keys.in_both_spellings(config, inkling2_keys.OF_TEXT),
    ),
    "inkling2",
    "Inkling2ForConditionalGeneration",
    "inkling",
    [Rule("visual.", "")],
    live=inkling2_names.LIVE_TOWER,
    stored={"model.language_model.": "model.llm.", "lm_head": "model.llm.unembed"},
)
[_ROW] = _JOINED.settings


def _read(config: Config, fields: Fields) -> Fields:
    tower = inkling2_keys.whole_tower(section(config, "vision_config"))
    return _ROW.read({**config, "vision_config": tower}, fields)


def _write(structure: Structure) -> dict[str, Any]:
    config = _ROW.write(structure)
    if structure["vision"] != "inkling":  # It is asked only how near it comes to another model.
        return config
    more = inkling2_keys.published_tower(config["vision_config"]) | {
        "text_hidden_size": structure["hidden_size"]
    }
    return config | {"vision_config": config["vision_config"] | more}


INKLING2 = replace(_JOINED, settings=[Derived(_ROW.keys, _read, _write)])
