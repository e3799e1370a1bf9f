"""One linear layer, or one MLP for each expert, on the native kernels."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reloom.kernels import launch
from reloom.kernels.operands import Linear, Operands, Precision, is_plain
from reloom.kernels.private import address_of, has_dispatch_mode
from reloom.kernels.program import Program
from reloom.kernels.weight_changes import Audit
from reloom.native.library import Library, Unsupported


class NativeLinear:
    """Computes `F.linear`, without gradients.

    It keeps its program for as long as the weight and the bias stay as they are.

    Describing them costs a step of generation a tenth of its time.
    """

    _known: "_Known | None" = None

    def __call__(
        self,
        library: Library,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        precision: Precision | None = None,
        transposed: bool = False,
    ) -> Tensor:
        """The weight is `[in, out]` if `transposed`."""
        check_input(x)
        shape, dtype, known = x.shape, x.dtype, self._known
        facts = library.name, precision, transposed, dtype, shape[-1], _facts(weight), _facts(bias)
        alive: list[object] = [each.untyped_storage() for each in (weight, bias) if each is not None]
        if known is not None and known.copy is not None:
            alive.append(copy := known.copy())
            known = known if copy is not None and known.audit.passes((weight,)) else None
        if known is None or known.facts != facts:
            operands = Operands(library, dtype, precision)
            described = operands.linear(weight, bias, transposed)
            copied = weakref.ref(operands.copied[0][1]) if operands.copied else None
            program = linear_program(described, shape[-1])
            audit = Audit([copy.record for _, copy in operands.copied])
            known = self._known = _Known(facts, audit, copied, program, described.matrix.outputs)
        # A step of generation has the right form as it is, and each needless op would cost it a percent.
        is_rows = dtype is torch.float32 and len(shape) == 3 and shape[1] == 1
        rows = x if is_rows else x.reshape(-1, 1, shape[-1]).float()
        y = rows.new_empty(count := rows.shape[0], 1, known.outputs)
        launch.run(library, known.program, _rows(count), {"x": rows, "y": y})
        return y if is_rows else y.view(*shape[:-1], known.outputs).to(dtype)


class _Known(NamedTuple):
    facts: object
    audit: Audit
    copy: Callable[[], object] | None  # a weak reference, so that a copy is freed with its weight
    program: Program
    outputs: int


def _facts(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    if not is_plain(tensor):
        raise Unsupported("the weights are not plain CPU tensors")
    return address_of(tensor), tensor.shape, tensor.stride(), tensor.dtype


def linear(library: Library, *arguments: Any) -> Tensor:
    """Makes one call of a `NativeLinear`."""
    return NativeLinear()(library, *arguments)


def mlps(
    library: Library,
    x: Tensor,
    up: tuple[Tensor, Tensor | None],
    down: tuple[Tensor, Tensor | None],
    activation: str,
) -> Tensor:
    """Gives each expert's MLP on its part of `[experts, rows, width]`, in float32.

    `up` and `down` each hold weights, `[experts, in, out]`, and biases, `[experts, 1, out]`.
    """
    check_input(x)
    operands = Operands(library, x.dtype, None)
    first, second = (
        tuple(
            operands.linear(own, None if bias is None else bias[expert, 0], transposed=True)
            for expert, own in enumerate(weight)
        )
        for weight, bias in (up, down)
    )
    width, y = x.shape[2], x.new_empty(x.shape, dtype=torch.float32)
    if not len(first) == len(second) == len(x):
        raise Unsupported("the sizes of the weights do not fit together")
    both = ("x", x.float()), ("y", y)
    tensors: dict[Hashable, Tensor] = {
        (name, e): own for name, each in both for e, own in enumerate(each[:, :, None])
    }
    launch.run(library, _mlps(first, second, width, activation), _rows(x.shape[1]), tensors)
    return y


def check_input(x: Tensor) -> None:
    if not is_plain(x) or x.is_nested or not x.dim() or not x.numel() or x.is_neg():
        raise Unsupported("the input is not a plain CPU tensor")
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast is on")
    if has_dispatch_mode():
        raise Unsupported("a dispatch mode is watching torch's ops")


def _rows(count: int) -> launch.Batch:
    """Each row is a sequence, so that a part of the batch may end anywhere."""
    return launch.Batch(count, 1, 1)


@functools.lru_cache(maxsize=2048)
def linear_program(described: Linear, width: int, activation: str | None = None) -> Program:
    """Goes from the tensor "x" to the tensor "y"."""
    program = Program()
    x = program.input_for(described, program.load("x", width))
    program.store(
        program.product(described, x, program.space("y", described.matrix.outputs), activation), "y"
    )
    return program.finished()


@functools.lru_cache(maxsize=256)
def _mlps(ups: tuple[Linear, ...], downs: tuple[Linear, ...], width: int, activation: str) -> Program:
    program, wide = Program(), ups[0].matrix.outputs
    for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
        x = program.input_for(up, program.load(("x", expert), width, into="x"))
        x = program.input_for(down, program.product(up, x, program.space("wide", wide), activation))
        program.store(program.product(down, x, program.space("y", width)), ("y", expert))
    return program.finished()
