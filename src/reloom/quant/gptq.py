"""GPTQ and AWQ, which are read and not written. Both pack [in, out], with zeros and scales by group."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from reloom.errors import ReloomError, some
from reloom.quant.bands import InBands
from reloom.quant.base import Format, Scheme, Stored, Tensors
from reloom.tensor.dtypes import FLOAT32, FLOATS, Array, bits
from reloom.tensor.lazy import Tensor

_PARTS = ("qweight", "qzeros", "scales", "g_idx")
# Each of eight neighbouring outputs has this place in their word.
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


@dataclass(frozen=True, slots=True)
class Packed(InBands):
    """GPTQ packs the codes of neighbouring inputs, and AWQ those of neighbouring outputs."""

    height = 32  # So many codes fill whole words at any width.

    codes: Tensor
    zeros: Tensor
    scales: Tensor
    groups: Tensor | int  # the group of each input, or the size of a group
    width: int  # in bits
    is_awq: bool
    zero_offset: int  # GPTQ's first format stores each zero less one.

    def stored_rows(self, top: int, bottom: int) -> list[Tensor]:
        codes = self.codes.narrow(
            0, *(row if self.is_awq else row * self.width // 32 for row in (top, bottom))
        )
        if isinstance(self.groups, Tensor):
            return [codes, self.zeros, self.scales, self.groups.narrow(0, top, bottom)]
        first, last = top // self.groups, -(-bottom // self.groups)
        return [codes, self.zeros.narrow(0, first, last), self.scales.narrow(0, first, last)]

    def decoded(self, top: int, bottom: int, *stored: Array) -> Array:
        codes, zeros, scales, *listed = stored
        groups = (
            listed[0]
            if isinstance(self.groups, Tensor)
            else np.arange(top, bottom) // self.groups - top // self.groups
        )
        if groups.min() < 0 or groups.max() >= len(scales):
            raise ReloomError(f"The g_idx of {self.name} names a group that has no scale.", code="damaged")
        used, groups = np.unique(groups, return_inverse=True)
        values = self._unpacked(codes) if self.is_awq else self._unpacked(codes.T).T
        points = (self._unpacked(zeros[used]) + self.zero_offset) & ((1 << self.width) - 1)
        products: Array = (values - points[groups]).astype(FLOAT32) * scales[used].astype(FLOAT32)[groups]
        return products

    def _unpacked(self, words: Array) -> Array:
        """Each row is one stream of bits, the lowest first. At 3 bits a code may lie in two words."""
        places = np.arange(words.shape[1] * 32 // self.width)
        places = (places - places % 8 + _AWQ_PLACES[places % 8] if self.is_awq else places) * self.width
        octets = np.pad(np.ascontiguousarray(words).view(np.uint8), ((0, 0), (0, 1))).astype(np.uint16)
        pairs = octets[:, places // 8] | octets[:, places // 8 + 1] << 8
        codes: Array = pairs >> (places % 8).astype(np.uint16) & ((1 << self.width) - 1)
        return codes.astype(np.int16)


def _decode(stored: Stored, scheme: Scheme) -> Iterator[str]:
    tensors, method = stored.tensors, scheme["quant_method"]
    stated = (scheme.get(key) for key in ("checkpoint_format", "format", "version"))
    form = str(next(filter(None, stated), "gemm" if method == "awq" else "gptq")).lower()
    if form not in (("gemm",) if method == "awq" else ("gptq", "gptq_v2")) or scheme.get("is_marlin_format"):
        raise ReloomError(
            f"The model is quantised with {method} in the format {form:.40}, which reloom does not read."
        )
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    # Older tools give every module a bias, whether or not the model has one.
    for bias in (
        [f"{module}.bias" for module in modules] if all(f"{m}.bias" in tensors for m in modules) else ()
    ):
        if not any(bits(block).any() for block in tensors[bias].blocks()):
            stored.drop(bias, "all zeros, as the quantiser added it")
    for module in modules:
        matrix = _matrix(module, tensors, form, scheme.get("group_size"))
        own = [name for part in _PARTS if (name := f"{module}.{part}") in tensors]
        stored.replace(own, {f"{module}.weight": matrix.transpose()})
    if (left := [name for name in tensors if name.rpartition(".")[2] in _PARTS]) or not modules:
        raise ReloomError(
            f"The model is quantised with {method}, but no qweight goes with {some(left) or 'that'}."
        )
    yield f"{len(modules):,} {method.upper()} weights dequantised"


def _matrix(module: str, tensors: Tensors, form: str, group_size: object) -> Tensor:
    codes, zeros, scales, listed = (tensors.get(f"{module}.{part}") for part in _PARTS)
    if not (codes and zeros and scales) or any(
        len(t.shape) != 2 or not t.size for t in (codes, zeros, scales)
    ):
        raise ReloomError(
            f"{module} lacks its qzeros or its scales, or they are no matrices.", code="damaged"
        )
    is_awq, (count, outputs) = form == "gemm", scales.shape
    width = zeros.shape[1] * 32 // outputs  # Each module may have its own.
    inputs = codes.shape[0] if is_awq else codes.shape[0] * 32 // (width or 1)
    size = (
        group_size
        if type(group_size) is int and group_size > 0 and -(-inputs // group_size) == count
        else inputs // count
    )
    if (
        width not in ((4,) if is_awq else (2, 3, 4, 8))
        or {codes.dtype, zeros.dtype} != {np.dtype(np.int32)}
        or scales.dtype not in FLOATS
        or (zeros.shape[0], zeros.shape[1] * 32, codes.shape[1])
        != (count, outputs * width, zeros.shape[1] if is_awq else outputs)
        or (not is_awq and inputs * width % 32)
        or (
            (listed.shape, listed.dtype.kind) != ((inputs,), "i")
            if listed
            else not size or -(-inputs // size) != count
        )
    ):
        shapes = ", ".join(
            f"{part} {t.dtype.name} {list(t.shape)}"
            for part, t in zip(_PARTS, (codes, zeros, scales, listed), strict=True)
            if t
        )
        raise ReloomError(f"The parts of {module} do not fit each other: {shapes}.", code="damaged")
    shape = inputs, outputs
    return Packed(
        shape,
        scales.dtype,
        f"{module}.weight",
        shape,
        codes,
        zeros,
        scales,
        listed or size,
        width,
        is_awq,
        int(form == "gptq"),
    )


FORMAT = Format(
    reads={
        "gptq": "2, 3, 4 and 8 bits, in any order of groups, in the formats `gptq` and `gptq_v2`",
        "awq": "the `gemm` version",
    },
    recognises=lambda scheme: scheme.get("quant_method") in ("gptq", "awq"),
    decode=_decode,
)
