"""One linear layer, or one MLP for each expert, on the native kernels."""

import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from reloom.kernels.native import launch
from reloom.kernels.native.library import Library, Unsupported
from reloom.kernels.native.operands import Linear, Operands, Precision, is_plain
from reloom.kernels.native.program import Program


def linear(
    library: Library,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    precision: Precision | None = None,
    transposed: bool = False,
) -> Tensor:
    """`F.linear`, without gradients. The weight is `[in, out]` if `transposed`."""
    check_input(x)
    if weight.dim() != 2:
        raise Unsupported("the weight is not a matrix")
    operands = Operands(library, x.dtype, precision)
    described = operands.linear(weight, bias, transposed)
    *leading, width = x.shape
    rows, outputs = x.reshape(-1, 1, width).float(), described.matrix.outputs
    y = rows.new_empty(rows.shape[0], 1, outputs)
    launch.run(library, _linear(described, width), _rows(rows.shape[0]), {"x": rows, "y": y})
    return y.view(*leading, outputs).to(x.dtype)


def mlps(
    library: Library,
    x: Tensor,
    up: tuple[Tensor, Tensor | None],
    down: tuple[Tensor, Tensor | None],
    activation: str,
) -> Tensor:
    """Each expert's MLP on its part of `[experts, rows, width]`, in float32.

    `up` and `down` each hold weights, `[experts, in, out]`, and biases, `[experts, 1, out]`.
    """
    check_input(x)
    operands = Operands(library, x.dtype, None)
    first, second = (
        operands.linear(weight, None if bias is None else bias.flatten(), transposed=True)
        for weight, bias in (up, down)
    )
    experts, _, width = x.shape
    wide, y = second.matrix.inputs, x.new_empty(x.shape, dtype=torch.float32)
    if (first.matrix.outputs, second.matrix.outputs) != (experts * wide, experts * width):
        raise Unsupported("the sizes of the weights do not fit together")
    both = ("x", x.float()), ("y", y)
    tensors: dict[Hashable, Tensor] = {
        (name, e): own for name, each in both for e, own in enumerate(each[:, :, None])
    }
    launch.run(library, _mlps(first, second, experts, width, activation), _rows(x.shape[1]), tensors)
    return y


def check_input(x: Tensor) -> None:
    if not is_plain(x) or x.is_nested or not x.dim() or not x.numel() or x.is_neg():
        raise Unsupported("the input is not a plain CPU tensor")
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast is on")


def _rows(count: int) -> launch.Batch:
    """Each row is a sequence, so that a part of the batch may end anywhere."""
    return launch.Batch(count, 1, 1)


@functools.lru_cache(maxsize=2048)
def _linear(described: Linear, width: int) -> Program:
    program = Program()
    x = program.input_for(described, program.load("x", width))
    program.store(program.product(described, x, program.space("y", described.matrix.outputs)), "y")
    return program.finished()


@functools.lru_cache(maxsize=256)
def _mlps(first: Linear, second: Linear, experts: int, width: int, activation: str) -> Program:
    program, wide = Program(), second.matrix.inputs
    for expert in range(experts):
        up, down = first.rows(expert * wide, wide), second.rows(expert * width, width)
        x = program.input_for(up, program.load(("x", expert), width, into="x"))
        x = program.input_for(down, program.product(up, x, program.space("wide", wide), activation))
        program.store(program.product(down, x, program.space("y", width)), ("y", expert))
    return program.finished()
