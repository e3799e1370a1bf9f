"""Runs a layer both ways before it is fused: names and classes cannot show that its code has changed."""

from typing import Any

import torch
from torch import Tensor

from reloom.errors import ReloomError
from reloom.fusion.stack import LayerForward
from reloom.fusion.watch import has_hooks


def check_against_stock(forward: LayerForward) -> None:
    layer, shape = forward.module, forward.shape
    weight = forward.block.up.modules[0].weight
    if weight.is_meta or any(map(has_hooks, layer.modules())):
        return  # there is nothing to compute with, or someone would see the made-up input
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu").to(weight.device, weight.dtype)

    # Far from normalised, so that a norm in the wrong place shows even with fresh weights.
    given: dict[str, Any] = {forward.names[0]: 3 * noise(3, 3, weight.shape[1]) + 1}
    padding = torch.tensor([False, False, True], device=weight.device).expand(3, 3)
    if shape.time_first:
        given["encoder_padding_mask"] = padding
    elif "attention_mask" in forward.names:
        scores = weight.new_zeros(3, 3).masked_fill(padding, torch.finfo(weight.dtype).min)
        given["attention_mask"] = scores[:, None, None].expand(-1, forward.block.heads, -1, -1)
    if shape.positions == "rotary":
        given["sinusoidal_pos"] = noise(1, 1, 3, forward.block.head_size)
    modes = {module: module.training for module in layer.modules()}
    try:
        layer.eval()
        with torch.no_grad():
            wanted, found = forward.stock(**given), forward.run([forward], given)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ReloomError(f"a trial run failed: {error}") from error
    finally:
        forward.block.release()
        for module, training in modes.items():
            module.training = training

    if isinstance(wanted, tuple) != isinstance(found, tuple):
        raise ReloomError(f"expected it to return a {type(found).__name__}, found {type(wanted).__name__}")
    if isinstance(wanted, tuple):
        wanted, found = wanted[0], found[0]
    wanted, found = wanted[:2, :2].float(), found[:2, :2].float()  # real tokens, whichever axis is time
    difference = float((found - wanted).norm() / wanted.norm())
    exact = weight.element_size() >= 4 and weight.is_cpu and not torch.is_autocast_enabled("cpu")
    if difference > (1e-3 if exact else 1e-1):
        raise ReloomError(f"in a trial run the fused layer differed from the stock one by {difference:.1%}")
