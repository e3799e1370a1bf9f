"""OLMo-core's names, and the shapes in which it keeps a router and its experts."""

import re

from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS
from reloom.tensor.lazy import Tensor

EMBEDDING, HEAD = "embeddings.weight", "lm_head.w_out.weight"
FUSED_QKV, FIRST_OF_EXPERTS = ".attention.w_qkv.weight", ".experts.mlp.w1"

_OF_ALL_EXPERTS = re.compile(r"\.feed_forward_moe\.(router\.weight|experts\.mlp\.w[123])$")
_ENDS = [
    Rule("embeddings", "embedding.words"),
    Rule("lm_head.norm", "final_norm"),
    Rule("lm_head.w_out", "lm_head.output"),
]
_ATTENTION = {
    "w_q": "query",
    "w_k": "key",
    "w_v": "value",
    "w_out": "output",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
}
_MLP = {"w1": "gate", "w3": "up", "w2": "down"}


def schema(structure: Structure, *, is_fused: bool = False, has_capacity: bool = False) -> Schema:
    """A block's two norms have the same names whether they come before or after. Only one with four says `post`."""
    after = "post_" if structure["input_norms"] else ""
    layer = [
        *(Rule(f"attention.{name}", f"attention.{role}") for name, role in _ATTENTION.items()),
        *(Rule(f"feed_forward.{name}", f"mlp.{role}") for name, role in _MLP.items()),
        Rule("feed_forward_moe.router", "moe.router"),
        Rule("feed_forward_moe.router.score_bias", "moe.selection.bias"),
    ]
    for name, role in _MLP.items():
        layer.append(
            Rule(
                f"feed_forward_moe.experts.mlp.{name}",
                f"moe.experts.{{}}.{role}.weight",
                stacked=True,
                transposed=has_capacity or role == "down",
            )
        )
    for name, block in (("attention", "attention"), ("feed_forward", "mlp"), ("feed_forward", "moe")):
        layer += [Rule(f"{name}_norm", f"{block}.norm"), Rule(f"{after}{name}_norm", f"{block}.output_norm")]
    if is_fused:
        layer.append(Rule("attention.w_qkv", Pack("attention.query", "attention.key", "attention.value")))
    return Schema(*_ENDS, *within("blocks.{}.", LAYERS, layer))


def without_expert_axis(name: str, tensor: Tensor) -> Tensor:
    """OLMo-core joins the axis of the experts with the next one."""
    shape = tensor.shape
    return tensor.reshape((shape[0] * shape[1], *shape[2:])) if _OF_ALL_EXPERTS.search(name) else tensor


def with_expert_axis(name: str, tensor: Tensor, experts: int) -> Tensor:
    """A tensor that does not divide is left for the check of its shape."""
    shape = tensor.shape
    if not (_OF_ALL_EXPERTS.search(name) and experts and shape) or shape[0] % experts:
        return tensor
    return tensor.reshape((experts, shape[0] // experts, *shape[1:]))
