"""The kernel of fast-hadamard-transform, in plain torch."""

import torch


def hadamard_transform(x, scale=1.0):
    """A last axis whose size is no power of two is padded with zeros, and cut again."""
    size, matrix = x.shape[-1], torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (x.float() @ matrix[:size, :size] * scale).to(x.dtype)
