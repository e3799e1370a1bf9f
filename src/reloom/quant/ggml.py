"""ggml's types, in which a row is a run of blocks that each hold their own scales."""

from dataclasses import dataclass, replace

import numpy as np

from reloom.errors import ReloomError
from reloom.quant.bands import InBands
from reloom.quant.mxfp4 import GROUP, Fp4Codes, Fp4Scales, Mxfp4
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Computed, cast
from reloom.tensor.dtypes import BFLOAT16, BYTE, FLOAT16, FLOAT32, FLOAT64, Array, DType
from reloom.tensor.lazy import Mosaic, Squeezed, Tensor, Transposed, concat, stack
from reloom.tensor.regrouped import Regrouped
from reloom.tensor.weaving import Picked, Woven

_BAND = 1 << 18  # values that are encoded at once


@dataclass(frozen=True)
class GgmlType:
    name: str
    number: int
    block_bytes: int
    block_size: int = 1
    dtype: DType | None = None  # It is set if the values are stored plainly.
    units: tuple[int, ...] = ()  # A block has a float16 scale at each of these bytes.

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


F32, F16 = GgmlType("F32", 0, 4, dtype=FLOAT32), GgmlType("F16", 1, 2, dtype=FLOAT16)
BF16, F64 = GgmlType("BF16", 30, 2, dtype=BFLOAT16), GgmlType("F64", 28, 8, dtype=FLOAT64)
Q4_0, Q8_0 = GgmlType("Q4_0", 2, 18, 32, units=(0,)), GgmlType("Q8_0", 8, 34, 32, units=(0,))
Q5_0, Q5_1 = GgmlType("Q5_0", 6, 22, 32, units=(0,)), GgmlType("Q5_1", 7, 24, 32, units=(0, 2))
Q4_K, Q5_K = GgmlType("Q4_K", 12, 144, 256, units=(0, 2)), GgmlType("Q5_K", 13, 176, 256, units=(0, 2))
Q6_K = GgmlType("Q6_K", 14, 210, 256, units=(208,))
MXFP4 = GgmlType("MXFP4", 39, 17, GROUP)
# reloom writes these. They are listed here because importing the `gguf` package would slow a plain copy.
WRITTEN = {
    kind.number: kind for kind in (F32, F16, BF16, F64, Q4_0, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4)
}


def type_numbered(number: int) -> GgmlType | None:
    """It is None unless the `gguf` package can decode the type."""
    if number in WRITTEN:
        return WRITTEN[number]
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        gguf.dequantize(np.zeros((1, block_bytes), BYTE), kind)
    except (ValueError, KeyError, NotImplementedError):
        return None
    return GgmlType(kind.name, number, block_bytes, size)


@dataclass(frozen=True)
class GgmlTensor:
    """A tensor as a GGUF file holds it."""

    kind: GgmlType
    shape: Shape
    data: Tensor  # the values of a plain type, and otherwise the bytes of each row

    def values(self, name: str) -> Tensor:
        """Blocks are decoded to a dtype that holds them exactly."""
        if self.kind.dtype:
            return self.data
        dtype = BFLOAT16 if self.kind == MXFP4 else FLOAT32

        def decoded(rows: Tensor, shape: Shape) -> Tensor:
            if len(shape) > 2:
                return stack([decoded(part, shape[1:]) for part in rows.chunk(shape[0])])
            whole = (rows.shape[0], shape[-1])
            return Decoded(whole, dtype, name, whole, rows, self.kind).reshape(shape)

        return decoded(self.data, self.shape)


def encode(tensor: Tensor, kind: GgmlType, name: str) -> GgmlTensor:
    """Reads no value. Rows that were decoded from this very type keep their bytes."""
    if kind.dtype:
        return GgmlTensor(kind, tensor.shape, cast(tensor, kind.dtype, name))
    if len(tensor.shape) > 2:
        return GgmlTensor(kind, tensor.shape, concat([encode(t, kind, name).data for t in tensor.unstack()]))
    rows, columns = tensor.shape
    if isinstance(tensor, Decoded) and tensor.kind == kind and columns == tensor.whole[1]:
        return GgmlTensor(kind, tensor.shape, tensor.inputs()[0])
    return GgmlTensor(kind, tensor.shape, Blocks((rows, kind.row_bytes(columns)), BYTE, tensor, kind, name))


def decoded_from(tensor: Tensor) -> GgmlType | None:
    """Gives the type of the blocks that these values are read from, if nothing but a cast has changed them."""
    if isinstance(tensor, Decoded | Mxfp4):
        return tensor.kind if isinstance(tensor, Decoded) else MXFP4
    is_cast = isinstance(tensor, Computed) and (tensor.scale, tensor.shift) == (1, 0)
    is_rearranged = isinstance(tensor, Mosaic | Squeezed | Transposed | Picked | Woven | Regrouped)
    kinds = {decoded_from(part) for part in tensor.inputs()} if is_cast or is_rearranged else {None}
    return kinds.pop() if len(kinds) == 1 else None


@dataclass(frozen=True, slots=True)
class Decoded(InBands):
    data: Tensor
    kind: GgmlType

    def stored_rows(self, top: int, bottom: int) -> list[Tensor]:
        return [self.data.narrow(0, top, bottom)]

    def decoded(self, top: int, bottom: int, *stored: Array) -> Array:
        import gguf

        # As one row, since the package works through sixteen rows at a time.
        values: Array = gguf.dequantize(stored[0].reshape(1, -1), gguf.GGMLQuantizationType(self.kind.number))
        return values.reshape(bottom - top, -1)


@dataclass(frozen=True, slots=True)
class Blocks(Tensor):
    """A window on the bytes of a matrix's rows."""

    matrix: Tensor  # the same rows, whole
    kind: GgmlType
    name: str
    skip: int = 0  # bytes of each row that come before this window

    @property
    def block_bytes(self) -> int:
        return self.kind.row_bytes(self.matrix.block_bytes // self.matrix.dtype.itemsize)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        rows = self.matrix.narrow(0, starts[0], starts[0] + sizes[0])
        return replace(self, shape=sizes, matrix=rows, skip=self.skip + starts[1])

    def fill(self, out: Array) -> None:
        (rows, columns), most = self.matrix.shape, self.matrix.block_bytes // self.matrix.dtype.itemsize
        for top in range(0, rows, step := max(1, most // columns)):
            band = self.matrix.narrow(0, top, min(top + step, rows))
            blocks = _repacked(band, self.name) if self.kind == MXFP4 else self._quantised(band)
            out[top : top + step] = blocks.reshape(band.shape[0], -1)[
                :, self.skip : self.skip + self.shape[1]
            ]

    def _quantised(self, band: Tensor) -> Array:
        values = (band if band.dtype.itemsize <= 4 else cast(band, FLOAT32, self.name)).read().reshape(-1)
        parts = (values[first : first + _BAND] for first in range(0, len(values), _BAND))
        return np.concatenate(
            [quantised(part.astype(FLOAT32, copy=False), self.kind, self.name) for part in parts]
        )


def quantised(values: Array, kind: GgmlType, name: str) -> Array:
    """Gives the bytes of each block. As `llama-quantize` does, it refuses what no block can hold."""
    if not (np.isfinite(values.max()) and np.isfinite(values.min())):
        raise ReloomError(f"{name} holds NaN or infinite values, which {kind.name} cannot hold.")
    if kind in (Q4_K, Q5_K, Q6_K):
        from reloom.quant.k_quants import quantise

        blocks = quantise(kind.name, values, kind.block_bytes)
    else:
        import gguf

        values = values if kind == Q8_0 or values.all() else _with_one_zero(values, kind)
        with np.errstate(all="ignore"):
            blocks = gguf.quantize(values.reshape(1, -1), gguf.GGMLQuantizationType(kind.number))
        blocks = blocks.reshape(-1, kind.block_bytes)
    if any((blocks[:, unit + 1] & 0x7C == 0x7C).any() for unit in kind.units):
        raise ReloomError(f"{name} needs scales that are beyond the range of float16, which {kind.name} has.")
    return blocks


def _with_one_zero(values: Array, kind: GgmlType) -> Array:
    """Where zero is a block's extreme, its sign is stored. ggml takes the first zero's in Q5_1, and otherwise plus."""
    if kind != Q5_1:
        return values + 0
    blocks = values.reshape(-1, kind.block_size)
    first = np.take_along_axis(blocks, (blocks == 0).argmax(1, keepdims=True), 1)
    return np.where(blocks == 0, first, blocks)


def _repacked(matrix: Tensor, name: str) -> Array:
    """ggml puts a group's scale first, and then its values j and j + 16 in one byte."""
    rows, columns = matrix.shape
    if isinstance(matrix, Mxfp4) and not matrix.skip:
        codes, scales = matrix.codes, matrix.scales
    else:  # Values that MXFP4 holds are kept by this too.
        codes = Fp4Codes((rows, columns // 2), BYTE, matrix, name, (0, 0))
        scales = Fp4Scales((rows, columns // GROUP), BYTE, matrix, name, (0, 0))
    pairs = codes.read().reshape(-1, 2, GROUP // 4)
    blocks = np.empty((len(pairs), MXFP4.block_bytes), BYTE)
    blocks[:, 0] = scales.read().reshape(-1)
    blocks[:, 1::2] = pairs[:, 0] & 15 | pairs[:, 1] << 4
    blocks[:, 2::2] = pairs[:, 0] >> 4 | pairs[:, 1] & 0xF0
    return blocks
