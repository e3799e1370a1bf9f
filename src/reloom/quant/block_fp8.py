"""FP8 with a scale for each block, as DeepSeek published it. DeepSeek-V4 has its experts in FP4 beside it."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from reloom.errors import ReloomError, some
from reloom.quant.base import Encoded, Form, Format, Recipe, Scheme, Stored, Tensors
from reloom.quant.mxfp4 import GROUP, Fp4Codes, Fp4Scales, Mxfp4, groups_in
from reloom.quant.projections import usual_projections
from reloom.quant.scaling import LARGEST_FP8, FoundScales, FromWeights, group_peaks, round_to_fp8, scales_for
from reloom.tensor.boxes import Shape
from reloom.tensor.compiled import Scales
from reloom.tensor.computed import Dequantised, cast, in_whole_bands
from reloom.tensor.dtypes import (
    BFLOAT16,
    FLOAT8_E4M3,
    FLOAT8_E8M0,
    FLOAT8S,
    FLOAT32,
    FLOATS,
    SIGNED_BYTE,
    Array,
    DType,
    bits,
)
from reloom.tensor.lazy import BLOCK_BYTES, Tensor, stack

SCALE = "weight_scale_inv"  # Despite the name, weights are multiplied by it.
_ENDINGS = (SCALE, "scale")  # Each takes the place of `weight`. The second is DeepSeek-V4's.
_FLOAT8S = frozenset(FLOAT8S)
_LARGEST_BLOCK = 1024


def scale_name(weight: str, ending: str) -> str:
    return weight.removesuffix("weight") + ending if weight.endswith("weight") else f"{weight}_scale_inv"


@dataclass(frozen=True)
class BlockFp8(Form):
    block: Shape = (128, 128)
    scale_dtype: DType = FLOAT32
    powers_of_two: bool = False
    ending: str = SCALE
    label = "FP8"
    axes = (2, 3)

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        if len(tensor.shape) == 3:  # These are experts.
            each = [self.encode(name, matrix) for matrix in tensor.unstack()]
            stored = {own: stack([one.stored[own] for one in each]) for own in each[0].stored}
            return Encoded(
                stored, stack([one.values for one in each]), [codes for one in each for codes in one.measured]
            )
        measured: list[Tensor] = []
        if isinstance(tensor, Dequantised) and self._is_the_form_of(tensor):
            codes, scales = tensor.codes, cast(tensor.scales, self.scale_dtype, name)
        else:
            grid = tuple(-(-size // step) for size, step in zip(tensor.shape, self.block, strict=True))
            codes = Fp8Codes(tensor.shape, FLOAT8_E4M3, tensor, name, (0, 0), self)
            scales = own = Fp8Scales(grid, self.scale_dtype, tensor, name, (0, 0), self)
            measured.append(replace(codes, errors={}, leaves=own.found))
        values = Dequantised(tensor.shape, BFLOAT16, codes, scales, self.block, name)
        return Encoded(
            {name: measured[0] if measured else codes, scale_name(name, self.ending): scales},
            values,
            measured,
        )

    def misreading(self, name: str, shape: Shape) -> str:
        if len(shape) == 3:
            return "is a stack of experts, whose scales transformers 5.27 leaves out where it dequantises, as on a CPU."
        if any(size > step and size % step for size, step in zip(shape, self.block, strict=True)):
            return "ends in a short block, which transformers and vLLM misread. --quantize fp8 scales by row instead."
        return ""

    def _is_the_form_of(self, tensor: Dequantised) -> bool:
        is_same = (tensor.block, tensor.codes.shape) == (
            self.block,
            tensor.shape,
        ) and tensor.codes.dtype == FLOAT8_E4M3
        has_fitting_scales = not self.powers_of_two or tensor.scales.dtype == FLOAT8_E8M0
        return is_same and has_fitting_scales and self.scale_dtype in (tensor.scales.dtype, FLOAT32)

    def scales(self, values: Array, name: str) -> Array:
        """Gives those of a row of blocks, as they will be stored."""
        peaks = group_peaks(values, self.block[1], over_rows=True)[0]
        return scales_for(peaks, LARGEST_FP8, self.scale_dtype, name, self.powers_of_two)


@dataclass(frozen=True)
class Fp4Matrix(Form):
    ending: str
    label = "FP4"

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        rows, columns = tensor.shape
        scales = Fp4Scales((rows, groups_in(name, columns)), FLOAT8_E8M0, tensor, name, (0, 0))
        codes = Fp4Codes((rows, columns // 2), SIGNED_BYTE, tensor, name, (0, 0))
        measured, values = replace(codes, errors={}), Mxfp4(tensor.shape, BFLOAT16, codes, scales, name)
        return Encoded({name: measured, scale_name(name, self.ending): scales}, values, [measured])


@dataclass(frozen=True, slots=True)
class Fp8Scales(FoundScales):
    scheme: BlockFp8

    def _needed(self) -> Tensor:
        return self._blocks(self.scheme.block, self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def _compute(self, out: Array) -> None:
        needed, height = self._needed(), self.scheme.block[0]
        for band, top in enumerate(range(0, needed.shape[0], height)):
            values = needed.narrow(0, top, min(top + height, needed.shape[0])).read()
            out[band] = self.scheme.scales(values, self.name)


@dataclass(frozen=True, slots=True)
class Fp8Codes(FromWeights):
    scheme: BlockFp8

    @property
    def block_bytes(self) -> int:
        # A row of blocks that two windows share is read twice.
        return in_whole_bands(self, self.scheme.block[0], 8 * BLOCK_BYTES)

    def _needed(self) -> Tensor:
        spans = list(zip(self.starts, self.shape, self.scheme.block, strict=True))
        starts = tuple(start // step for start, _, step in spans)
        return self._blocks(
            self.scheme.block, starts, tuple(-(-(start + size) // step) for start, size, step in spans)
        )

    def fill(self, out: Array) -> None:
        needed, (height, width), (rows, columns) = self._needed(), self.scheme.block, self.shape
        above, before, squares = self.starts[0] % height, self.starts[1] % width, np.zeros(2)
        for top in range(0, needed.shape[0], height):
            values = needed.narrow(0, top, min(top + height, needed.shape[0])).read()
            scales = Scales(self.scheme.scales(values, self.name), width, before)
            self._leave((self.starts[0] + top) // height, scales.values[None], values.shape[1])
            first, stop = max(top, above), min(top + len(values), above + rows)
            part = values[first - top : stop - top, before : before + columns]
            round_to_fp8(bits(out)[first - above : stop - above], part, scales, squares)
        self._note(*squares)


def _ending_of(weight: str, names: Container[str]) -> str:
    if ending := next((ending for ending in _ENDINGS if scale_name(weight, ending) in names), None):
        return ending
    raise ReloomError(f"{weight} is quantised, but its scales, {scale_name(weight, SCALE)}, are missing.")


def _block_of(scheme: Scheme) -> Shape:
    match scheme["weight_block_size"]:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return min(rows, 1 << 48), min(columns, 1 << 48)
    raise ReloomError("The model is quantised with FP8 whose weight_block_size is not two sizes.")


def _decode(stored: Stored, scheme: Scheme) -> Iterator[str]:
    block, tensors = _block_of(scheme), stored.tensors
    fp4 = [
        name for name, tensor in tensors.items() if tensor.dtype == SIGNED_BYTE and name.endswith(".weight")
    ]
    fp8 = [n for n, t in tensors.items() if t.dtype in _FLOAT8S and not n.endswith(("_scale_inv", ".scale"))]
    for name in (*fp4, *fp8):
        codes, scales = tensors[name], tensors[scale := scale_name(name, _ending_of(name, tensors))]
        values = (
            _fp4(name, codes, scales) if codes.dtype == SIGNED_BYTE else _product(name, codes, scales, block)
        )
        stored.replace([name, scale], {name: values})
    if unused := [n for n, t in tensors.items() if n.endswith("_scale_inv") or t.dtype in _FLOAT8S]:
        raise ReloomError(f"These scales belong to no FP8 weight: {some(unused)}.")
    if fp4:
        yield f"{len(fp4):,} FP4 weights dequantised to bfloat16, which holds their values exactly"
    if fp8:
        yield f"{len(fp8):,} FP8 weights dequantised, to bfloat16 unless --dtype says otherwise"


def _product(name: str, codes: Tensor, scales: Tensor, block: Shape) -> Tensor:
    grid = (
        *codes.shape[:-2],
        *(-(-size // step) for size, step in zip(codes.shape[-2:], block, strict=False)),
    )
    if len(codes.shape) not in (2, 3) or scales.shape != grid or scales.dtype not in (*FLOATS, FLOAT8_E8M0):
        raise ReloomError(
            f"The scales of {name} are {scales.dtype.name} {list(scales.shape)}, but blocks of {list(block)} in "
            f"{list(codes.shape)} need floating-point scales of {list(grid)}."
        )
    if len(codes.shape) == 3:  # experts, fused
        return stack(
            [_product(name, *pair, block) for pair in zip(codes.unstack(), scales.unstack(), strict=True)]
        )
    return Dequantised(codes.shape, BFLOAT16, codes, scales, block, name)


def _fp4(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    rows, groups = scales.shape if len(scales.shape) == 2 else (0, 0)
    if not codes.size or codes.shape != (rows, groups * GROUP // 2) or scales.dtype != FLOAT8_E8M0:
        raise ReloomError(
            f"{name} is int8 {list(codes.shape)} and its scales {scales.dtype.name} {list(scales.shape)}, "
            f"but packed FP4 has one float8_e8m0fnu for every {GROUP // 2} bytes of a row."
        )
    return Mxfp4((rows, groups * GROUP), BFLOAT16, codes, scales, name)


def _form_of(name: str, values: Tensor, stored: Tensors, scheme: Scheme) -> Form:
    ending, block = _ending_of(name, stored), _block_of(scheme)
    if isinstance(values, Mxfp4):
        return Fp4Matrix(ending)
    if scheme.get("activation_scheme", "dynamic") != "dynamic":
        raise ReloomError("It has static scales for activations, which need calibration data.")
    if stored[name].dtype != FLOAT8_E4M3 or max(block) > _LARGEST_BLOCK:
        raise ReloomError(f"It has {name} in {stored[name].dtype.name}, in blocks of {list(block)}.")
    dtype = stored[scale_name(name, ending)].dtype
    return BlockFp8(block, dtype, dtype == FLOAT8_E8M0 or scheme.get("scale_fmt") == "ue8m0", ending)


def _recipe(tensors: Tensors, spared: Sequence[str]) -> Recipe:
    chosen, left = usual_projections(tensors, spared)
    form = BlockFp8()
    scheme = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8"}
    # vLLM seeks each module's whole name. SGLang has other names within a tower, and finds the tower's own.
    whole = sorted({glob.rstrip(".*") for glob in spared} - {*left})
    lists = {"weight_block_size": list(form.block), "modules_to_not_convert": [*left, *whole]}
    return Recipe(dict.fromkeys(chosen, form), scheme | lists)


FORMAT = Format(
    reads={
        "fp8": "blocks of a `weight_block_size`, as in DeepSeek-V3, also beside DeepSeek-V4's experts in FP4"
    },
    recognises=lambda scheme: scheme.get("quant_method") == "fp8" and bool(scheme.get("weight_block_size")),
    decode=_decode,
    config_keys=["expert_dtype"],  # DeepSeek-V4 says by this whether its experts are FP4.
    form_of=_form_of,
    recipes={"fp8": _recipe},
)
