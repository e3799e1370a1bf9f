"""bitsandbytes' NF4, FP4 and 8-bit weights, which are read and not written."""

from collections.abc import Iterator
from dataclasses import dataclass
from json import loads

import numpy as np

from reloom.errors import ReloomError, some
from reloom.quant.bands import InBands
from reloom.quant.base import Format, Scheme, Stored, Tensors
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, BY_NAME, BYTE, FLOAT32, FLOATS, SIGNED_BYTE, Array, bits
from reloom.tensor.lazy import Tensor

_STATE = ".quant_state.bitsandbytes__"
_LONGEST_STATE = 4096


@dataclass(frozen=True, slots=True)
class FourBits(InBands):
    """The matrix is quantised as one long row. The high half of a byte comes first."""

    codes: Tensor  # flat, in any dtype that the run chose for storage
    table: Tensor
    peaks: Tensor  # one for each block
    block: int
    # The peaks may be quantised in their turn, with a table, peaks and a block of their own, and an offset.
    nested: tuple[Tensor, Tensor, int, float] | None

    def stored_rows(self, top: int, bottom: int) -> list[Tensor]:
        def covering(tensor: Tensor, each: int) -> Tensor:
            return tensor.narrow(0, top * self.whole[1] // each, -(-bottom * self.whole[1] // each))

        own = [
            covering(self.codes, 2 * self.codes.dtype.itemsize),
            self.table,
            covering(self.peaks, self.block),
        ]
        return (
            [*own, self.nested[0], covering(self.nested[1], self.block * self.nested[2])]
            if self.nested
            else own
        )

    def decoded(self, top: int, bottom: int, *stored: Array) -> Array:
        (codes, table, peaks, *nested), start, count = (
            stored,
            top * self.whole[1],
            (bottom - top) * self.whole[1],
        )
        if self.nested:
            outer = (np.arange(len(peaks)) + start // self.block % self.nested[2]) // self.nested[2]
            peaks = nested[0][peaks] * nested[1][outer] + np.float32(self.nested[3])
        pairs = np.stack([np.repeat(table, 16), np.tile(table, 16)], axis=1)
        values = pairs.take(bits(codes).view(np.uint8), axis=0).reshape(-1)[start % (2 * codes.itemsize) :][
            :count
        ]
        skip = start % self.block
        lengths: Array = np.diff(np.clip(np.arange(len(peaks) + 1) * self.block - skip, 0, count))
        products: Array = values * np.repeat(peaks, lengths)
        return products.reshape(bottom - top, -1)


@dataclass(frozen=True, slots=True)
class EightBits(InBands):
    codes: Tensor
    peaks: Tensor

    def stored_rows(self, top: int, bottom: int) -> list[Tensor]:
        return [self.codes.narrow(0, top, bottom), self.peaks.narrow(0, top, bottom)]

    def decoded(self, top: int, bottom: int, *stored: Array) -> Array:
        products: Array = stored[0] * stored[1].astype(FLOAT32)[:, None] * np.float32(1 / 127)
        return products


def _decode(stored: Stored, scheme: Scheme) -> Iterator[str]:
    tensors, count = stored.tensors, 0
    plain = next(
        (t.dtype for name, t in tensors.items() if t.dtype in FLOATS and name.endswith("norm.weight")),
        BFLOAT16,
    )
    for mark in [name for name in tensors if _STATE in name or name.endswith(".SCB")]:
        if _STATE in mark:
            name = mark.partition(_STATE)[0]
            own = [name, mark, *(f"{name}.{a}{b}" for a in ("", "nested_") for b in ("absmax", "quant_map"))]
            values = _four_bits(name, tensors[mark], tensors)
        else:
            name = mark.removesuffix("SCB") + "weight"
            own, codes, order = (
                [name, mark, f"{name}_format"],
                tensors.get(name),
                tensors.get(f"{name}_format"),
            )
            if (
                not codes
                or codes.dtype != SIGNED_BYTE
                or len(codes.shape) != 2
                or tensors[mark].shape != codes.shape[:1]
            ):
                raise ReloomError(f"{mark} is not one scale for each row of an int8 {name}.", code="damaged")
            if order and (order.size != 1 or order.read().any()):
                raise ReloomError(
                    f"{name} is stored in a GPU's tiles. Save it again with a newer bitsandbytes."
                )
            values = EightBits(codes.shape, plain, name, codes.shape, codes, tensors[mark])
        stored.replace(filter(tensors.__contains__, own), {name: values})
        count += 1
    if left := [
        name for name, t in tensors.items() if t.dtype in (BYTE, SIGNED_BYTE) or name.endswith("absmax")
    ]:
        raise ReloomError(
            f"The model is quantised with bitsandbytes, but these lack their scales or their state: {some(left)}."
        )
    yield f"{count:,} weights of bitsandbytes dequantised"


def _four_bits(name: str, state: Tensor, tensors: Tensors) -> Tensor:
    def flat(ending: str, size: int, as_floats: bool = True) -> Tensor:
        tensor = tensors.get(name + ending)
        if (
            not tensor
            or tensor.size != size
            or tensor.dtype not in (FLOATS if as_floats else (BYTE, *FLOATS))
        ):
            raise ReloomError(
                f"{name}{ending} is missing, or is not the {size:,} values that its state implies.",
                code="damaged",
            )
        return cast(tensor.reshape((size,)), FLOAT32, name) if as_floats else tensor.reshape((size,))

    try:
        stated = loads(state.read().tobytes()) if state.nbytes <= _LONGEST_STATE else None
    except (ValueError, RecursionError):
        stated = None
    match stated:
        case {"shape": [int(rows), int(columns)], "blocksize": int(block), "dtype": str(dtype)} if 0 < min(
            rows, columns, block
        ) <= block < 1 << 32 and dtype in (each.name for each in FLOATS):
            blocks = -(-rows * columns // block)
        case _:
            raise ReloomError(f"The quant_state of {name} does not describe a matrix.", code="damaged")
    nested = None
    match stated:
        case {"nested_blocksize": int(outer), "nested_offset": float(offset)} if 0 < outer < 1 << 24:
            nested = (
                flat(".nested_quant_map", 256),
                flat(".nested_absmax", -(-blocks // outer)),
                outer,
                offset,
            )
    each = 2 * (tensors[name].dtype.itemsize if name in tensors else 1)
    codes, peaks = flat("", -(-rows * columns // each), False), flat(".absmax", blocks, not nested)
    if nested and peaks.dtype != BYTE:
        raise ReloomError(
            f"{name}.absmax is {peaks.dtype.name}, but its state says that it is quantised.", code="damaged"
        )
    return FourBits(
        (rows, columns),
        BY_NAME[dtype],
        name,
        (rows, columns),
        codes,
        flat(".quant_map", 16),
        peaks,
        block,
        nested,
    )


FORMAT = Format(
    summary="bitsandbytes",
    recognises=lambda scheme: scheme.get("quant_method") == "bitsandbytes",
    decode=_decode,
)
