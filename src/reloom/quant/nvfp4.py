"""NVFP4, of compressed-tensors and of ModelOpt: 4-bit floats, an FP8 scale for every 16, and a global one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from reloom.errors import ReloomError
from reloom.quant import compressed_tensors
from reloom.quant.bands import InBands
from reloom.quant.base import Encoded, Form, Format, Recipe, Scheme, Stored, Tensors
from reloom.quant.mxfp4 import MAGNITUDES, packed_codes
from reloom.quant.scaling import BAND, LARGEST_FP8, FoundScales, FromWeights, finite, group_peaks, peak_of
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape
from reloom.tensor.compiled import Scales
from reloom.tensor.dtypes import BFLOAT16, BYTE, FLOAT8_E4M3, FLOAT32, FLOATS, Array
from reloom.tensor.lazy import BLOCK_BYTES, Tensor

GROUP = 16
_VALUES = np.array([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)], FLOAT32)
_LEAST_SCALE = 2.0**-9
_SHARE_OF_A_PASS = 4 << 20  # values
# By matrix and rows. One that a thread is still finding is None.
_Peaks: TypeAlias = dict[tuple[int, int, int], np.float32 | None]
_UNSCALED = Scales(np.ones(1, FLOAT32), 1 << 48)
# Engines join these into one matrix with one global scale, so each must be written with the same.
_JOINED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
]
_MODULE = re.compile(r"(.*\.)?(\w+)\.weight", re.DOTALL)
_WEIGHTS = {
    "num_bits": 4,
    "type": "float",
    "strategy": "tensor_group",
    "group_size": GROUP,
    "symmetric": True,
}


@dataclass(frozen=True, slots=True)
class Nvfp4(InBands):
    codes: Tensor  # The low half of a byte comes first.
    scales: Tensor
    overall: Tensor
    divides: bool  # compressed-tensors stores the reciprocal of ModelOpt's global scale.

    def stored_rows(self, top: int, bottom: int) -> list[Tensor]:
        return [self.codes.narrow(0, top, bottom), self.scales.narrow(0, top, bottom), self.overall]

    def decoded(self, top: int, bottom: int, *stored: Array) -> Array:
        codes, scales, overall = stored[0], _widened(stored[1]), stored[2].astype(FLOAT32).reshape(())
        steps = scales / overall if self.divides else scales * overall
        out = np.empty((len(codes), self.whole[1]), FLOAT32)
        if compiled.from_nibbles(out, codes, Scales(steps, GROUP), is_float=True):
            return out
        pairs = np.stack([np.tile(_VALUES, 16), np.repeat(_VALUES, 16)], axis=1)
        values: Array = pairs.take(codes, axis=0).reshape(*scales.shape, GROUP)
        values *= steps[..., None]
        return values.reshape(len(codes), -1)


@dataclass(frozen=True, slots=True)
class GlobalScale(Tensor):
    """It brings the largest scale of these matrices to FP8's largest value."""

    matrices: tuple[Tensor, ...]
    name: str
    # Every window of codes asks, and so do the other matrices.
    _peaks: _Peaks = field(default_factory=dict, compare=False, repr=False)

    @property
    def summarised_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return self

    def inputs(self) -> list[Tensor]:
        return list(self.matrices)

    def fill(self, out: Array) -> None:
        peak = self._peak()
        out[...] = np.float32(LARGEST_FP8 * MAGNITUDES[-1]) / peak if peak > 1e-30 else 1

    def _peak(self) -> np.float32:
        """Threads that ask together share the pass. None waits for a band, since its taker may have failed."""
        bands = [
            (index, top, min(top + step, matrix.shape[0]))
            for index, matrix in enumerate(self.matrices)
            for step in [max(1, _SHARE_OF_A_PASS // matrix.shape[1])]
            for top in range(0, matrix.shape[0], step)
        ]
        for takes_any in (False, True):
            for band in bands:
                if band not in self._peaks or (takes_any and self._peaks[band] is None):
                    self._peaks.setdefault(band, None)
                    rows = self.matrices[band[0]].narrow(0, *band[1:])
                    self._peaks[band] = finite(peak_of(rows), self.name)[0]
        return max(peak for band in bands if (peak := self._peaks[band]) is not None)


@dataclass(frozen=True, slots=True)
class Nvfp4Scales(FoundScales):
    overall: Tensor

    def _needed(self) -> Tensor:
        return self._blocks((1, GROUP), self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def _compute(self, out: Array) -> None:
        overall = self.overall.read()[0]
        for top, values in _in_bands(self._needed()):
            out[top : top + len(values)] = _scales_of(values, overall)


@dataclass(frozen=True, slots=True)
class Nvfp4Codes(FromWeights):
    overall: Tensor

    @property
    def block_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    def _needed(self) -> Tensor:
        (top, left), (rows, columns), each = self.starts, self.shape, GROUP // 2
        return self._blocks((1, GROUP), (top, left // each), (top + rows, -(-(left + columns) // each)))

    def fill(self, out: Array) -> None:
        overall, squares = self.overall.read()[0], np.zeros(2)
        for top, values in _in_bands(self._needed()):
            self._leave(self.starts[0] + top, scales := _scales_of(values, overall), values.shape[1])
            pairs = packed_codes(values, Scales(_widened(scales) / overall, GROUP), squares)
            out[top : top + len(values)] = pairs[:, self.starts[1] % (GROUP // 2) :][:, : out.shape[1]]
        self._note(*squares)


def _in_bands(matrix: Tensor) -> Iterator[tuple[int, Array]]:
    for top in range(0, matrix.shape[0], step := max(1, 2 * BAND // matrix.shape[1])):
        yield top, matrix.narrow(0, top, min(top + step, matrix.shape[0])).read()


def _scales_of(values: Array, overall: np.float32) -> Array:
    wanted = overall * (group_peaks(values, GROUP).astype(FLOAT32) / np.float32(MAGNITUDES[-1]))
    wanted, scales = np.clip(wanted, _LEAST_SCALE, LARGEST_FP8), np.empty(wanted.shape, FLOAT8_E4M3)
    if not compiled.to_fp8(scales, wanted, _UNSCALED, np.zeros(2)):
        scales[...] = wanted
    return scales


def _widened(scales: Array) -> Array:
    out = np.empty(scales.shape, FLOAT32)
    return out if compiled.from_fp8(out, scales, _UNSCALED) else scales.astype(FLOAT32)


@dataclass(frozen=True)
class Nvfp4Form(Form):
    joined: tuple[str, ...] = ()
    matrices: tuple[Tensor, ...] = ()
    peaks: _Peaks = field(default_factory=dict, compare=False)
    label = "NVFP4"

    @property
    def peers(self) -> Sequence[str]:
        return self.joined

    def misreading(self, name: str, shape: Shape) -> str:
        cause = (
            "is an expert's, whose global scale transformers 5.27 leaves out. It does read --quantize int4."
        )
        return cause if ".experts." in name else ""

    def among(self, tensors: Tensors) -> Form:
        return replace(self, matrices=tuple(tensors[name] for name in self.joined), peaks={})

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        rows, columns = tensor.shape
        if columns % GROUP:
            raise ReloomError(f"{name} has {columns:,} inputs, but NVFP4 needs a multiple of {GROUP}.")
        if (
            isinstance(tensor, Nvfp4)
            and tensor.divides
            and all(isinstance(each, Nvfp4) and each.shape == each.whole for each in (tensor, *self.matrices))
        ):
            codes, scales, overall, measured = tensor.codes, tensor.scales, tensor.overall, []
        else:
            overall = GlobalScale(
                (1,), FLOAT32, self.matrices or (tensor,), name, self.peaks if self.matrices else {}
            )
            scales = own = Nvfp4Scales((rows, columns // GROUP), FLOAT8_E4M3, tensor, name, (0, 0), overall)
            codes = Nvfp4Codes((rows, columns // 2), BYTE, tensor, name, (0, 0), overall)
            measured = [replace(codes, errors={}, leaves=own.found)]
        stored = {
            f"{name}_packed": measured[0] if measured else codes,
            f"{name}_scale": scales,
            f"{name}_global_scale": overall,
        }
        return Encoded(
            stored, Nvfp4(tensor.shape, BFLOAT16, name, tensor.shape, codes, scales, overall, True), measured
        )


def _form(name: str, names: Tensors, ending: str = "") -> Form:
    parent, module = (found[1] or "", found[2]) if (found := _MODULE.fullmatch(name)) else ("", "")
    siblings = (f"{parent}{each}.weight" for group in _JOINED if module in group for each in group)
    return Nvfp4Form(tuple(each for each in siblings if each + ending in names))


def _is_nvfp4(group: object) -> bool:
    match group:
        case {"weights": {"num_bits": 4, "type": "float", "group_size": 16}}:
            return True
    return False


def _recognises(scheme: Scheme) -> bool:
    if scheme.get("quant_method") == "modelopt":
        return scheme.get("quant_algo") in ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
    groups = scheme.get("config_groups")
    return (
        scheme.get("quant_method") == "compressed-tensors"
        and isinstance(groups, dict)
        and any(map(_is_nvfp4, groups.values()))
    )


def _decode(stored: Stored, scheme: Scheme) -> Iterator[str]:
    tensors, divides = stored.tensors, scheme["quant_method"] != "modelopt"
    packed, ending = ("_packed", "_global_scale") if divides else ("", "_scale_2")
    names = [name.removesuffix(ending) for name in tensors if name.endswith(f"weight{ending}")]
    for name in names:
        codes, scales, overall = (tensors.get(name + end) for end in (packed, "_scale", ending))
        rows, groups = scales.shape if scales and scales.size and len(scales.shape) == 2 else (0, 0)
        if not (codes and scales and overall and rows) or (
            (codes.shape, codes.dtype, scales.dtype, overall.size)
            != ((rows, groups * GROUP // 2), BYTE, FLOAT8_E4M3, 1)
            or overall.dtype not in FLOATS
        ):
            raise ReloomError(
                f"{name} is not NVFP4, which has a matrix of bytes, one float8_e4m3fn for every {GROUP // 2} "
                "of them, and one float.",
                code="damaged",
            )
        shape = rows, groups * GROUP
        stored.replace(
            [name + end for end in (packed, "_scale", ending)],
            {name: Nvfp4(shape, BFLOAT16, name, shape, codes, scales, overall, divides)},
        )
    if lone := next((name for name, t in tensors.items() if t.dtype == BYTE and "weight" in name), None):
        raise ReloomError(f"{lone} is packed, but its global scale is missing.", code="damaged")
    yield f"{len(names):,} NVFP4 weights dequantised, to bfloat16 unless --dtype says otherwise"
    yield from compressed_tensors.FORMAT.decode(stored, _of_the_rest(scheme))


def _of_the_rest(scheme: Scheme) -> Scheme:
    """Other weights of the same model may be FP8."""
    groups = scheme["config_groups"] if scheme["quant_method"] != "modelopt" else {}
    return scheme | {
        "format": "mixed-precision",
        "config_groups": {name: each for name, each in groups.items() if not _is_nvfp4(each)},
    }


def _form_of(name: str, values: Tensor, stored: Tensors, scheme: Scheme) -> Form:
    if not isinstance(values, Nvfp4):
        return compressed_tensors.FORMAT.form_of(name, values, stored, _of_the_rest(scheme))
    if not values.divides:
        raise ReloomError("It is in ModelOpt's form of NVFP4. Give --quantize nvfp4.")
    return _form(name, stored, "_global_scale")


def _recipe(tensors: Tensors, spared: Sequence[str]) -> Recipe:
    weights = _WEIGHTS | {"dynamic": False, "scale_dtype": "torch.float8_e4m3fn"}
    chosen, scheme = compressed_tensors.usual(tensors, spared, "nvfp4-pack-quantized", weights=weights)
    return Recipe({name: _form(name, tensors) for name in chosen}, scheme)


FORMAT = Format(
    reads={"compressed-tensors": "NVFP4", "modelopt": "NVFP4, also mixed with FP8"},
    recognises=_recognises,
    decode=_decode,
    form_of=_form_of,
    recipes={"nvfp4": _recipe},
)
