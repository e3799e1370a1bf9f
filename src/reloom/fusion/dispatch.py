"""Picks the path for a chain of layers, and runs it."""

from collections.abc import Sequence

from torch import Tensor

from reloom.fusion import lowering
from reloom.fusion.fast_operators import LinearForward, weight_and_bias
from reloom.fusion.layer_call import Call, FusedLayer, run_stock
from reloom.fusion.native_path import NativeRun
from reloom.fusion.torch_path import run_torch
from reloom.fusion.trial_run import check_on_device
from reloom.kernels.choice import library_for, loses_to_onednn, pinned
from reloom.kernels.operands import Operands
from reloom.native.library import Unsupported


def run_layers(calls: Sequence[Call], skip_padding: bool) -> Tensor:
    """Gives the last layer's hidden states, as `[batch, length, width]`."""
    first, pin = calls[0], pinned()
    layer = first.layer
    if pin == "stock" or not _are_understood(calls):
        return run_stock(calls)
    try:
        library = library_for(pin)
        if not (pin or layer.precision == "int8") and loses_to_onednn(library, first.hidden.dtype):
            raise Unsupported("oneDNN is faster in bfloat16 on this CPU")
        native = NativeRun(calls, library, layer.precision, skip_padding)
    except Unsupported as why:
        layer.detour = str(why)
    else:
        layer.detour = None
        return native()
    if layer.shape.native_only or not (is_proven_on(first.hidden) or check_on_device(calls, skip_padding)):
        return run_stock(calls)
    return run_torch(calls, skip_padding)


def is_proven_on(hidden: Tensor) -> bool:
    """The tests have run on a CPU only, so any other device compares its first calls with the stock layers."""
    return hidden.is_cpu


def _are_understood(calls: Sequence[Call]) -> bool:
    """The first call has been checked, and in the older shapes the others have the same arguments."""
    others = calls[1:] if calls[0].layer.shape.is_modern else ()
    return all(call.has_known_mask and call.has_known_angles and not call.needs_gradient for call in others)


def native_obstacle(fused: FusedLayer | LinearForward) -> str | None:
    """Says why the native kernels cannot run this module whatever its input, or None."""
    linear = fused.module if isinstance(fused, LinearForward) else fused.block.up.modules[0]
    weight = weight_and_bias(linear)[0]
    try:
        library = library_for(pinned())
        if not weight.is_cpu:
            return f"they run on a CPU, not on {weight.device.type}"
        operands = Operands(library, weight.dtype, None)
        if not isinstance(fused, LinearForward):
            lowering.describe(fused.block, operands)
    except Unsupported as why:
        return str(why)
    return None
