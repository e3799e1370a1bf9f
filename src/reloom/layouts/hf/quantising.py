"""Turns the tensors that a recipe names into codes and scales."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reloom.errors import ReloomError, some
from reloom.families.hf_names import read_hf_names
from reloom.layouts.hf.recipes import SCALE, Form, Recipe
from reloom.model.config import Config
from reloom.model.ledger import Ledger, Remarks
from reloom.model.model import Model
from reloom.tensor.computed import Dequantised, cast
from reloom.tensor.dtypes import BFLOAT16, BYTE, FLOAT8_E4M3, FLOAT8_E8M0, FLOAT32, FLOATS, SIGNED_BYTE
from reloom.tensor.fp4 import GROUP, Mxfp4
from reloom.tensor.grouped import LARGEST_INT4, GroupCodes, GroupScales, WholeScale
from reloom.tensor.lazy import Tensor, stack
from reloom.tensor.quantising import (
    LARGEST_FP8,
    Fp4Codes,
    Fp4Scales,
    Fp8Codes,
    Fp8Scales,
    Fp8Scheme,
    measured_error,
)
from reloom.tensor.scaled import PER_WORD, ScaledRows
from reloom.tensor.stored import from_array

_SAMPLED_TENSORS = 512
_SAMPLE = (128, 256)


@dataclass(frozen=True)
class Quantised:
    stored: dict[str, Tensor]  # by what is added to the name
    values: Tensor  # as they read back
    measured: Sequence[Tensor] = ()  # the codes among `stored` that are computed, and so note their error


def quantised(tensors: Mapping[str, Tensor], recipe: Recipe, remarks: Remarks) -> dict[str, Quantised]:
    if not recipe.names:
        raise ReloomError("None of the model's tensors is one that this scheme quantises.")
    results = {}
    for name in recipe.names:
        tensor, form = tensors[name], recipe.forms.get(name)
        if (
            tensor.dtype not in FLOATS
            or not tensor.size
            or len(tensor.shape) != (2 if recipe.fp8 or form else 3)
        ):
            raise ReloomError(
                f"{name} is {tensor.dtype.name} {list(tensor.shape)}, which this scheme has no form for."
            )
        if form:
            results[name] = _in_form(name, tensor, form)
        elif name in recipe.fp4:
            results[name] = _fp4(name, tensor)
        else:
            results[name] = _fp8(name, tensor, recipe.fp8) if recipe.fp8 else _mxfp4(name, tensor)
    sampled = recipe.names[:: len(results) // (_SAMPLED_TENSORS + 1) + 1]
    error, worst = max((_error(tensors[name], results[name].values), name) for name in sampled)
    kinds = {"INT4" if form.is_int4 else "FP8" for form in recipe.forms.values()}
    method = " and ".join(sorted(kinds)) or (
        "FP8 and FP4" if recipe.fp4 else "FP8" if recipe.fp8 else "MXFP4"
    )
    done = f"{len(results):,} tensors quantised to {method}, with a worst"
    remarks.changes.append(line := f"{done} sampled relative error of {error:.1%}, in {worst}")

    def over_all_values() -> str:
        errors = [(measured_error(result.measured), name) for name, result in results.items()]
        known = [(error, name) for error, name in errors if error is not None]
        return (
            "{} relative error of {:.1%}, in {}".format(done, *max(known))
            if len(known) == len(errors)
            else line
        )

    remarks.rewordings[line] = over_all_values
    block = recipe.fp8.block if recipe.fp8 else ()
    if ragged := [
        n
        for n in results
        if n not in recipe.fp4 and any(a > b and a % b for a, b in zip(tensors[n].shape, block, strict=False))
    ]:
        remarks.warnings.append(
            f"{some(ragged, 2)} end in a short block, as some of DeepSeek-V3's weights do. Where transformers "
            "dequantises as it loads, as on a CPU, it takes blocks to be equal, and refuses or misreads these."
        )
    return results


def as_read_back(model: Model, tensors: Mapping[str, Tensor], config: Config) -> Model:
    ledger = Ledger()
    ledger.add(tensors)
    weights = read_hf_names(ledger, config).weights
    if lost := [role for role in model.weights if role not in weights]:
        raise ReloomError(f"Quantised, the model would not read back with {some(lost)}.")
    return replace(model, weights={role: weights[role] for role in model.weights}, own_names={})


def _fp8(name: str, tensor: Tensor, scheme: Fp8Scheme) -> Quantised:
    if isinstance(tensor, Dequantised) and _is_in(scheme, tensor):
        codes, scales = tensor.codes, cast(tensor.scales, scheme.scale_dtype, name)
    else:
        grid = tuple(-(-size // step) for size, step in zip(tensor.shape, scheme.block, strict=True))
        codes = Fp8Codes(tensor.shape, FLOAT8_E4M3, tensor, name, (0, 0), scheme)
        scales = Fp8Scales(grid, scheme.scale_dtype, tensor, name, (0, 0), scheme)
    values = Dequantised(tensor.shape, BFLOAT16, codes, scales, scheme.block, name)
    measured = [replace(codes, errors={})] if isinstance(codes, Fp8Codes) else []
    return Quantised({"": measured[0] if measured else codes, SCALE: scales}, values, measured)


def _is_in(scheme: Fp8Scheme, tensor: Dequantised) -> bool:
    """Whether the source's own codes and scales can be kept."""
    is_same = (tensor.block, tensor.codes.shape, tensor.codes.dtype) == (
        scheme.block,
        tensor.shape,
        FLOAT8_E4M3,
    )
    has_fitting_scales = not scheme.powers_of_two or tensor.scales.dtype == FLOAT8_E8M0
    return is_same and has_fitting_scales and scheme.scale_dtype in (tensor.scales.dtype, FLOAT32)


def _in_form(name: str, tensor: Tensor, form: Form) -> Quantised:
    (rows, columns), block = (
        tensor.shape,
        tuple(a or b for a, b in zip(form.block, tensor.shape, strict=True)),
    )
    if block[0] > 1 and all(form.block):
        result = _fp8(name, tensor, Fp8Scheme(block, form.scale_dtype))
        return replace(result, stored={"": result.stored[""], form.scale_ending: result.stored[SCALE]})
    if columns % block[1]:
        raise ReloomError(f"{name} has {columns:,} inputs, but its groups need a multiple of {block[1]}.")
    grid = (rows // block[0], columns // block[1])
    shape, dtype = (
        ((rows, -(-columns // PER_WORD)), np.dtype(np.int32)) if form.is_int4 else (tensor.shape, FLOAT8_E4M3)
    )
    measured: list[Tensor] = []
    if isinstance(tensor, Dequantised) and (
        (tensor.block, tensor.codes.shape, tensor.codes.dtype, tensor.scales.shape, tensor.scales.dtype)
        == (block, shape, dtype, grid, form.scale_dtype)
    ):
        codes, scales = tensor.codes, tensor.scales
    else:
        common, largest = (
            (grid, form.scale_dtype, tensor, name, (0, 0)),
            LARGEST_INT4 if form.is_int4 else LARGEST_FP8,
        )
        scales = GroupScales(*common, block[1], largest) if form.block[0] else WholeScale(*common)
        codes = GroupCodes(shape, dtype, tensor, name, (0, 0), scales, block)
        measured.append(replace(codes, errors={}))
    stored = {
        "_packed" if form.is_int4 else "": measured[0] if measured else codes,
        form.scale_ending: scales.reshape(grid[: form.scale_axes]),
    }
    if form.shape_dtype is not None:
        stored["_shape"] = from_array(np.array(tensor.shape, form.shape_dtype))
    kind = ScaledRows if block[0] == 1 else Dequantised
    return Quantised(stored, kind(tensor.shape, BFLOAT16, codes, scales, block, name), measured)


def _groups(name: str, columns: int) -> int:
    if columns % GROUP:
        raise ReloomError(f"{name} has {columns:,} inputs, but MXFP4 needs a multiple of {GROUP}.")
    return columns // GROUP


def _fp4(name: str, matrix: Tensor) -> Quantised:
    rows, columns = matrix.shape
    scales = Fp4Scales((rows, _groups(name, columns)), FLOAT8_E8M0, matrix, name, (0, 0))
    codes = Fp4Codes((rows, columns // 2), SIGNED_BYTE, matrix, name, (0, 0))
    measured = replace(codes, errors={})
    return Quantised(
        {"": measured, SCALE: scales}, Mxfp4(matrix.shape, BFLOAT16, codes, scales, name), [measured]
    )


def _mxfp4(name: str, experts: Tensor) -> Quantised:
    _, columns, rows = experts.shape
    groups = _groups(name, columns)
    blocks, scales, values = list[Tensor](), list[Tensor](), list[Tensor]()
    for matrix in (expert.transpose() for expert in experts.unstack()):
        blocks.append(Fp4Codes((rows, groups, GROUP // 2), BYTE, matrix, name, (0, 0, 0), errors={}))
        scales.append(Fp4Scales((rows, groups), BYTE, matrix, name, (0, 0)))
        flat = Fp4Codes((rows, columns // 2), BYTE, matrix, name, (0, 0))
        values.append(Mxfp4(matrix.shape, BFLOAT16, flat, scales[-1], name).transpose())
    return Quantised({"_blocks": stack(blocks), "_scales": stack(scales)}, stack(values), blocks)


def _error(source: Tensor, result: Tensor) -> float:
    """The length of the difference over that of the source, in the first corner of the first matrix."""
    sizes = (1,) * (len(source.shape) - 2) + tuple(map(min, source.shape[-2:], _SAMPLE))
    after, before = (
        cast(t.window((0,) * len(sizes), sizes), FLOAT32, "").read().astype(float) for t in (result, source)
    )
    return float(np.linalg.norm(after - before) / (np.linalg.norm(before) or 1))
