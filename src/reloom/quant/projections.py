"""Which matrices of a model are usually quantised."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from reloom.quant.base import Tensors

# The published models spare embeddings, heads, routers, towers, and the small matrices that steer others.
_PROJECTION = re.compile(
    r"(.*\.)?layers\.\d+\.(.*\.)?(?!eh_proj|weights_proj)"
    r"(\w+_proj|kv_a_proj_with_mqa|in_proj_(qkvz|qkv|z)|w[123]|wq_b|wk|query_key_value|dense\w*)\.weight"
)


def usual_projections(tensors: Tensors, spared: Sequence[str]) -> tuple[list[str], list[str]]:
    """Gives the names of those weights, and the modules of all other matrices."""
    matrices = [
        name for name, tensor in tensors.items() if len(tensor.shape) == 2 and name.endswith(".weight")
    ]
    chosen = [
        n for n in filter(_PROJECTION.fullmatch, matrices) if not any(fnmatchcase(n, glob) for glob in spared)
    ]
    stacks = [name for name, tensor in tensors.items() if "experts" in name and len(tensor.shape) == 3]
    return [*chosen, *stacks], sorted(
        {"lm_head", *(name.removesuffix(".weight") for name in {*matrices} - {*chosen})}
    )
