"""MXFP4: two 4-bit floats in a byte, and one power of two for every 32 values of a row."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from reloom.errors import ReloomError, some
from reloom.quant.base import Encoded, Form, Format, Recipe, Scheme, Stored, Tensors
from reloom.quant.scaling import BAND, FromWeights, finite, group_peaks, in_steps
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape
from reloom.tensor.compiled import Scales
from reloom.tensor.dtypes import BFLOAT16, BYTE, FLOAT32, Array, bits
from reloom.tensor.lazy import BLOCK_BYTES, Tensor, stack

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; the fourth bit is the sign

_STEP = 1 << 16  # bytes of codes; the temporaries of one step fit in a core's cache
LARGEST_SAFE_SCALE = 252  # 6 x 2^125 is within the range of bfloat16
_BAND = 1 << 22  # elements that are read at once
_STACK = re.compile(r".*\.experts\.(gate_up|down)_proj")


@dataclass(frozen=True, slots=True)
class Mxfp4(Tensor):
    """A window on a matrix, as bfloat16, which holds every such value exactly."""

    codes: Tensor  # bytes [rows, groups x 16]; the low half of a byte comes first
    scales: Tensor  # bytes [rows, groups]: the exponent plus 127
    name: str
    skip: int = 0  # columns of the first group that come before this window

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        group, skip = divmod(self.skip + starts[1], GROUP)
        groups, half = -(-(skip + sizes[1]) // GROUP), GROUP // 2
        codes = self.codes.window((starts[0], group * half), (sizes[0], groups * half))
        scales = self.scales.window((starts[0], group), (sizes[0], groups))
        return Mxfp4(sizes, self.dtype, codes, scales, self.name, skip)

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        codes = choose(self.codes)
        return replace(self, shape=(codes.shape[0], self.shape[1]), codes=codes, scales=choose(self.scales))

    def fill(self, out: Array) -> None:
        (rows, columns), step = self.shape, max(1, _STEP // self.codes.shape[1])
        for top in range(0, rows, 16 * step):
            codes, scales = (
                bits(t.narrow(0, top, min(rows, top + 16 * step)).read()) for t in (self.codes, self.scales)
            )
            for row in range(0, len(codes), step):
                values = self._values(codes[row : row + step], scales[row : row + step])
                bits(out)[top + row : top + row + len(values)] = values[:, self.skip : self.skip + columns]

    def _values(self, codes: Array, scales: Array) -> Array:
        indices = codes.reshape(*scales.shape, -1) + (scales.astype(np.intp) << 8)[..., None]
        values: Array = _pairs().take(indices, mode="wrap").view(np.uint16).reshape(len(codes), -1)
        if scales.max() > LARGEST_SAFE_SCALE and not np.isfinite(values.view(BFLOAT16)).all():
            raise ReloomError(f"{self.name} has an MXFP4 scale that makes its values infinite or NaN.")
        return values


@cache
def _pairs() -> Array:
    """For each scale and byte, it gives the bits of its two values."""
    nibbles = np.array([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)])
    pairs = np.stack([np.tile(nibbles, 16), np.repeat(nibbles, 16)], axis=1)
    scales = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
    with np.errstate(all="ignore"):
        values: Array = (scales[:, None, None] * pairs).astype(BFLOAT16)
    return values.view(np.uint32).reshape(-1)


@dataclass(frozen=True, slots=True)
class Fp4Scales(FromWeights):
    def _needed(self) -> Tensor:
        return self._blocks((1, GROUP), self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def fill(self, out: Array) -> None:
        needed = self._needed()
        for top in range(0, len(out), step := max(1, _BAND // needed.shape[1])):
            values = needed.narrow(0, top, min(top + step, len(out))).read()
            bits(out)[top : top + step] = _exponents(values, self.name)


@dataclass(frozen=True, slots=True)
class Fp4Codes(FromWeights):
    """Bytes [rows, groups, 16] as they are stored, or [rows, groups x 16]."""

    @property
    def block_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    def _groups(self) -> tuple[int, int]:
        each = GROUP // 2 if len(self.shape) == 2 else 1
        return self.starts[1] // each, -(-(self.starts[1] + self.shape[1]) // each)

    def _needed(self) -> Tensor:
        first, last = self._groups()
        return self._blocks((1, GROUP), (self.starts[0], first), (self.starts[0] + self.shape[0], last))

    def fill(self, out: Array) -> None:
        values, skip, squares = self._needed().read(), self.starts[-1] % (GROUP // 2), np.zeros(2)
        for row in range(0, len(values), step := max(1, BAND // values.shape[1])):
            part = values[row : row + step]
            scales = Scales(np.ldexp(np.float32(1), _exponents(part, self.name) - 127), GROUP)
            pairs = packed_codes(part, scales, squares).reshape(len(part), *out.shape[1:-1], -1)
            bits(out)[row : row + step] = pairs[..., skip : skip + out.shape[-1]]
        self._note(*squares)


def _exponents(values: Array, name: str) -> Array:
    """Gives 127 plus the exponent of the least power of two that brings each group within 6, so that nothing is
    clipped."""
    peaks = group_peaks(values, GROUP)
    rounded_up = (finite(peaks, name).view(np.int32) + 0x3FFFFF) >> 23  # carries if the mantissa is above 1.5
    exponents: Array = np.clip(rounded_up - 2, 0, LARGEST_SAFE_SCALE)
    return exponents


def packed_codes(values: Array, scales: Scales, squares: Array) -> Array:
    """Gives two to a byte, and adds the squared lengths of the error and of the values to `squares`."""
    out = np.empty((len(values), values.shape[1] // 2), np.uint8)
    if not compiled.to_nibbles(out, values, scales, squares, is_float=True):
        for rows, exact, steps in in_steps(values, scales):
            codes = nearest_codes(exact / steps)
            lost = np.array(MAGNITUDES, FLOAT32).take(codes & 7, mode="clip") * steps - np.abs(exact)
            squares += np.vdot(lost, lost), np.vdot(exact, exact)
            out[rows] = codes[:, ::2] | codes[:, 1::2] << 4
    return out


def nearest_codes(values: Array) -> Array:
    return _fp4_codes().take(_shortened(values), mode="clip")


def _shortened(values: Array) -> Array:
    """Gives the upper 16 bits of each float32, the last of them set if any lower one is. That rounds as the whole
    does."""
    whole = bits(values)
    lower: Array = whole & 0xFFFF
    lower += 0xFFFF
    lower |= whole
    lower >>= 16
    return lower


def _every_bfloat16() -> Array:
    with np.errstate(all="ignore"):
        values: Array = np.nan_to_num(np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).astype(FLOAT32))
    return values


@cache
def _fp4_codes() -> Array:
    """Gives the nearest, and the even one of two that are as near."""
    values, halfway = _every_bfloat16(), np.add(MAGNITUDES[:-1], MAGNITUDES[1:]) / 2
    low, high = np.searchsorted(halfway, abs(values), "left"), np.searchsorted(halfway, abs(values), "right")
    codes: Array = np.where(low % 2, high, low) + 8 * np.signbit(values)
    return codes.astype(np.uint8)


def groups_in(name: str, columns: int) -> int:
    if columns % GROUP:
        raise ReloomError(f"{name} has {columns:,} inputs, but MXFP4 needs a multiple of {GROUP}.")
    return columns // GROUP


class Mxfp4Experts(Form):
    """gpt-oss stores a layer's experts as `X_blocks` and `X_scales`, [out, in], where the plain `X` is [in, out]."""

    axes = (3,)
    label = "MXFP4"

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        _, columns, rows = tensor.shape
        groups = groups_in(name, columns)
        blocks, scales, values = list[Tensor](), list[Tensor](), list[Tensor]()
        for matrix in (expert.transpose() for expert in tensor.unstack()):
            blocks.append(Fp4Codes((rows, groups, GROUP // 2), BYTE, matrix, name, (0, 0, 0), errors={}))
            scales.append(Fp4Scales((rows, groups), BYTE, matrix, name, (0, 0)))
            flat = Fp4Codes((rows, columns // 2), BYTE, matrix, name, (0, 0))
            values.append(Mxfp4(matrix.shape, BFLOAT16, flat, scales[-1], name).transpose())
        return Encoded(
            {f"{name}_blocks": stack(blocks), f"{name}_scales": stack(scales)}, stack(values), blocks
        )


def _decode(stored: Stored, scheme: Scheme) -> Iterator[str]:
    names = [name.removesuffix("_blocks") for name in stored.tensors if name.endswith("_blocks")]
    if not names:
        raise ReloomError(
            "The model is quantised with mxfp4, but not under the names that gpt-oss has for that."
        )
    for name in names:
        codes, scales = stored.tensors[f"{name}_blocks"], stored.tensors.get(f"{name}_scales")
        if scales is None:
            raise ReloomError(f"{name}_blocks is MXFP4, but its scales, {name}_scales, are missing.")
        is_whole = len(scales.shape) == 3 and codes.size and codes.shape == (*scales.shape, GROUP // 2)
        if not is_whole or (codes.dtype, scales.dtype) != (BYTE, BYTE):
            raise ReloomError(
                f"{name}_blocks is {codes.dtype.name} {list(codes.shape)} and its scales {scales.dtype.name} "
                f"{list(scales.shape)}, but MXFP4 has uint8 [experts, rows, groups, 16] and [experts, rows, groups]."
            )
        experts, rows, groups = scales.shape
        matrices = [
            Mxfp4((rows, groups * GROUP), BFLOAT16, *pair, name).transpose()
            for pair in zip(
                codes.reshape((experts, rows, groups * GROUP // 2)).unstack(), scales.unstack(), strict=True
            )
        ]
        stored.replace([f"{name}_blocks", f"{name}_scales"], {name: stack(matrices)})
    if unused := [name for name in stored.tensors if name.endswith("_proj_scales")]:
        raise ReloomError(f"These scales belong to no MXFP4 weight: {some(unused)}.")
    yield f"{len(names):,} MXFP4 tensors dequantised to bfloat16, which holds their values exactly"


def _recipe(tensors: Tensors, spared: Sequence[str]) -> Recipe:
    forms = dict.fromkeys(filter(_STACK.fullmatch, tensors), Mxfp4Experts())
    return Recipe(forms, {"modules_to_not_convert": list(spared), "quant_method": "mxfp4"})


FORMAT = Format(
    reads={"mxfp4": "gpt-oss's experts, whose values bfloat16 holds exactly"},
    recognises=lambda scheme: scheme.get("quant_method") == "mxfp4",
    decode=_decode,
    form_of=lambda name, values, stored, scheme: Mxfp4Experts(),
    recipes={"mxfp4": _recipe},
)
