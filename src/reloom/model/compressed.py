"""Weights whose scales are called `weight_scale`: FP8 by tensor, channel or block, and compressed-tensors' INT4."""

from typing import Any

import numpy as np

from reloom.errors import ReloomError, some
from reloom.model.ledger import Ledger
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Dequantised
from reloom.tensor.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOATS
from reloom.tensor.lazy import Tensor
from reloom.tensor.scaled import PER_WORD, ScaledRows

_FOR_ACTIVATIONS = (
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)
_OF_WEIGHTS = ("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx", "weight_global_scale")
_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


def is_compressed(quantisation: object) -> bool:
    match quantisation:
        case {"quant_method": "compressed-tensors" | "fbgemm_fp8"}:
            return True
        case {"quant_method": "fp8", **rest}:
            return not rest.get("weight_block_size")
    return False


def decompress(ledger: Ledger, quantisation: dict[str, Any]) -> None:
    blocks = stated_blocks(quantisation)
    count = 0
    for name, codes in list(ledger.tensors.items()):
        is_packed = name.endswith(".weight_packed")
        if not is_packed and codes.dtype not in (FLOAT8_E4M3, FLOAT8_E5M2):
            continue
        weight = name.removesuffix("_packed")
        scale = next((weight + end for end in ("_scale", "_scale_inv") if weight + end in ledger), None)
        if scale is None:
            raise ReloomError(f"{name} is quantised, but its scales, {weight}_scale, are missing.")
        if len(codes.shape) != 2 or not codes.size or (is_packed and codes.dtype != np.int32):
            raise ReloomError(
                f"{name} is {codes.dtype.name} {list(codes.shape)}, which is no matrix of FP8 or INT4."
            )
        shape = _unpacked_shape(ledger, weight, blocks) if is_packed else codes.shape
        product = _product(weight, shape, codes, ledger.tensors[scale], blocks)
        ledger.replace([name, scale, *[f"{weight}_shape"] * (f"{weight}_shape" in ledger)], {weight: product})
        count += 1
    if unused := [name for name in ledger.tensors if name.endswith(_OF_WEIGHTS)]:
        raise ReloomError(f"These belong to no weight that reloom can dequantise: {some(unused)}.")
    for name in [name for name in ledger.tensors if name.rpartition(".")[2] in _FOR_ACTIVATIONS]:
        ledger.drop(name, "a scale for quantising activations")
    if count:
        ledger.changes.append(
            f"{count:,} FP8 or INT4 weights dequantised, to bfloat16 unless --dtype says otherwise"
        )


def stated_blocks(quantisation: dict[str, Any]) -> set[Shape]:
    """The blocks and groups of a compressed-tensors config. Refuses whatever else it does to the weights."""

    def refusal(what: str) -> ReloomError:
        return ReloomError(
            f"The model is quantised with compressed-tensors' {what:.120}. Of its forms, reloom dequantises FP8 and "
            "symmetric packed INT4 only; convert the unquantised model."
        )

    if quantisation["quant_method"] != "compressed-tensors":
        return set()
    if quantisation.get("format") not in _FORMATS:
        raise refusal(f"format {quantisation.get('format')}")
    if quantisation.get("transform_config"):
        raise refusal("transform_config")
    groups, blocks = quantisation.get("config_groups"), set[Shape]()
    if not isinstance(groups, dict):
        raise refusal("config without config_groups")
    for group in groups.values():
        match weights := group.get("weights") if isinstance(group, dict) else group:
            case {"symmetric": False}:
                raise refusal("asymmetric weights")
            case {"type": "float", "num_bits": 8} | {"type": "int", "num_bits": 4} | None:
                pass
            case {"type": kind, "num_bits": count}:
                raise refusal(f"{count}-bit {kind} weights")
            case _:
                raise refusal("weights of no stated type")
        match weights:
            case {"block_structure": [int(rows), int(columns)]} if (
                0 < min(rows, columns) <= max(rows, columns) < 1 << 48
            ):
                blocks.add((rows, columns))
            case {"group_size": int(size)} if 0 < size < 1 << 48:
                blocks.add((1, size))
    return blocks


def _unpacked_shape(ledger: Ledger, weight: str, blocks: set[Shape]) -> Shape:
    rows, words = ledger.tensors[f"{weight}_packed"].shape
    scales, stated = ledger.tensors.get(f"{weight}_scale"), ledger.tensors.get(f"{weight}_shape")
    # Whole groups settle it, which spares a read for each of a hundred thousand experts.
    if (
        scales
        and len(scales.shape) == 2
        and scales.shape[1]
        and (1, words * PER_WORD / scales.shape[1]) in blocks
    ):
        return rows, words * PER_WORD
    shape = (
        tuple(map(int, stated.read())) if stated and stated.shape == (2,) and stated.dtype.kind == "i" else ()
    )
    if not shape or (shape[0], -(-shape[1] // PER_WORD)) != (rows, words):
        raise ReloomError(f"{weight}_shape is missing, or does not fit the packed shape {[rows, words]}.")
    return shape


def _product(name: str, shape: Shape, codes: Tensor, scales: Tensor, blocks: set[Shape]) -> Tensor:
    grid = (*scales.shape, 1, 1)[:2] if len(scales.shape) < 2 else scales.shape
    fitting = [
        block
        for block in (shape, (1, shape[1]), *sorted(blocks))
        if grid == (-(-shape[0] // block[0]), -(-shape[1] // block[1]))
    ]
    if not fitting or scales.dtype not in FLOATS or (codes.dtype == np.int32 and fitting[0][0] > 1):
        raise ReloomError(
            f"{name} is {list(shape)} and its scales {scales.dtype.name} {list(scales.shape)}, which is not one float "
            "for each row, nor for each group or block of the quantization_config, nor one for all of an FP8 weight."
        )
    kind = ScaledRows if fitting[0][0] == 1 else Dequantised
    return kind(shape, BFLOAT16, codes, scales.reshape(grid), fitting[0], name)
