"""The names of each release of torchtitan, and the order of the rows that its rope rotates."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.packing import Pack, Rule
from reloom.model.remarks import Difference
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS
from reloom.tensor.lazy import Tensor
from reloom.tensor.weaving import paired

MODEL_TYPES = ("llama", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss")
FUSED_QKV = "qkv_linear.wqkv."

UNRECORDED_ROPE = Difference(
    "unrecorded-rope",
    "torchtitan's own Llama flavours scale their rope as Llama 3.1 does, and the config does not.",
    "Give the run's scaling with `--set rope_scaling=...`, or `--set rope_scaling=null` if it had none.",
)

_MLP = {"w1": "gate", "w3": "up", "w2": "down"}
_QKV = {"wq": "query", "wk": "key", "wv": "value"}
_LATENT = {
    "wq": "query_direct",
    "wq_a": "query_down",
    "wq_b": "query_up",
    "wkv_a": "kv_down",
    "wkv_b": "kv_up",
}
_EXPERT = "moe.experts.{}."
_STACKED_PAIR = re.compile(r"\.w13\.(weight|bias)$")


@dataclass(frozen=True)
class Release:
    """The names that one release of torchtitan stores."""

    mark: str  # a pattern that no earlier release's keys have
    ends: Sequence[Rule]
    layer: Sequence[Rule]
    expert_bias: str
    gpt_oss: Sequence[Rule] = ()  # in place of the other experts' rules
    trained: Sequence[Rule] = ()  # where the optimizer's parameters are not the stored weights
    has_groups: bool = True  # Its config makes groups by patterns, each with an optimizer of its own.

    def schema(self, model_type: object, *, for_optimizer: bool = False) -> Schema:
        own = [*(self.gpt_oss if model_type == "gpt_oss" else ()), *(self.trained if for_optimizer else ())]
        bias = Rule(self.expert_bias, "moe.selection.bias")
        rules = [*self.ends, *within("layers.{}.", LAYERS, [*self.layer, bias, *own])]
        return Schema(*(rules if model_type == "gpt_oss" else map(_without_bias, rules)))


def _without_bias(rule: Rule) -> Rule:
    """Only gpt-oss has biases, so in any other model none has a place."""
    if rule.roles[0].endswith((".weight", ".bias")):
        return rule
    roles = [f"{role}.weight" for role in rule.roles]
    role = roles[0] if isinstance(rule.role, str) else Pack(*roles, per=rule.role.per)
    return replace(rule, name=rule.name + rule.suffixes[0], role=role)


def _each(name: str, role: str, roles: Mapping[str, str], **how: Any) -> list[Rule]:
    return [Rule(name + ending, role + part, **how) for ending, part in roles.items()]


def _ends(head: str) -> list[Rule]:
    return _each("", "", {"tok_embeddings": "embedding.words", "norm": "final_norm", head: "lm_head.output"})


def _interleaved_experts(module: str, first: tuple[str, str], second: tuple[str, str]) -> list[Rule]:
    pair = Pack(f"{_EXPERT}gate", f"{_EXPERT}up", per="row")
    return [
        Rule(f"{module}.mlp1", pair, stacked=True, suffixes=first),
        Rule(f"{module}.mlp2", f"{_EXPERT}down", stacked=True, suffixes=second),
    ]


def _paired_mlp(name: str, role: str, *, stacked: bool = False) -> list[Rule]:
    pair = Pack(f"{role}gate", f"{role}up")
    return [Rule(f"{name}w13", pair, stacked=stacked), Rule(f"{name}w2", f"{role}down", stacked=stacked)]


_SHARED = [
    Rule("attention_norm", "attention.norm"),
    *_each("attention.", "attention.", {"wo": "output", "q_norm": "query_norm", "k_norm": "key_norm"}),
    *_each(
        "attention.", "attention.", _LATENT | {"q_norm": "query_latent_norm", "kv_norm": "kv_latent_norm"}
    ),
    Rule("attention.sinks", "attention.sinks.weight"),
    Rule("ffn_norm", "mlp.norm"),
    Rule("ffn_norm", "moe.norm"),
]
_UNTIL_0_3 = [
    *_SHARED,
    *_each("feed_forward.", "mlp.", _MLP),
    Rule("moe.router.gate", "moe.router"),
    *_each("moe.shared_experts.", "moe.shared.", _MLP),
]
_FUSED_QKV = Rule(
    "attention.qkv_linear.wqkv", Pack(*(f"attention.{role}" for role in _QKV.values()), per="group")
)
_AS_NAMED = {"stacked": True, "suffixes": ("", "_bias")}
_INNER = "moe.routed_experts.inner_experts"

RELEASES = {
    "0.2": Release(
        mark="",
        has_groups=False,
        ends=_ends("output"),
        layer=[
            *_UNTIL_0_3,
            *_each("attention.", "attention.", _QKV),
            *_each("moe.experts.", _EXPERT, _MLP, **_AS_NAMED),
        ],
        expert_bias="moe.expert_bias",
        gpt_oss=_interleaved_experts("moe.experts", ("_weight", "_bias"), ("_weight", "_bias")),
    ),
    "0.3": Release(
        mark=r"lm_head\.|\.qkv_linear\.|\.routed_experts\.",
        ends=_ends("lm_head"),
        layer=[
            *_UNTIL_0_3,
            *_each("attention.qkv_linear.", "attention.", _QKV),
            *_each(f"{_INNER}.", _EXPERT, {"w1_EFD": "gate", "w3_EFD": "up", "w2_EDF": "down"}, **_AS_NAMED),
        ],
        expert_bias="moe.expert_bias_E",
        gpt_oss=_interleaved_experts(_INNER, ("_weight_EGD", "_bias_EG"), ("_weight_EDF", "_bias_ED")),
        trained=[_FUSED_QKV],
    ),
    "0.4": Release(
        mark=r"\.w13\.",
        ends=_ends("lm_head"),
        layer=[
            *_SHARED,
            _FUSED_QKV,
            Rule("attention.inner_attention.wkv_b", "attention.kv_up"),
            *_paired_mlp("feed_forward.", "mlp."),
            Rule("feed_forward.router.gate", "moe.router"),
            *_paired_mlp("feed_forward.routed_experts.", _EXPERT, stacked=True),
            *_paired_mlp("feed_forward.shared_experts.", "moe.shared."),
        ],
        expert_bias="feed_forward.expert_bias_E",
    ),
}


def release_of(keys: Collection[str]) -> str:
    joined = "\n".join(keys)
    return next((name for name, release in reversed(RELEASES.items()) if re.search(release.mark, joined)))


def with_pair_axis(name: str, tensor: Tensor) -> Tensor:
    """0.4 stacks the gate and the up projection on an axis of their own, after that of the experts."""
    if not _STACKED_PAIR.search(name):
        return tensor
    axis, shape = _pair_axis(name), tensor.shape
    return tensor.reshape((*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]))


def without_pair_axis(name: str, tensor: Tensor) -> Tensor:
    if not _STACKED_PAIR.search(name):
        return tensor
    axis, shape = _pair_axis(name), tensor.shape
    if len(shape) < axis + 2 or shape[axis] != 2:
        raise ReloomError(
            f"{name} has the shape {list(shape)}, which is not that of two stacked projections."
        )
    return tensor.reshape((*shape[:axis], 2 * shape[axis + 1], *shape[axis + 2 :]))


def _pair_axis(name: str) -> int:
    return int(".routed_experts." in name)


def require_known(model_type: object, structure: Structure | None = None) -> None:
    if model_type not in MODEL_TYPES:
        raise ReloomError(
            f"reloom knows torchtitan's names for {', '.join(MODEL_TYPES)}, not for {model_type}."
        )
    if structure and structure.other:
        raise ReloomError(f"torchtitan has no counterpart for the setting {some(structure.other)}.")


def reordered(
    tensors: Mapping[str, Tensor], structure: Structure, model_type: object, *, into_pairs: bool
) -> dict[str, Tensor]:
    """torchtitan's Llama rotates neighbouring rows together, where transformers' pairs the two halves of a head."""
    found = dict(tensors)
    for role, tensor in tensors.items():
        if model_type == "llama" and role.endswith(("attention.query.weight", "attention.key.weight")):
            found[role] = paired(tensor, tensor.shape[0] // structure["head_size"], into_pairs=into_pairs)
    return found
