"""Which of ggml's types each tensor gets. For a file type, the choices are those of `llama-quantize`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reloom.errors import ReloomError
from reloom.model.structure import Structure
from reloom.quant.ggml import (
    BF16,
    F16,
    F32,
    MXFP4,
    Q4_0,
    Q4_K,
    Q5_0,
    Q5_1,
    Q5_K,
    Q6_K,
    Q8_0,
    GgmlType,
    decoded_from,
)
from reloom.tensor.dtypes import BFLOAT16, FLOAT16, DType
from reloom.tensor.lazy import Tensor


class FileType(NamedTuple):
    number: int  # for the key `general.file_type`
    usual: GgmlType
    is_mixed: bool = False  # Some layers get more bits for their values and their MLP's output.


FILE_TYPES = {
    "f32": FileType(0, F32),
    "f16": FileType(1, F16),
    "bf16": FileType(32, BF16),
    "q8_0": FileType(7, Q8_0),
    "q4_0": FileType(2, Q4_0),
    "q4_k_m": FileType(15, Q4_K, is_mixed=True),
    "q5_k_m": FileType(17, Q5_K, is_mixed=True),
    "q6_k": FileType(18, Q6_K),
    "mxfp4": FileType(38, MXFP4),
}

_IN_FLOAT32 = re.compile(
    r"norm\.weight|ffn_gate_inp\.|position_embd|token_types|ssm_conv1d|attn_rel_b|patch_embd|mm\.input_projection"
)
_NEVER_IN_BLOCKS = "per_layer_model_proj.weight"
_VALUES = ("attn_qkv.weight", "attn_kv_b.weight", "attn_v.weight")
_FOR_SHORT_ROWS = {Q4_K: Q5_0, Q5_K: Q5_1, Q6_K: Q8_0}
_LAYER = re.compile(r"blk\.([0-9]+)\.")


def plain_file_type(dtype: DType | None) -> FileType:
    return FILE_TYPES["bf16" if dtype == BFLOAT16 else "f16" if dtype == FLOAT16 else "f32"]


def plain_types(tensors: Mapping[str, Tensor], file_type: FileType | None) -> dict[str, GgmlType]:
    """Without a plain `file_type` each matrix keeps its dtype. llama.cpp computes with all else in float32."""
    usual = file_type.usual if file_type and file_type.usual.dtype else None
    return {
        name: (usual or plain_file_type(tensor.dtype).usual) if _is_matrix(name, tensor) else F32
        for name, tensor in tensors.items()
    }


def _is_matrix(name: str, tensor: Tensor) -> bool:
    has_rows = tensor.size > tensor.shape[-1]
    return has_rows and name.endswith("weight") and not _IN_FLOAT32.search(name)


def chosen_types(
    tensors: Mapping[str, Tensor], file_type: FileType | None, architecture: str, structure: Structure
) -> dict[str, GgmlType]:
    types = plain_types(tensors, file_type)
    # No other type of blocks is smaller or nearer to such experts.
    kept = {name: MXFP4 for name in tensors if "_exps" in name and decoded_from(tensors[name]) == MXFP4}
    if file_type is None or file_type.usual.dtype:
        return types if file_type else types | kept
    names = sorted(tensors, key=lambda name: (_layer_of(name), name))  # as llama.cpp goes through them
    values = [name for name in names if name.endswith(_VALUES)]
    downs = [name for name in names if "ffn_down" in name and _is_matrix(name, tensors[name])]
    layers = structure["layers"] + structure["prediction_layers"]
    experts = structure["experts"] if "experts" in structure.used else 0
    places = {name: (number, len(values)) for number, name in enumerate(values)}
    places |= {
        name: (_layer_of(name) if experts > 1 else number, layers) for number, name in enumerate(downs)
    }
    heads = (
        ["output.weight"]
        if "output.weight" in tensors
        else ["token_embd.weight", "per_layer_token_embd.weight"]
    )
    is_70b = layers == 80 and (
        architecture == "qwen2" or (architecture == "llama" and structure["heads"] != structure["kv_heads"])
    )
    for name in (name for name in names if _is_matrix(name, tensors[name]) and name != _NEVER_IN_BLOCKS):
        kind, shape = file_type.usual, tensors[name].shape
        if kind == MXFP4:
            kind = MXFP4 if len(shape) > 2 and shape[0] > 1 else Q8_0
        elif name in heads:
            kind = Q8_0 if kind == Q8_0 or shape[-1] % kind.block_size else Q6_K
        elif experts == 8 and name.endswith((*_VALUES, "attn_k.weight")):
            kind = Q8_0
        elif file_type.is_mixed and name in places and _gets_more_bits(*places[name]):
            kind = Q6_K
        elif kind == Q4_K and (
            name.endswith("attn_output.weight") if experts == 8 else is_70b and name in values
        ):
            kind = Q5_K
        kind = _FOR_SHORT_ROWS.get(kind, kind) if shape[-1] % kind.block_size else kind
        types[name] = F16 if shape[-1] % kind.block_size else kind
    if file_type.usual == MXFP4 and MXFP4 not in types.values():
        raise ReloomError(
            "--quantize mxfp4 is for experts whose rows are a multiple of 32, and this model has none."
        )
    return types | kept


def counted(types: Iterable[GgmlType]) -> str:
    return ", ".join(f"{kind.name} ({count:,})" for kind, count in Counter(types).most_common())


def _layer_of(name: str) -> int:
    return int(found[1]) if (found := _LAYER.match(name)) else -1


def _gets_more_bits(number: int, count: int) -> bool:
    return number < count // 8 or number >= 7 * count // 8 or (number - count // 8) % 3 == 2
