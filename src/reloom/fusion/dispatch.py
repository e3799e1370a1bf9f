"""Picks the path for a chain of layers, and runs it."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from reloom.fusion import lowering
from reloom.fusion.fast_operators import LinearForward, weight_and_bias
from reloom.fusion.layer_call import Call, FusedLayer, run_stock
from reloom.fusion.native_path import NativeRun
from reloom.fusion.torch_path import run_torch
from reloom.kernels.choice import fastest, library_for, pinned
from reloom.kernels.operands import Operands
from reloom.native.library import Unsupported

# Above this many tokens, one layer is enough to time the paths by.
_SHORT_INPUT = 64


def run_fastest(calls: Sequence[Call]) -> Tensor:
    first, pin = calls[0], pinned()
    layer = first.layer
    try:
        native = NativeRun(calls, library_for(pin), layer.precision)
        layer.detour = None
    except Unsupported as why:
        native, layer.detour = None, str(why)
    # A lower precision is not a matter of speed alone, so it is never measured away.
    if native is not None and (pin or native.operands.format != native.operands.own_format):
        return native()

    # Beside the native kernels, torch's ops compete without a packed copy of the weights.
    paths: dict[str, Callable[[Sequence[Call]], Tensor]] = {}
    if native is not None:
        paths["native"] = lambda some: NativeRun(some, library_for(pin), None)()
    if not layer.shape.native_only and pin != "stock":
        paths["torch"] = partial(run_torch, packs_weights=native is None)
    paths["stock"] = run_stock

    hidden, name = first.hidden, next(iter(paths))
    if not pin and hidden.is_cpu:
        tokens = hidden.shape[0] * hidden.shape[1]

        def trials() -> dict[str, Callable[[], Tensor]]:
            some = [call.without_cache() for call in (calls if tokens <= _SHORT_INPUT else calls[:1])]
            return {name: partial(path, some) for name, path in paths.items()}

        sizes = hidden.shape[2], layer.block.up.modules[0].out_features
        work = layer.config.model_type, sizes, hidden.dtype, tuple(paths), first.mask is None, len(calls) > 1
        name = fastest(work, tokens, trials)
    if native is not None:
        if name == "native":
            return native()
        layer.detour = f"the {name} path was measured to be faster on inputs of that size"
    return paths[name](calls)


def native_obstacle(fused: FusedLayer | LinearForward) -> str | None:
    """Why the native kernels cannot run this module whatever its input, or None."""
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
