"""torchtitan's names, and the order of the rows that its rope rotates."""

from collections.abc import Mapping

from reloom.errors import ReloomError, some
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS
from reloom.tensor.lazy import Tensor
from reloom.tensor.weaving import unweave, weave

MODEL_TYPES = ("llama", "qwen3", "qwen3_moe", "deepseek_v3")
EXPERT_BIAS = "layers.{}.moe.expert_bias"

_MLP = {"w1": "gate", "w3": "up", "w2": "down"}
_ATTENTION = [
    ("wq", "query"),
    ("wk", "key"),
    ("wv", "value"),
    ("wo", "output"),
    ("q_norm", "query_norm"),
    ("k_norm", "key_norm"),
    ("wq", "query_direct"),
    ("wq_a", "query_down"),
    ("q_norm", "query_latent_norm"),
    ("wq_b", "query_up"),
    ("wkv_a", "kv_down"),
    ("kv_norm", "kv_latent_norm"),
    ("wkv_b", "kv_up"),
]


def _weight(name: str, role: str) -> Rule:
    """These models have no biases, so none has a place."""
    return Rule(f"{name}.weight", f"{role}.weight")


_LAYER = [
    _weight("attention_norm", "attention.norm"),
    *(_weight(f"attention.{name}", f"attention.{role}") for name, role in _ATTENTION),
    _weight("ffn_norm", "mlp.norm"),
    *(_weight(f"feed_forward.{name}", f"mlp.{role}") for name, role in _MLP.items()),
    _weight("ffn_norm", "moe.norm"),
    _weight("moe.router.gate", "moe.router"),
    Rule("moe.expert_bias", "moe.selection.bias"),
    *(
        Rule(f"moe.experts.{name}", f"moe.experts.{{}}.{role}.weight", stacked=True)
        for name, role in _MLP.items()
    ),
    *(_weight(f"moe.shared_experts.{name}", f"moe.shared.{role}") for name, role in _MLP.items()),
]
SCHEMA = Schema(
    _weight("tok_embeddings", "embedding.words"),
    _weight("norm", "final_norm"),
    _weight("output", "lm_head.output"),
    *within("layers.{}.", LAYERS, _LAYER),
)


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
            half, heads = tensor.shape[0] // 2, tensor.shape[0] // structure["head_size"]
            turns = (heads, half) if into_pairs else (half, heads)
            found[role] = weave(unweave(tensor, [half, half], turns[0]), turns[1])
    return found
