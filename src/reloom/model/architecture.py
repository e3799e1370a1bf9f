"""A flat view of a structure, for `Model.architecture` and `reloom inspect`. Nothing is converted through it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from reloom.model.blocks.base import declaration
from reloom.model.blocks.experts import Experts
from reloom.model.differences import plain_settings
from reloom.model.roles import Kind, Part
from reloom.model.structure import Structure

_KINDS_SHOWN = {"Attention", "LatentAttention", "Mlp", "Experts"}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A size of 0 means that the model has no such thing. Where layers differ, a field is that of the first."""

    kind: Kind
    vocab_size: int
    hidden_size: int
    layers: int
    decoder_layers: int = 0  # of an encoder-decoder, whose `layers` are the encoder's
    prediction_layers: int = 0  # multi-token prediction; numbered after `layers`

    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    attention_output_bias: bool = False
    qk_norm: bool = False
    scaled_attention: bool = True
    window: int = 0  # how many tokens a query sees, itself included
    window_layers: tuple[int, ...] = ()

    # Latent attention, where `head_size` is that of a query: unrotated part plus rotated part.
    query_rank: int = 0
    kv_rank: int = 0
    rotated_head_size: int = 0
    value_head_size: int = 0
    latent_norm_eps: float = 0.0  # where it differs from `norm_eps`

    ffn_size: int
    activation: str  # by Hugging Face's name: `gelu` is the exact form, `gelu_new` the tanh form
    gated: bool = False
    mlp_bias: bool = False

    norm: Literal["layer", "rms"]
    norm_eps: float
    norm_place: Literal["pre", "post"] = "pre"  # pre-norm stacks end in one more norm
    embedding_norm: bool = False

    positions: Literal["learned", "rotary", "relative", "none"]
    max_positions: int = 0
    rope_theta: float = 0.0
    rope_scaling: Mapping[str, Any] | None = None  # in Hugging Face's keys
    rotary_fraction: float = 1.0
    relative_buckets: int = 0
    relative_distance: int = 0
    token_types: int = 0
    task_types: int = 0

    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    dense_layers: tuple[int, ...] = ()  # of a model that has experts
    shared_expert_size: int = 0
    shared_expert_gate: bool = False
    router_score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    router_normalised: bool = False
    router_scale: float = 1.0
    router_selection_bias: bool = False
    router_groups: int = 1
    router_top_groups: int = 1
    router_group_score_experts: int = 0  # how many of its best experts score a group, if any is left out

    parts: frozenset[Part] = frozenset()  # always decided from the tensors
    tied: bool = False  # the LM head's matrix is the word embedding
    scaled_logits: bool = False  # by hidden_size ** -0.5
    labels: int = 0

    # Settings that change the arithmetic and that have no field here.
    other: Mapping[str, Any] = field(default_factory=dict)


def flat_view(structure: Structure) -> Architecture:
    windows = structure.each("window")
    lists = {
        "window": max(windows),
        "window_layers": tuple(layer for layer, window in enumerate(windows) if window),
        "dense_layers": tuple(
            layer
            for layer, feed in enumerate(structure.each("feed"))
            if structure["experts"] and not (feed and issubclass(feed, Experts))
        ),
    }
    flat = {entry.name: structure[entry.name] for entry in fields(Architecture) if entry.name not in lists}
    shown: dict[str, Any] = flat | lists | {"other": {**structure.other, **_beyond(structure, flat)}}
    return Architecture(**shown)


def _beyond(structure: Structure, flat: Mapping[str, Any]) -> dict[str, Any]:
    beyond = {}
    for name, value in plain_settings(structure).items():
        if name in ("window", "parts"):
            is_shown = name == "parts" or len(set(structure.each(name)) - {0}) < 2
        elif name in ("mixer", "feed"):
            is_shown = set(value if isinstance(value, list) else [value]) <= _KINDS_SHOWN
        elif name in flat:
            is_shown = not isinstance(value, list)
        else:
            is_shown = not name.startswith("prediction_") and value == declaration(name).default
        if not is_shown:
            beyond[name] = value
    return beyond
