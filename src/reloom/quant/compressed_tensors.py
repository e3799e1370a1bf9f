"""Weights whose scales are called `weight_scale`: FP8 by tensor, channel or block, and compressed-tensors' INT4."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import gcd

import numpy as np

from reloom.errors import ReloomError, some
from reloom.quant.base import Encoded, Form, Format, Recipe, Scheme, Stored, Tensors
from reloom.quant.block_fp8 import BlockFp8
from reloom.quant.groups import LARGEST_INT4, PER_WORD, GroupCodes, GroupScales, ScaledRows, WholeScale
from reloom.quant.projections import usual_projections
from reloom.quant.scaling import LARGEST_FP8
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Dequantised
from reloom.tensor.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2, FLOAT32, FLOATS, DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array

_FOR_ACTIVATIONS = (
    "input_scale",
    "input_scale_ub",
    "activation_scale",
    "output_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "input_global_scale",
)
_OF_WEIGHTS = ("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx", "weight_global_scale")
_PREFIXES = re.compile(r"^(?:(?:model|language_model)\.)+")
_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


def _recognises(scheme: Scheme) -> bool:
    match scheme:
        case {"quant_method": "compressed-tensors" | "fbgemm_fp8"}:
            return True
        case {"quant_method": "modelopt", "quant_algo": "FP8" | "FP8_PER_CHANNEL_PER_TOKEN"}:
            return True
        case {"quant_method": "fp8", **rest}:
            return not rest.get("weight_block_size")
    return False


def _decode(stored: Stored, scheme: Scheme) -> Iterator[str]:
    blocks = _stated_blocks(scheme)
    count = 0
    for name, codes in list(stored.tensors.items()):
        is_packed = name.endswith(".weight_packed")
        if not is_packed and codes.dtype not in (FLOAT8_E4M3, FLOAT8_E5M2):
            continue
        weight = name.removesuffix("_packed")
        scale = next(
            (weight + end for end in ("_scale", "_scale_inv") if weight + end in stored.tensors), None
        )
        if scale is None:
            raise ReloomError(f"{name} is quantised, but its scales, {weight}_scale, are missing.")
        if len(codes.shape) != 2 or not codes.size or (is_packed and codes.dtype != np.int32):
            raise ReloomError(
                f"{name} is {codes.dtype.name} {list(codes.shape)}, which is no matrix of FP8 or INT4."
            )
        shape = _unpacked_shape(stored, weight, blocks) if is_packed else codes.shape
        product = _product(weight, shape, codes, stored.tensors[scale], blocks)
        stored.replace(
            filter(stored.tensors.__contains__, (name, scale, f"{weight}_shape")), {weight: product}
        )
        count += 1
    if unused := [name for name in stored.tensors if name.endswith(_OF_WEIGHTS)]:
        raise ReloomError(f"These belong to no weight that reloom can dequantise: {some(unused)}.")
    for name in [name for name in stored.tensors if name.rpartition(".")[2] in _FOR_ACTIVATIONS]:
        stored.drop(name, "a scale for quantising activations")
    if count:
        yield f"{count:,} FP8 or INT4 weights dequantised, to bfloat16 unless --dtype says otherwise"


def _stated_blocks(scheme: Scheme) -> set[Shape]:
    """Gives the blocks and groups of a compressed-tensors config. Refuses whatever else it does to the weights."""

    def refusal(what: str) -> ReloomError:
        return ReloomError(
            f"The model is quantised with compressed-tensors' {what:.120}. Of its forms, reloom dequantises FP8, "
            "NVFP4 and symmetric packed INT4 only; convert the unquantised model."
        )

    if scheme["quant_method"] != "compressed-tensors":
        return set()
    if scheme.get("format") not in _FORMATS:
        raise refusal(f"format {scheme.get('format')}")
    if scheme.get("transform_config"):
        raise refusal("transform_config")
    groups, blocks = scheme.get("config_groups"), set[Shape]()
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


def _unpacked_shape(stored: Stored, weight: str, blocks: set[Shape]) -> Shape:
    rows, words = stored.tensors[f"{weight}_packed"].shape
    scales, stated = stored.tensors.get(f"{weight}_scale"), stored.tensors.get(f"{weight}_shape")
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


@dataclass(frozen=True)
class Grouped(Form):
    """FP8 or INT4, with a scale for each group of a row, for each row, or for the whole matrix."""

    is_int4: bool
    block: Shape  # 0 stands for a whole side.
    scale_dtype: DType
    scale_ending: str = "_scale"
    scale_axes: int = 2
    shape_dtype: DType | None = None  # of `weight_shape`, if it is stored

    @property
    def label(self) -> str:
        return "INT4" if self.is_int4 else "FP8"

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        rows, columns = tensor.shape
        block = (self.block[0] or rows, self.block[1] or columns)
        if columns % block[1]:
            raise ReloomError(f"{name} has {columns:,} inputs, but its groups need a multiple of {block[1]}.")
        grid = (rows // block[0], columns // block[1])
        shape = (rows, -(-columns // PER_WORD)) if self.is_int4 else tensor.shape
        dtype = np.dtype(np.int32) if self.is_int4 else FLOAT8_E4M3
        measured: list[Tensor] = []
        if isinstance(tensor, Dequantised) and (
            (tensor.block, tensor.codes.shape, tensor.codes.dtype, tensor.scales.shape, tensor.scales.dtype)
            == (block, shape, dtype, grid, self.scale_dtype)
        ):
            codes, scales = tensor.codes, tensor.scales
        else:
            common = (grid, self.scale_dtype, tensor, name, (0, 0))
            largest = LARGEST_INT4 if self.is_int4 else LARGEST_FP8
            scales = GroupScales(*common, block[1], largest) if self.block[0] else WholeScale(*common)
            codes = GroupCodes(shape, dtype, tensor, name, (0, 0), scales, block)
            leaves = scales.found if isinstance(scales, GroupScales) else None
            measured.append(replace(codes, errors={}, leaves=leaves))
        stored = {
            f"{name}_packed" if self.is_int4 else name: measured[0] if measured else codes,
            name + self.scale_ending: scales.reshape(grid[: self.scale_axes]),
        }
        if self.shape_dtype is not None:
            stored[f"{name}_shape"] = from_array(np.array(tensor.shape, self.shape_dtype))
        kind = ScaledRows if block[0] == 1 else Dequantised
        return Encoded(stored, kind(tensor.shape, BFLOAT16, codes, scales, block, name), measured)


def _form_of(name: str, values: Tensor, stored: Tensors, scheme: Scheme) -> Form:
    assert isinstance(values, Dequantised)
    if scheme.get("sparsity_config"):
        raise ReloomError("It is sparse, which reloom does not make a model.")
    if values.codes.dtype == FLOAT8_E5M2:
        raise ReloomError(f"It has {name} in float8_e5m2.")
    # One group or block may happen to cover a side of their weight, and not of the one that is written.
    stated = sorted(_stated_blocks(scheme), key=lambda block: (block != values.block, block))
    fitting = (b for b in stated if values.block in (b, tuple(map(min, b, values.shape))))
    block = next(fitting, (int(values.block[0] == 1), 0))
    ending = next(end for end in ("_scale", "_scale_inv") if name + end in stored)
    scales, shape = stored[name + ending], stored.get(f"{name}_shape")
    if block[0] > 1:
        return BlockFp8(block, scales.dtype, ending=f"weight{ending}")
    is_int4 = values.codes.dtype != FLOAT8_E4M3
    return Grouped(is_int4, block, scales.dtype, ending, len(scales.shape), shape.dtype if shape else None)


def usual(tensors: Tensors, spared: Sequence[str], packing: str, **group: Scheme) -> tuple[list[str], Scheme]:
    """Gives the weights to quantise, and the config that says so."""
    chosen, left = usual_projections(tensors, spared)
    if stacks := [name for name in chosen if len(tensors[name].shape) == 3]:
        raise ReloomError(
            f"{stacks[0]} is a stack of experts, which engines load only as FP8 in whole blocks of 128."
        )
    # Each loader puts prefixes of its own before a tower and before the language model beside it.
    endings = [rf"re:(.*\.)?{re.escape(_PREFIXES.sub('', name))}$" for name in left] if spared else []
    towers = [
        rf"re:(.*\.)?{re.escape(_PREFIXES.sub('', glob).removesuffix('*'))}.*" for glob in sorted(spared)
    ]
    endings = [
        each
        for each, name in zip(endings, left, strict=False)
        if not any(fnmatchcase(name, glob) for glob in spared)
    ]
    return chosen, {
        "quant_method": "compressed-tensors",
        "format": packing,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "ignore": [*left, *endings, *towers],
        # Without this, transformers dequantises at the first call, imitates FP8 activations and refuses `.float()`.
        "dequantize": True,
    }


def _by_row(tensors: Tensors, spared: Sequence[str]) -> Recipe:
    """This is llm-compressor's FP8_DYNAMIC."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    weights, inputs = (
        fp8 | {"strategy": "channel", "dynamic": False},
        fp8 | {"strategy": "token", "dynamic": True},
    )
    chosen, scheme = usual(tensors, spared, "float-quantized", weights=weights, input_activations=inputs)
    return Recipe(dict.fromkeys(chosen, Grouped(False, (1, 0), FLOAT32)), scheme)


def _int4(tensors: Tensors, spared: Sequence[str]) -> Recipe:
    """This is llm-compressor's W4A16, with the largest group that engines take and that divides every row."""
    weights: Scheme = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "dynamic": False}
    chosen, scheme = usual(tensors, spared, "pack-quantized", weights=weights)
    size = weights["group_size"] = max(32, gcd(128, *(tensors[name].shape[1] for name in chosen)))
    forms = {
        name: Grouped(True, (1, size), tensors[name].dtype, shape_dtype=np.dtype(np.int64)) for name in chosen
    }
    return Recipe(forms, scheme)


FORMAT = Format(
    reads={
        "fp8": "a scale for each tensor or row",
        "fbgemm_fp8": "a scale for each row",
        "compressed-tensors": "FP8 by tensor, row or block; symmetric packed INT4 by group or row",
        "modelopt": "FP8 by tensor or row",
    },
    recognises=_recognises,
    decode=_decode,
    form_of=_form_of,
    recipes={"fp8-row": _by_row, "int4": _int4},
)
