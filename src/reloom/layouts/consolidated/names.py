"""The names that Meta and Mistral give their tensors, how Meta cuts them, and the order of rotated rows."""

import re
from collections.abc import Mapping

from reloom.errors import ReloomError
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS
from reloom.model.vision import VISION
from reloom.tensor.lazy import Tensor
from reloom.tensor.weaving import paired

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"

_MLP = {"w1": "gate", "w3": "up", "w2": "down"}
_ATTENTION = {"wq": "query", "wk": "key", "wv": "value", "wo": "output"}
_ROTATED = re.compile(r".*\.attention\.(query|key|[qk]_proj)\.weight")


def _weights(name: str, role: str, roles: Mapping[str, str]) -> list[Rule]:
    """Neither has a bias in its language model, so none has a place."""
    return [Rule(f"{name}{ending}.weight", f"{role}{part}.weight") for ending, part in roles.items()]


_LAYER = [
    *_weights("", "", {"attention_norm": "attention.norm", "ffn_norm": "mlp.norm"}),
    *_weights("attention.", "attention.", _ATTENTION),
    *_weights("feed_forward.", "mlp.", _MLP),
    *_weights("", "moe.", {"ffn_norm": "norm", "feed_forward.gate": "router"}),
    *_weights("feed_forward.experts.{}.", "moe.experts.{}.", _MLP),
]
_TOWER_LAYER = [
    *_weights("attention.", "attention.", {f"w{part}": f"{part}_proj" for part in "qkvo"}),
    *_weights("feed_forward.", "feed_forward.", {name: f"{part}_proj" for name, part in _MLP.items()}),
]
_VISION = [
    Rule("vision_encoder.", "tower."),
    *within("vision_encoder.transformer.layers.{}.", "tower.transformer.layers.{}.", _TOWER_LAYER),
    Rule("pre_mm_projector_norm", "projector.norm"),
    Rule("patch_merger.", "projector.patch_merger."),
    Rule("vision_language_adapter.w_in", "projector.linear_1"),
    Rule("vision_language_adapter.w_out", "projector.linear_2"),
]
SCHEMA = Schema(
    *_weights(
        "", "", {"tok_embeddings": "embedding.words", "norm": "final_norm", "output": "lm_head.output"}
    ),
    *within("layers.{}.", LAYERS, _LAYER),
    *within("", VISION, _VISION),
)


def cut_axis(name: str, embedding_axis: int) -> int | None:
    """Gives the axis along which Meta's ranks share a tensor, or None if each has all of it."""
    if name == EMBEDDING:
        return embedding_axis
    if name.endswith((".wo.weight", ".w2.weight")):
        return 1
    return 0 if name == HEAD or re.search(r"\.w[qkv13]\.weight$", name) else None


def is_key_or_value(name: str) -> bool:
    return name.endswith((".wk.weight", ".wv.weight"))


def reordered(tensors: Mapping[str, Tensor], structure: Structure, *, into_pairs: bool) -> dict[str, Tensor]:
    """Meta and Mistral rotate neighbouring rows together, where transformers pairs the two halves of a head."""
    found, tower = dict(tensors), structure["vision_config"]
    for role in filter(_ROTATED.fullmatch, tensors):
        rows = tensors[role].shape[0]
        heads = tower["num_attention_heads"] if role.startswith(VISION) else rows // structure["head_size"]
        if rows % (2 * heads):
            raise ReloomError(f"The {rows:,} rows of {role} are not {heads} heads of an even size.")
        found[role] = paired(tensors[role], heads, into_pairs=into_pairs)
    return found
