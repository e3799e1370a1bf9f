"""Guesses how a tensor came to differ. A sure cause is named only if undoing it gives the other tensor exactly."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Literal, TypeAlias

import numpy as np

from reloom.compare.rows import row_order
from reloom.compare.values import Gap, widened
from reloom.errors import ReloomError
from reloom.tensor.boxes import Shape
from reloom.tensor.checks import paired_blocks, same_bits
from reloom.tensor.computed import affine, cast
from reloom.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, Array, DType, bits
from reloom.tensor.lazy import Tensor, Zeros

Kind: TypeAlias = Literal[
    "not finite",
    "padding",
    "transposed",
    "reshaped",
    "zeros",
    "rounded",
    "quantised",
    "perhaps quantised",
    "offset by one",
    "gate and up swapped",
    "gate and up interleaved differently",
    "Q/K/V swapped",
    "Q/K/V interleaved differently",
    "rotary pairs ordered differently",
    "layers shifted",
    "experts shifted",
    "misplaced",
    "reordered",
]

# Sibling modules that frameworks fuse, as roles and as transformers names them.
_QKV = (
    ("query", "key", "value"),
    ("q_proj", "k_proj", "v_proj"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
)
_GATED = (("gate", "up"), ("gate_proj", "up_proj"), ("w1", "w3"), ("wi_0", "wi_1"))
_FUSED_QKV = re.compile(r"qkv|query_key_value|c_attn|in_proj_(weight|bias)", re.IGNORECASE)
_SAMPLE = 16  # elements; enough to tell trained tensors apart


@dataclass(frozen=True)
class Cause:
    kind: Kind
    detail: str


class Causes:
    """Explains differences between the tensors of A and B, which have the same keys."""

    def __init__(self, a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> None:
        self.a, self.b = a, b
        self._samples: dict[Shape, tuple[list[str], Array]] = {}
        self._orders: dict[tuple[str, ...], Array | None] = {}

    def of(self, name: str, gap: Gap | None) -> Cause | None:
        """`gap` is None if the shapes differ."""
        a, b = self.a[name], self.b[name]
        if gap is None:
            return next(_of_shape(a, b), None) if a.size and b.size else None
        for letter, count in zip("AB", gap.not_finite, strict=True):
            if count:
                return Cause("not finite", f"{letter} has {count:,} NaN or infinite values")
        if a.dtype not in FLOATS or b.dtype not in FLOATS:
            return None
        causes = chain(_of_blocks(a, b), _of_values(a, b))
        return next(causes, None) or self._misplaced(name) or self._reordered(name)

    def _misplaced(self, name: str) -> Cause | None:
        wanted = self.b[name]
        sample = _sample(wanted)
        if sample.min() == sample.max():  # untrained norms and biases are all alike
            return None
        if wanted.shape not in self._samples:
            names = [key for key, t in self.a.items() if t.shape == wanted.shape and t.dtype in FLOATS]
            self._samples[wanted.shape] = names, np.stack([_sample(self.a[key]) for key in names])
        names, samples = self._samples[wanted.shape]
        with np.errstate(all="ignore"):
            nearest = names[int(np.nan_to_num(np.abs(samples - sample).sum(1), nan=np.inf).argmin())]
        if nearest == name or not _alike(self.a[nearest], wanted):
            return None
        return Cause(_kind_of_move(name, nearest), f"B has A's {nearest} here")

    def _reordered(self, name: str) -> Cause | None:
        fused = self._siblings(name, _QKV), self._siblings(name, _GATED)
        a, b = self.a[name], self.b[name]
        order = self._order((name,))
        if order is not None and fused[0] and (size := _rotary_head_size(order)):
            detail = f"one side pairs neighbouring rows, the other the halves of each head of {size}"
            return Cause("rotary pairs ordered differently", detail)
        if fused[0] and self._crosses(fused[0]):
            return Cause("Q/K/V interleaved differently", "query, key and value hold each other's rows")
        if fused[1] and self._crosses(fused[1]):
            return Cause("gate and up interleaved differently", "gate and up hold each other's rows")
        axis = "rows"
        if order is None and len(a.shape) == 2:
            order, axis = row_order([a.transpose()], [b.transpose()]), "columns"
        if order is None:
            return None
        if "gate_up" in name and np.array_equal(order, np.roll(np.arange(len(order)), len(order) // 2)):
            return Cause("gate and up swapped", "the two halves have changed places")
        kind: Kind = "Q/K/V interleaved differently" if _FUSED_QKV.search(name) else "reordered"
        kind = "gate and up interleaved differently" if "gate_up" in name else kind
        return Cause(kind, f"the same {axis} in another order")

    def _siblings(self, name: str, groups: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
        names = _group_of(name, groups)
        sizes = {side[key].shape[1:] if key in side else None for side in (self.a, self.b) for key in names}
        return names if len(sizes) == 1 else ()

    def _order(self, names: tuple[str, ...]) -> Array | None:
        if names not in self._orders:
            self._orders[names] = row_order([self.a[n] for n in names], [self.b[n] for n in names])
        return self._orders[names]

    def _crosses(self, names: tuple[str, ...]) -> bool:
        """Tells whether the tensors together hold the same rows, and some row has moved to another of them."""
        order = self._order(names)
        if order is None:
            return False
        owners = np.repeat(np.arange(len(names)), [self.a[name].shape[0] for name in names])
        return not np.array_equal(owners[order], owners)


def _of_shape(a: Tensor, b: Tensor) -> Iterator[Cause]:
    if len(a.shape) == 2 and a.shape == b.shape[::-1] and _alike(a.transpose(), b):
        yield Cause("transposed", "B is A transposed")
    if a.size == b.size and _alike(a, b):
        yield Cause("reshaped", "the same values in the same order")
    if a.shape and b.shape and a.shape[1:] == b.shape[1:]:
        rows, most = sorted((a.shape[0], b.shape[0]))
        if _alike(a.narrow(0, 0, rows), b.narrow(0, 0, rows)):
            longer = "A" if a.shape[0] > rows else "B"
            yield Cause("padding", f"{longer} has {most:,} rows, and its first {rows:,} are the same")


def _of_blocks(a: Tensor, b: Tensor) -> Iterator[Cause]:
    """An importance matrix gives other bytes than reloom's, so for GGUF's blocks a near miss is named too."""
    from reloom.quant.ggml import WRITTEN, decoded_from, encode

    for (one, original), (other, result) in ((("A", a), ("B", b)), (("B", b), ("A", a))):
        if (kind := decoded_from(result)) is None or len(original.shape) != 2:
            continue
        can_encode = kind.number in WRITTEN and original.shape[1] % kind.block_size == 0
        if can_encode and _equal(cast(encode(original, kind, "").values(""), result.dtype, ""), result):
            yield Cause("quantised", f"{other} is {one} quantised to {kind.name}")
        # Every type's error is about two steps of a grid with as many bits, as a share of the values' length.
        elif (error := _relative_error(original, result)) < min(
            3 / 256 ** (kind.block_bytes / kind.block_size), 0.7
        ):
            yield Cause("perhaps quantised", f"{other} is {error:.1%} from {one}, as {kind.name} would be")


def _relative_error(original: Tensor, result: Tensor) -> float:
    error = length = 0.0
    for one, other in paired_blocks(widened(original), widened(result)):
        error, length = error + float(np.square(one - other).sum()), length + float(np.square(one).sum())
    return float(np.sqrt(error / length)) if length else np.inf


def _of_values(a: Tensor, b: Tensor) -> Iterator[Cause]:
    for (one, original), (other, result) in ((("A", a), ("B", b)), (("B", b), ("A", a))):
        if _equal(result, Zeros(result.shape, result.dtype)):
            yield Cause("zeros", f"{other} is all zeros")
        for dtype in (BFLOAT16, FLOAT16, FLOAT32):
            if dtype != original.dtype and _equal(_rounded(original, dtype), result):
                yield Cause("rounded", f"{other} is {one} rounded to {dtype.name}")
        if original.dtype == FLOAT32 and result.dtype in (FLOAT32, BFLOAT16) and _truncated(original, result):
            yield Cause("rounded", f"{other} is {one} truncated to bfloat16, not rounded to the nearest")
        if len(a.shape) == 1 and _equal(affine(original, "", shift=1.0, dtype=result.dtype), result):
            yield Cause("offset by one", f"{other} is {one} + 1, as with zero-centred norm weights")
    if len(a.shape) == 2 and (_alike(a.transpose(), b) or _alike(a, b.transpose())):
        square = a.shape[0] == a.shape[1]
        yield Cause(
            "transposed", "B is A transposed" if square else "one is the other transposed, then reshaped"
        )


def _group_of(name: str, groups: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    """Gives the tensors that may have been fused with this one, itself included."""
    *path, module, kind = ["", *name.split(".")]
    group = next((group for group in groups if module in group), ())
    return tuple(".".join([*path[1:], sibling, kind]) for sibling in group)


def _kind_of_move(name: str, original: str) -> Kind:
    if original in _group_of(name, _GATED):
        return "gate and up swapped"
    if original in _group_of(name, _QKV):
        return "Q/K/V swapped"
    here, there = name.split("."), original.split(".")
    changed = [index for index, pair in enumerate(zip(here, there, strict=False)) if pair[0] != pair[1]]
    if len(here) != len(there) or not all(here[i].isdigit() and there[i].isdigit() for i in changed):
        return "misplaced"
    return "experts shifted" if "expert" in here[changed[0] - 1] else "layers shifted"


def _rotary_head_size(order: Array) -> int | None:
    """Gives the head size for which `order` turns Meta's rotary pairs into Hugging Face's, or back."""
    for size in (size for size in range(4, min(len(order), 1024) + 1, 2) if len(order) % size == 0):
        rows = np.arange(len(order))
        if any(np.array_equal(order, rows.reshape(s).swapaxes(1, 2).ravel()) for s in _pairings(size)):
            return size
    return None


def _pairings(head_size: int) -> tuple[Shape, Shape]:
    return (-1, 2, head_size // 2), (-1, head_size // 2, 2)


def _sample(tensor: Tensor) -> Array:
    """It comes from the middle, since a first row is often a padding token's zeros."""
    start = max(0, (tensor.size - _SAMPLE) // 2)
    blocks = widened(tensor).blocks(start, min(start + _SAMPLE, tensor.size))
    return np.concatenate([block.astype(np.float64) for block in blocks])


def _rounded(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else affine(tensor, "", dtype=dtype)


def _truncated(original: Tensor, result: Tensor) -> bool:
    pairs = paired_blocks(original, widened(result))
    return all(np.array_equal(bits(one) & 0xFFFF0000, bits(other)) for one, other in pairs)


def _alike(left: Tensor, right: Tensor) -> bool:
    """Compares in row-major order, once one is rounded to the other's dtype: a faulty tool may also cast."""
    if left.dtype == right.dtype or left.dtype not in FLOATS or right.dtype not in FLOATS:
        return _equal(left, right)
    return _equal(_rounded(left, right.dtype), right) or _equal(left, _rounded(right, left.dtype))


def _equal(left: Tensor, right: Tensor) -> bool:
    try:
        if left.dtype in FLOATS and not np.array_equal(_sample(left), _sample(right)):
            return False  # as it nearly always is, and then without reading a whole block
        pairs = paired_blocks(widened(left), widened(right))
        return same_bits(left, right) or all(np.array_equal(*pair) for pair in pairs)  # the first is faster
    except ReloomError:  # a value is beyond the range of the dtype that was tried
        return False
