"""Runs a layer both ways before it is trusted: names and classes cannot show that its code has changed."""

from collections.abc import Callable, Sequence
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

# Half precision rounds by a few percent over a stack, and a wrong mask or position differs by far more.
_ROUGH_LIMIT = 1e-1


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
            return _compare(call, wanted.transpose(0, 1) if shape.time_first else wanted)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ReloomError(f"a trial run failed: {error}") from error
    finally:
        for module, training in modes.items():
            module.training = training


def check_on_real_input(call: Call) -> bool:
    """Tells whether a layer of an unlisted type may run fused.

    A window, say, shows only on inputs long enough for it.
    """
    return _passes(
        [call], call.mask is not None, call.hidden.shape[1], lambda trial, wanted: _compare(trial[0], wanted)
    )


def check_on_device(calls: Sequence[Call], skip_padding: bool) -> bool:
    """Tells whether a chain may run fused on this device. Each kind of call is compared with the stock layers once."""
    hidden = calls[0].hidden
    precision = hidden.dtype, torch.is_autocast_enabled(hidden.device.type)
    kind = hidden.device, precision, calls[0].mask is None, skip_padding, len(calls)

    def compare(trial: list[Call], wanted: Tensor) -> bool:
        found = run_torch(trial, skip_padding)
        is_half = hidden.element_size() < 4 or precision[1]
        limit = _ROUGH_LIMIT if is_half else 1e-2  # A GPU may round float32 products to TF32.
        _require_close(found, wanted, found.ne(0).any(dim=2), limit)  # Skipped padding is zeros.
        return True

    return _passes(calls, kind, 0, compare)


def _passes(
    calls: Sequence[Call], kind: object, length: int, compare: Callable[[list[Call], Tensor], bool]
) -> bool:
    first = calls[0].layer
    if any(passed == kind and longest >= length for passed, longest in first.checked):
        return True
    trial = [call.without_cache() for call in calls]
    with pinning("stock"):
        wanted = run_stock(trial)
    try:
        if not compare(trial, wanted):
            return False
    except torch.OutOfMemoryError:
        return False
    except (ReloomError, RuntimeError, TypeError, ValueError) as error:
        for layer, _ in calls:
            layer.mismatch = f"on an input of length {wanted.shape[1]}: {error}"
        return False
    first.checked |= {(kind, length)}
    return True


def _compare(call: Call, wanted: Tensor) -> bool:
    """Holds every path that can run this call to `wanted`, and says whether there was one."""
    shape, results = call.layer.shape, []
    with suppress(Unsupported):
        results.append(NativeRun([call], library_for(pinned()), None, skip_padding=False)())
    if not shape.native_only:
        results.append(run_torch([call], skip_padding=False))
    exact = wanted.element_size() >= 4 and wanted.is_cpu and not torch.is_autocast_enabled("cpu")
    for found in results:
        _require_close(found, wanted, ..., _ROUGH_LIMIT if not exact else 2e-5 if shape.guessed else 1e-3)
    return bool(results)


def _require_close(found: Tensor, wanted: Tensor, where: Any, limit: float) -> None:
    ours, theirs = found[where].float(), wanted[where].float()
    difference = float((ours - theirs).norm() / theirs.norm())
    if difference > limit or not ours.numel() or (ours.isnan() & theirs.isfinite()).any():
        raise ReloomError(f"in a trial run the fused layer differed from the stock one by {difference:.3%}")


def _made_up_arguments(forward: FusedLayer, weight: Tensor) -> dict[str, Any]:
    """Gives three sequences of three positions, the last of them padding."""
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
