"""GLM-5.3-Flash: layers of delta attention and of sparse attention, on a residual of several streams."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.models.deepseek_v32 import read_borrowing
from reloom.families.tables import latent
from reloom.families.tables.decoder import MLP, UNUSED, decoder_family
from reloom.families.tables.mixtures import grouped_routing, mlp_layer_types, shared_experts
from reloom.families.tables.vision import with_vision
from reloom.families.tables.windows import FULL, layer_types
from reloom.model.blocks.channel_delta import ChannelDelta
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.blocks.pooled_attention import PooledAttention
from reloom.model.blocks.streams import StreamExperts, StreamMlp
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.layering import in_layer, per_layer
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_LINEAR, _SPARSE = "linear_attention", "deepseek_sparse_attention"
_FEEDS = mlp_layer_types(dense_layers=3, obeys_count=False)
_NESTED, _BOUND = "linear_attn_config", "linear_lower_bound"
# The published config has these in a section, which overrides transformers' own keys.
_IN_SECTION = {"linear_num_heads": "num_heads", "linear_head_dim": "head_dim"}
_IN_SECTION |= {"linear_conv_kernel_dim": "short_conv_kernel_size", _BOUND: "gate_lower_bound"}


def _read_layers(config: Config, fields: Fields) -> Fields:
    kinds = (_LINEAR, _SPARSE, "indexed_attention", FULL)
    types = layer_types(config, fields, kinds, lambda layer: _LINEAR if layer % 4 != 3 else _SPARSE)
    found = _FEEDS.read(config, fields) | read_borrowing(config, fields)
    layers = [in_layer(found, layer) for layer in range(len(types))]
    if any(own["index_borrowed"] and kind != _LINEAR for own, kind in zip(layers, types, strict=True)):
        raise Unmapped("reloom has no table for a GLM-5.3 whose layers share an index.")
    return {
        "mixer": per_layer(ChannelDelta if kind == _LINEAR else PooledAttention for kind in types),
        "feed": per_layer(StreamExperts if own["feed"] is Experts else StreamMlp for own in layers),
    }


def _write_layers(structure: Structure) -> dict[str, Any]:
    feeds = per_layer(Experts if feed is StreamExperts else Mlp for feed in structure.each("feed"))
    return _FEEDS.write(structure.changed(feed=feeds)) | {
        "layer_types": [_LINEAR if mixer is ChannelDelta else _SPARSE for mixer in structure.each("mixer")],
        "indexer_types": ["full"] * structure["layers"],
        "num_nextn_predict_layers": 0,
    }


def _respelt(config: Config) -> dict[str, Any]:
    """Gives the section's values under transformers' keys too, and the reverse, so that either overrides both."""
    nested = section(config, _NESTED)
    flat = {**config, **{key: nested[inner] for key, inner in _IN_SECTION.items() if inner in nested}}
    if config.get(_NESTED) is not None and nested.get("safe_gate", True) and flat.get(_BOUND, 0) is None:
        flat[_BOUND] = -5.0
    stated = {inner: flat[key] for key, inner in _IN_SECTION.items() if key in flat}
    stated |= {"safe_gate": flat[_BOUND] is not None} if _BOUND in flat else {}
    return flat | {_NESTED: {**nested, **stated}} if stated else flat


def _read_delta(config: Config, fields: Fields) -> Fields:
    bound = config.get(_BOUND, -5.0)
    if bound is not None and not (type(bound) in (int, float) and bound < 0):
        raise ReloomError(f"The setting {_BOUND} must be a negative number, or null.")
    return {"delta_decay_limit": setting({_BOUND: bound and -bound}, _BOUND, float, 0.0)}


_SIZES = [
    Key("linear_num_heads", "delta_key_heads", default=64),
    Key("linear_head_dim", "delta_key_size", default=128),
    Key("linear_conv_kernel_dim", "delta_kernel", default=4),
]


def _write_delta(structure: Structure) -> dict[str, Any]:
    """Engines find the kind of each layer in the section, and Megatron-Bridge the sizes."""
    mixers = list(enumerate(structure.each("mixer")))
    lists = {
        "kda_layers": [layer for layer, mixer in mixers if mixer is ChannelDelta],
        "full_attn_layers": [layer for layer, mixer in mixers if mixer is not ChannelDelta],
    }
    flat = {row.keys[0]: structure[row.names[0]] for row in _SIZES}
    flat |= {_BOUND: -structure["delta_decay_limit"] or None}
    return flat | {_NESTED: _respelt(flat)[_NESTED] | lists}


def _write_heads(structure: Structure) -> dict[str, Any]:
    return {"qk_head_dim": structure["head_size"], "qk_rope_head_dim": 0}


_CONVOLVED = {f"{role[0]}_conv1d": f"{role}_conv" for role in ("query", "key", "value")}
_FORGETTING = [
    Rule("f_a_proj", "alpha_down"),
    Rule("f_b_proj", "alpha_up"),
    Rule("dt_bias", "step.bias"),
    Rule("A_log", "log_decay.weight"),
]
_DELTA = [
    *(Rule(f"{role[0]}_proj", role) for role in ("query", "key", "value", "beta", "output")),
    *(Rule(name, role) for name, role in _CONVOLVED.items()),
    *_FORGETTING,
    Rule("g_a_proj", "gate_down"),
    Rule("g_b_proj", "gate_up"),
    Rule("o_norm", "output_norm"),
]
_POOLING = [Rule("ape", "positions.weight"), Rule("gate", "gate.weight")]
_CONNECTION = [
    Rule("fn", "mix.weight"),
    Rule("base", "mix.bias"),
    Rule("scale", Pack("read_scale.weight", "write_scale.weight", "carry_scale.weight")),
]


def _connections(name: str) -> list[Rule]:
    places = {"attention": "attn", "delta": "attn", "mlp": "ffn", "moe": "ffn"}
    return [
        r
        for block, word in places.items()
        for r in within(name.format(word), f"{block}.streams.", _CONNECTION)
    ]


_TEXT = decoder_family(
    "glm5_next_text",
    "",
    settings=[
        *latent.expert_counts(),
        *grouped_routing(groups=1, top_groups=1, scale=2.5),
        *latent.USUAL_ROUTING,
        shared_experts("n_shared_experts", 1),
        Derived(
            ("layer_types", "indexer_types", "num_nextn_predict_layers", *_FEEDS.keys),
            _read_layers,
            _write_layers,
        ),
        Key("hidden_act", "activation", default="silu", means={"silu": "silu"}),  # Its experts have no other.
        Key("swiglu_limit", "activation_limit", default=10.0),
        Key("q_lora_rank", "query_rank", default=1536),
        Key("kv_lora_rank", "kv_rank"),
        Key("qk_nope_head_dim", "head_size", default=256),
        Key("v_head_dim", "value_head_size", default=256),
        Derived(("head_dim", "qk_head_dim"), lambda config, fields: {}, _write_heads),
        Usually("qk_rope_head_dim", 0),
        Key("attention_bias", "qkv_bias", "attention_output_bias", default=False),
        Key("index_n_heads", "index_heads", default=32),
        Key("index_head_dim", "index_head_size", default=128),
        Key("index_topk", "index_tokens", default=2048),
        Key("index_kpool", "index_pool", default=16),
        Key("index_kpool_always_select_tail", "index_keeps_tail", default=True),
        *_SIZES,
        Derived((_NESTED, _BOUND), _read_delta, _write_delta),
        Key("hc_mult", "streams", default=4),
        Key("hc_sinkhorn_iters", "stream_iterations", default=20),
        Key("hc_eps", "stream_eps", default=1e-6),
    ],
    layer=[
        Rule("input_layernorm", "delta.norm"),
        *within("self_attn.", "delta.", _DELTA),
        *within("self_attn.", "attention.", latent.ATTENTION),
        *within("self_attn.indexer.index_kpool_compress_", "attention.index_pool_", _POOLING),
        Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
        *within("mlp.shared_experts.", "moe.shared.", MLP),
        *_connections("hc_{}_"),
    ],
    live=[
        *FUSED_EXPERTS,
        *_connections("{}_hc."),
        *within("self_attn.forget_gate.", "delta.", _FORGETTING),
        *within("self_attn.", "delta.", [Rule("conv1d", Pack(*_CONVOLVED.values()))]),
    ],
    defaults={"num_key_value_heads": 64, "max_position_embeddings": 1048576, "rms_norm_eps": 1e-5}
    | dict.fromkeys(("head_dim", "hidden_act", "rope_theta", "rope_scaling"), UNUSED),
    positions="none",
    rotated_head_size=0,
    index_norm_eps=1e-6,
    averages_streams=True,
    **latent.BIASED_SIGMOID,
)

GLM5_NEXT = with_vision(
    replace(_TEXT, respelt=_respelt, may_not_fit=True),  # The table has no place for its prediction layer.
    "glm5_next",
    "Glm5NextForConditionalGeneration",
    "glm5",
    [Rule("visual.", "")],
)
