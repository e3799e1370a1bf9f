"""What users call: fuse, unfuse, and the two questions about them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from reloom.errors import ReloomError, some
from reloom.fusion import pickling  # noqa: F401  (It tells `pickle` how to store a fused module.)
from reloom.fusion.dispatch import native_obstacle
from reloom.fusion.fast_operators import LinearForward
from reloom.fusion.layers import LayerForward
from reloom.fusion.masks import seen
from reloom.fusion.model_types import refusal
from reloom.fusion.override import override_of, remove_override
from reloom.fusion.padding import PoolingCall
from reloom.fusion.plan import Plan
from reloom.kernels.choice import VARIABLE, library_for, pinned
from reloom.kernels.launch import release_workspace
from reloom.kernels.operands import Precision, copied_bytes, is_plain, release_copies, rounds_to
from reloom.kernels.private import is_being_transformed
from reloom.kernels.weight_changes import is_read_whole

Model = TypeVar("Model", bound=nn.Module)

# Set on the module that `fuse` was given: what the plan left alone, by name, with the reasons.
_LEFT = "_reloom_left"


def fuse(model: Model, *, skip_padding: bool | None = None, precision: Precision | None = None) -> Model:
    """Speeds up a transformers model, or a module that holds some, in place, and returns it.

    The fast path applies in eval mode when no gradient is needed; otherwise the stock code runs. Every
    value that the caller can see is the stock model's, so padding is skipped only where nothing reads it.
    `skip_padding=True` always skips it and leaves zeros there, and False never does.
    `precision`, "bf16" or "int8", rounds the layers' products on a CPU; the parameters keep their own.
    If the model is refused, with `ReloomError`, it is unchanged.
    """
    plan = Plan.of(model, skip_padding, precision)
    unfuse(model)
    for override in plan.overrides.values():
        override.install()
    for override in plan.overrides.values():
        if not override.module.training:
            override.prepare()
    vars(model)[_LEFT] = plan.left
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse` in place, frees its copies of the weights, and returns the model."""
    for module in model.modules():
        remove_override(module)
        vars(module).pop(_LEFT, None)
    for parameter in model.parameters():
        release_copies(parameter)
    release_workspace()
    return model


@dataclass(frozen=True)
class Verdict:
    """Is true if fusing would succeed. Otherwise `reason` says why not."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def can_fuse(model: str | nn.Module) -> Verdict:
    """Tells whether a model type, such as "bert", or this very model can be fused."""
    if isinstance(model, str):
        return Verdict(refusal(model))
    try:
        Plan.of(model, None)
    except ReloomError as error:
        return Verdict(str(error))
    return Verdict(None)


@dataclass(frozen=True)
class FusionReport:
    """Says, by module name, what each fused module became, and why each of the others runs its stock code.

    `kernels` says which code the fused modules compute with, and `padding` whether they compute padded positions.
    """

    fused: dict[str, str]
    left: dict[str, str]
    kernels: str = ""
    padding: str = ""

    def __str__(self) -> str:
        lines = []
        for title, entries in (("fused", self.fused), ("left", self.left)):
            for text, count in Counter(entries.values()).items():
                names = (name or "the model" for name, each in entries.items() if each == text)
                lines.append(f"{title} {count}: {text} ({some(names, 2)})")
        lines += [
            f"{title}: {text}"
            for title, text in (("padding", self.padding), ("kernels", self.kernels))
            if text
        ]
        return "\n".join(lines) or "nothing is fused"


def fusion_report(model: nn.Module) -> FusionReport:
    """Gives what is fused in `model` now, and what is left."""
    fused, left, products, callers = {}, {}, [], []
    for name, module in model.named_modules():
        for inner, why in vars(module).get(_LEFT, {}).items():
            left[f"{name}.{inner}".strip(".")] = why
        override = override_of(module)
        if isinstance(override, LayerForward) and (why := _why_stock(override)):
            left[name] = why
        elif override is not None:
            fused[name] = override.description
            if isinstance(override, LayerForward | LinearForward):
                products.append(override)
            elif isinstance(override, PoolingCall) and override.has_stock_parts():
                callers.append(f"`{type(module).__name__}.{override.method}`")
    layers = [each for each in products if isinstance(each, LayerForward)]
    notes = _kernels(products), _padding(layers, callers)
    return FusionReport(fused, left, *("; ".join(dict.fromkeys(filter(None, each))) for each in notes))


def _padding(layers: list[LayerForward], callers: list[str]) -> Iterator[str]:
    for layer in layers:
        if layer.skip_padding is not None:
            yield "skipped and left as zeros, as asked" if layer.skip_padding else "computed, as asked"
        elif callers:
            yield f"skipped in {some(callers)}, where nothing reads it, and computed in other calls"
        else:
            yield "computed, because the caller can read it; skip_padding=True skips it and leaves zeros"
    last = next((layer.last_padding for layer in layers if layer.last_padding), None)
    if last is not None:
        share = 1 - float(seen(last[0][:, None, None]).float().mean())
        saved = "saved" if last[1] else "would have saved"
        yield f"skipping {saved} about {share:.0%} of the layers' work in the last padded call"


def _why_stock(layer: LayerForward) -> str | None:
    why = layer.obstacle() or layer.watch.obstacle()
    if why is None and layer.shape.native_only and (obstacle := native_obstacle(layer)):
        return f"only the native kernels fuse such a layer, and {obstacle}"
    return why


def _kernels(products: list[LayerForward | LinearForward]) -> Iterator[str | None]:
    if not products:
        return
    pin = pinned()
    if pin == "stock" or is_being_transformed():
        why = f"{VARIABLE} is 'stock'" if pin == "stock" else "reloom cannot tell if this torch is tracing"
        yield f"the stock code, because {why}"
        return
    asked = next((each.precision for each in products if each.precision), None)
    obstacles = [native_obstacle(each) for each in products]
    if not all(obstacles):
        library = library_for(pin)
        precision = rounds_to(library, asked)
        yield (
            f"native, {library.name}" + (f", {precision}" if precision else "") + (", pinned" if pin else "")
        )
        yield library.note
        weights = [each for product in products for each in product.module.parameters() if is_plain(each)]
        if count := sum(is_read_whole(each) for each in weights if copied_bytes(each)):
            yield (
                f"{count} rounded weights are checked whole on every call, which is slow, because something else"
                " can write to their memory, such as a state dict that is kept, a NumPy array or another process"
            )
        if precision != asked:
            yield f"precision={asked!r} is ignored, because {library.name} has no faster products in it"
    for product, obstacle in zip(products, obstacles, strict=True):
        if obstacle:
            ignored = f" and without precision={product.precision!r}" if product.precision else ""
            yield f"torch's ops, not the native kernels{ignored}, because {obstacle}"
        elif isinstance(product, LayerForward) and product.detour:
            yield f"the last call took another path, because {product.detour}"
