"""Describes weights to the kernels, in plain numbers from which a program can be built and cached.

A weight is read where torch keeps it. Only one that `precision` rounds is copied.
"""

import copy
import weakref
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from reloom.kernels import int8
from reloom.kernels.private import address_of
from reloom.kernels.weight_changes import Record, make_watchable, record_of, stamp_of
from reloom.native import abi
from reloom.native.library import Library, Unsupported

Precision = Literal["bf16", "int8"]

FORMATS = {torch.float32: abi.FLOAT32, torch.bfloat16: abi.BFLOAT16}
# These add each two int8 products in 16 bits, which overflow unless the two weights are small together.
ADD_PAIRS = ("avx2", "avx512")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class Matrix(NamedTuple):
    format: int
    outputs: int
    inputs: int
    address: int
    block_scales: int = 0
    block_sums: int = 0
    outlier_weights: int = 0
    outliers: int8.Outliers = ()
    transposed: bool = False  # It lies as `[inputs, outputs]`.


class Linear(NamedTuple):
    matrix: Matrix
    bias: int
    halved: bool  # whether the bias is bfloat16

    def rows(self, first: int, count: int) -> "Linear":
        format, _, inputs, address, scales, sums, spared, outliers, transposed = self.matrix
        if transposed:
            raise Unsupported("a joined weight is transposed")
        address += first * 4 * -(-inputs >> format)
        if format == abi.INT8:
            skipped = first * 4 * -(-inputs // abi.INT8_BLOCK)
            scales, sums = scales + skipped, sums + skipped
            spared += first * 4 * len(outliers)
        bias = self.bias and self.bias + first * (2 if self.halved else 4)
        return Linear(
            Matrix(format, count, inputs, address, scales, sums, spared, outliers), bias, self.halved
        )


class Norm(NamedTuple):
    width: int
    gain: int
    bias: int
    halved: bool
    epsilon: float
    centred: bool
    gain_offset: float


@dataclass(eq=False)
class _Copy:
    stamp: object
    record: Record
    matrix: Matrix
    memory: list[Tensor]


# By weight, so that its users share a copy, which is freed with it.
_copies: weakref.WeakKeyDictionary[UntypedStorage, dict[object, _Copy]] = weakref.WeakKeyDictionary()


def rounds_to(library: Library, precision: Precision | None) -> Precision | None:
    """Without its instructions, bfloat16 would be slower than float32 as well as coarser."""
    return None if precision == "bf16" and not library.has_fast_bfloat16 else precision


class Operands:
    """Describes the weights of one call, all of `dtype`, and keeps their memory alive while it exists."""

    def __init__(self, library: Library, dtype: torch.dtype, precision: Precision | None) -> None:
        if dtype not in FORMATS:
            raise Unsupported(f"they take float32 and bfloat16, not {str(dtype).removeprefix('torch.')}")
        self.dtype, self.halved, self.own_format = dtype, dtype is torch.bfloat16, FORMATS[dtype]
        formats = {None: self.own_format, "bf16": abi.BFLOAT16, "int8": abi.INT8}
        self.format = formats[rounds_to(library, precision)]
        self.adds_pairs = self.format == abi.INT8 and library.name in ADD_PAIRS
        self.library = library
        self.alive: list[object] = []
        self.copied: list[tuple[Tensor, _Copy]] = []

    def unrounded(self) -> "Operands":
        """Describes more weights of the same call, in their own precision."""
        twin = copy.copy(self)
        twin.format, twin.adds_pairs = self.own_format, False
        return twin

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None,
        transposed: bool = False,
        outliers: int8.Outliers | None = None,
    ) -> Linear:
        """`weight` is `[out, in]`, or `[in, out]` if `transposed`.

        In int8, linears that share an input must be given the same `outliers`. Otherwise the weight picks them.
        """
        self._check(weight)
        shape, format = weight.shape, self.format
        if len(shape) != 2 or 0 in shape or (format == abi.BFLOAT16 and shape[-1 - transposed] % 2):
            raise Unsupported(f"a weight has the shape {tuple(shape)}")
        if format == self.own_format:
            view = weight.T if transposed else weight
            if not (view.is_contiguous() or view.T.is_contiguous()):
                raise Unsupported("a weight has gaps in its memory")
            self.alive.append(weight.untyped_storage())
            outputs, inputs = view.shape
            matrix = Matrix(format, outputs, inputs, address_of(weight), transposed=not view.is_contiguous())
        else:
            self.copied.append(
                (weight, own := _copy_of(weight, format, transposed, self.adds_pairs, outliers))
            )
            matrix = own.matrix
        return Linear(matrix, self.vector(bias, matrix.outputs), self.halved)

    def norm(
        self,
        width: int,
        gain: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        centred: bool,
        offset: float,
    ) -> Norm:
        return Norm(
            width, self.vector(gain, width), self.vector(bias, width), self.halved, epsilon, centred, offset
        )

    def vector(self, values: Tensor | None, size: int) -> int:
        if values is None:
            return 0
        self._check(values)
        if values.shape != (size,) or values.stride() != (1,):
            raise Unsupported(f"a bias or a gain is not a dense vector of {size}")
        self.alive.append(values.untyped_storage())
        address: int = address_of(values)
        return address

    def _check(self, tensor: Tensor) -> None:
        if not (is_plain(tensor) and tensor.dtype is self.dtype):
            raise Unsupported("the weights are not plain CPU tensors of the input's dtype")


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.layout is torch.strided


def release_copies(weight: Tensor) -> None:
    if is_plain(weight):
        _copies.pop(weight.untyped_storage(), None)


def copied_bytes(weight: Tensor) -> int:
    copies = _copies.get(weight.untyped_storage(), {}).values()
    return sum(tensor.nbytes for copy in copies for tensor in copy.memory)


def _copy_of(
    weight: Tensor, format: int, transposed: bool, adds_pairs: bool, outliers: int8.Outliers | None
) -> _Copy:
    make_watchable(weight)
    record = record_of(weight)
    stamp = stamp_of(weight, record)
    copies = _copies.setdefault(weight.untyped_storage(), {})
    key = stamp[1], format, transposed, adds_pairs
    copy = copies.get(key)
    if copy is None or copy.stamp != stamp or outliers not in (None, copy.matrix.outliers):
        values = weight.detach().T if transposed else weight.detach()
        outputs, inputs = values.shape
        if format == abi.INT8:
            outliers = int8.outliers_by_column(values) if outliers is None else outliers
            memory = [_empty((outputs, inputs + -inputs % 4), torch.int8)]
            memory += int8.rounded(values, outliers, adds_pairs, into=memory[0])
        else:
            memory = [_empty(values.shape, torch.bfloat16).copy_(values)]
        addresses: list[Any] = [*map(address_of, memory)]
        matrix = Matrix(format, outputs, inputs, *addresses)._replace(outliers=outliers or ())
        copy = copies[key] = _Copy(stamp, record, matrix, memory)
    copy.record = record
    return copy


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocates from NumPy, which asks for huge pages."""
    memory = np.empty((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
    return torch.from_numpy(memory).view(dtype)
