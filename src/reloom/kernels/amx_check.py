"""Compares the AMX kernels with the vector ones before they are trusted, as tests reach only an emulation."""

import torch
from torch import Tensor

from reloom.kernels import launch
from reloom.kernels.operands import Operands, Precision
from reloom.kernels.program import Program
from reloom.native.library import Library

# These give whole and partial tiles, several int8 blocks, and sequences that start inside a strip.
_SEQUENCES, _LENGTH, _WIDTH, _HEAD_SIZE = 2, 53, 304, 64


def amx_agrees(amx: Library, plain: Library) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
        for size in ((_SEQUENCES, _LENGTH, _WIDTH), (3 * _HEAD_SIZE, _WIDTH))
    )
    precisions: tuple[Precision, ...] = "bf16", "int8"
    for precision in precisions:
        operands = Operands(amx, torch.float32, precision)
        program, linear = Program(), operands.linear(weight, None)
        source = program.input_for(linear, program.load("x", _WIDTH))
        joined = program.product(linear, source, program.space("joined", len(weight)))
        mixed = program.space("mixed", _HEAD_SIZE)
        program.attend(joined, mixed, _HEAD_SIZE, 1 / (8 * _WIDTH), operands.format, "spans")
        program.store(joined, "product")
        program.store(mixed, "attention")
        found, wanted = (_results(each, program.finished(), x) for each in (amx, plain))
        # The products round alike, but Intel's vector kernels do not round attention.
        for ours, theirs, limit in zip(found, wanted, (1e-3, 1e-2), strict=True):
            if not (ours - theirs).norm() <= limit * theirs.norm():
                return False
    return True


def _results(library: Library, program: Program, x: Tensor) -> tuple[Tensor, Tensor]:
    batch = launch.Batch(_SEQUENCES, _LENGTH, _LENGTH)
    product, attention = batch.blank(3 * _HEAD_SIZE), batch.blank(_HEAD_SIZE)
    launch.run(library, program, batch, {"x": x, "spans": None, "product": product, "attention": attention})
    return product, attention
