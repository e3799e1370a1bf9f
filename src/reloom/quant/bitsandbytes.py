"""bitsandbytes' NF4, FP4 and 8-bit weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from json import dumps, loads
from typing import Any

import numpy as np

from reloom.errors import ReloomError, some
from reloom.quant.bands import InBands
from reloom.quant.base import Encoded, Form, Format, Scheme, Stored, Tensors
from reloom.quant.bitsandbytes_codes import Blocks, EightBitPart, FourBitPart
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, BY_NAME, BYTE, FLOAT32, FLOATS, SIGNED_BYTE, Array, DType, bits
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array

_STATE = ".quant_state.bitsandbytes__"
_LONGEST_STATE = _LARGEST_BLOCK = 4096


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


@dataclass(frozen=True)
class FourBitForm(Form):
    kind: str
    blocks: Blocks

    @property
    def label(self) -> str:
        return self.kind.upper()

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        def part(which: Any, each: int, dtype: DType) -> FourBitPart:
            return FourBitPart((-(-tensor.size // each),), dtype, tensor, name, (0,), self.blocks, which)

        (size, _, outer), dtype = self.blocks, tensor.dtype if tensor.dtype.itemsize < 8 else FLOAT32
        state = {"quant_type": self.kind, "blocksize": size, "dtype": dtype.name, "shape": tensor.shape}
        codes, table = part("codes", 2, BYTE), from_array(np.array(self.blocks.table, FLOAT32))
        peaks, nested = part("peaks", size, BYTE if outer else FLOAT32), None
        measured = replace(codes, errors={})
        stored = {"": measured.reshape((codes.size, 1)), ".absmax": peaks, ".quant_map": table}
        if outer:
            # The library takes the peaks' mean for the offset. Any will do, and this one is known beforehand.
            state |= {"nested_blocksize": outer.size, "nested_dtype": "float32", "nested_offset": 0.0}
            pair = from_array(np.array(outer.table, FLOAT32)), part("outer peaks", size * outer.size, FLOAT32)
            stored[".nested_quant_map"], stored[".nested_absmax"] = pair
            nested = *pair, outer.size, 0.0
        stored[_STATE + self.kind] = from_array(np.frombuffer(dumps(state).encode(), BYTE))
        values = FourBits(tensor.shape, dtype, name, tensor.shape, codes, table, peaks, size, nested)
        return Encoded({name + ending: own for ending, own in stored.items()}, values, [measured])


class EightBitForm(Form):
    label = "INT8"

    def encode(self, name: str, tensor: Tensor) -> Encoded:
        codes = EightBitPart(tensor.shape, SIGNED_BYTE, tensor, name, (0, 0))
        peaks, measured = (
            EightBitPart(tensor.shape[:1], FLOAT32, tensor, name, (0,)),
            replace(codes, errors={}),
        )
        stored = {name: measured, name.removesuffix("weight") + "SCB": peaks}
        values = EightBits(tensor.shape, tensor.dtype, name, tensor.shape, codes, peaks)
        return Encoded(stored | {f"{name}_format": from_array(np.zeros((), BYTE))}, values, [measured])


def _form_of(name: str, values: Tensor, stored: Tensors, scheme: Scheme) -> Form:
    if not isinstance(values, FourBits):
        return EightBitForm()
    kind = next((kind for kind in ("nf4", "fp4") if name + _STATE + kind in stored), None)
    if not kind or values.codes.dtype != BYTE or values.block % 2 or values.block > _LARGEST_BLOCK:
        raise ReloomError(
            f"It keeps the codes of {name} in {values.codes.dtype.name}, or in an unusual form."
        )
    outer = None
    if values.nested:
        outer = Blocks(min(values.nested[2], _LARGEST_BLOCK), tuple(values.nested[0].read().tolist()))
    return FourBitForm(kind, Blocks(values.block, tuple(values.table.read().tolist()), outer))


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
    reads={"bitsandbytes": "NF4 and FP4, with nested scales and any storage dtype; 8-bit"},
    recognises=lambda scheme: scheme.get("quant_method") == "bitsandbytes",
    decode=_decode,
    form_of=_form_of,
)
