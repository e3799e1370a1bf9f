"""Runs a layer both ways before it is trusted: names and classes cannot show that its code has changed."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from reloom.errors import ReloomError
from reloom.fusion.hooks import has_hooks
from reloom.fusion.layer_call import Call, FusedLayer, run_stock
from reloom.fusion.native_path import NativeRun
from reloom.fusion.torch_path import run_torch
from reloom.kernels.choice import library_for, pinned, pinning
from reloom.native.library import Unsupported


def check_against_stock(forward: FusedLayer) -> bool:
    """Raises `ReloomError` if the fused layer differs. False if there was no way to try it."""
    layer, shape = forward.module, forward.shape
    weight = forward.block.up.modules[0].weight
    if weight.is_meta or any(map(has_hooks, layer.modules())):
        return False  # there is nothing to compute with, or someone would see the made-up input
    modes = {module: module.training for module in layer.modules()}
    try:
        layer.eval()
        with torch.no_grad():
            call = Call(forward, _made_up_arguments(forward, weight))
            call.add_position_bias()
            with pinning("stock"):
                wanted = forward.stock(**call.given)
            if isinstance(wanted, tuple) != (shape.returns is not None):
                expected = "Tensor" if shape.returns is None else "tuple"
                raise ReloomError(f"expected it to return a {expected}, found {type(wanted).__name__}")
            wanted = wanted if shape.returns is None else wanted[0]
            real = torch.arange(3, device=weight.device).expand(3, 3) < 2
            return _compare(call, wanted.transpose(0, 1) if shape.time_first else wanted, real)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ReloomError(f"a trial run failed: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training


def check_on_real_input(call: Call) -> bool:
    """Whether a layer of an unlisted type may run fused. A window, say, shows only on inputs long enough for it."""
    forward, length = call.layer, call.hidden.shape[1]
    masked = call.mask is not None
    if not any(was_masked == masked and longest >= length for was_masked, longest in forward.checked):
        trial = call.without_cache()
        with pinning("stock"):
            wanted = run_stock([trial])
        try:
            if not _compare(trial, wanted, None):
                return False
        except ReloomError as error:
            forward.mismatch = f"on an input of length {length}: {error}"
            return False
        forward.checked |= {(masked, length)}
    return True


def _compare(call: Call, wanted: Tensor, real: Tensor | None) -> bool:
    """Holds every path that can run this call to `wanted`, and says whether there was one."""
    shape, results = call.layer.shape, []
    with suppress(Unsupported):
        results.append(NativeRun([call], library_for(pinned()), None)())
    if not shape.native_only:
        results.append(run_torch([call], packs_weights=False))
    exact = wanted.element_size() >= 4 and wanted.is_cpu and not torch.is_autocast_enabled("cpu")
    for found in results:
        computed = found.ne(0).any(dim=2) if real is None else real  # skipped padding is zeros
        ours, theirs = found[computed].float(), wanted[computed].float()
        difference = float((ours - theirs).norm() / theirs.norm())
        limit = 1e-1 if not exact else 2e-5 if shape.guessed else 1e-3
        if difference > limit or (ours.isnan() & theirs.isfinite()).any():
            raise ReloomError(
                f"in a trial run the fused layer differed from the stock one by {difference:.3%}"
            )
    return bool(results)


def _made_up_arguments(forward: FusedLayer, weight: Tensor) -> dict[str, Any]:
    """Three sequences of three positions, the last of them padding."""
    shape, block = forward.shape, forward.block
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu").to(weight.device, weight.dtype)

    # Far from normalised, so that a norm in the wrong place shows even with fresh weights.
    given: dict[str, Any] = {forward.names[0]: 3 * noise(3, 3, weight.shape[1]) + 1}
    positions = torch.arange(3, device=weight.device)
    padding = (positions == 2).expand(3, 3)
    if shape.time_first:
        given["encoder_padding_mask"] = padding
    elif shape.positions == "disentangled":
        given["attention_mask"] = ~padding[:, None, None].expand(-1, -1, 3, -1)
        given["relative_pos"] = (positions[:, None] - positions)[None]
        given["rel_embeddings"] = noise(2 * getattr(block.attention, "pos_ebd_size", 1), weight.shape[1])
    elif "attention_mask" in forward.names:
        scores = weight.new_zeros(3, 3).masked_fill(padding, torch.finfo(weight.dtype).min)
        given["attention_mask"] = scores[:, None, None].expand(-1, block.heads, -1, -1)
    if shape.positions == "rotary":
        given["sinusoidal_pos"] = noise(1, 1, 3, block.head_size)
    if shape.positions == "rope":
        angles = noise(1, 3, block.head_size)
        given["position_embeddings"] = angles.cos(), angles.sin()
    return given
