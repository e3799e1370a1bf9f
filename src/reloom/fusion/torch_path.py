"""Runs a chain of layers with torch's ops, on tokens that are packed once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reloom.fusion import packing
from reloom.fusion.layer_call import Call
from reloom.fusion.layer_parts import Step
from reloom.kernels.fast_linear import onednn_takes


def run_torch(calls: Sequence[Call], packs_weights: bool) -> Tensor:
    """For shapes whose layers all get the same arguments."""
    first = calls[0]
    hidden, shape = first.hidden, first.layer.shape
    angles = first.given.get("sinusoidal_pos") if shape.positions == "rotary" else None
    if angles is not None:
        angles = angles[:, 0].expand(*hidden.shape[:2], -1)
    bias, steps, results = first.given.get("position_bias"), list[Step](), []
    for part, tokens in packing.arrange(hidden, first.mask, bias, first.is_causal, first.layer.skip_padding):
        rows = tokens.pack(hidden[part])
        if not steps:
            like = rows if packs_weights and onednn_takes(rows) else None
            steps = [call.layer.block.bind(like) for call in calls]
        part_angles = None if angles is None else tokens.pack(angles[part])
        for step in steps:
            rows = step(rows, tokens, part_angles)
        results.append(tokens.unpack(rows))
    return results[0] if len(results) == 1 else torch.cat(results)
