"""One encoder layer's arithmetic on rows of tokens, read from the layer's own modules."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from reloom.errors import ReloomError, some
from reloom.fusion.fast_operators import activation_name, resembles_rms_norm, rms_norm, weight_and_bias
from reloom.fusion.layer_shapes import Shape
from reloom.fusion.override import has_foreign_forward, is_stock
from reloom.fusion.packing import Attend
from reloom.kernels.fast_linear import Activation, FastLinear

_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000

# It takes rows, and by the keyword `add` what is added to its result.
Product = Callable[..., Tensor]
# It takes rows and the attention to run on them, and gives the next rows.
Step = Callable[[Tensor, Attend], Tensor]


class Block:
    """Raises `ReloomError` unless `shape` accounts for every module and parameter of `layer`."""

    def __init__(self, layer: nn.Module, shape: Shape) -> None:
        _check_is_stock(layer)
        self.shape = shape
        self.attention = _part(layer, shape.attention)
        projections = [f"{shape.attention}.{name}" for name in shape.projections]
        ups = list(shape.gated_up) if shape.gated_up and not _has(layer, shape.up) else [shape.up]
        self.qkv = _Product(layer, *projections)
        if not shape.is_modern and len({each.weight.shape for each in self.qkv.modules}) > 1:
            raise ReloomError(f"expected {some(projections)} to have the same shape")
        self.attention_out = _Product(layer, shape.attention_out)
        self.up = _Product(layer, ups[0])
        self.ungated = _Product(layer, ups[1]) if len(ups) > 1 else None
        self.down = _Product(layer, shape.down)
        self.attention_norm = _part(layer, shape.attention_norm)
        if not (shape.is_modern and type(self.attention_norm) is nn.Identity):  # ModernBERT's first layer
            _norm_at(layer, shape.attention_norm)
        head_norms = [f"{shape.attention}.{name}" for name in shape.head_norms]
        self.head_norms = [_norm_at(layer, path) for path in head_norms]
        self.output_norms = [_norm_at(layer, path) for path in shape.output_norms]
        self.gains = [_part(layer, path) for path in shape.output_gains]
        self.feed_forward_norm = _norm_at(layer, shape.feed_forward_norm)
        self.activation = _part(layer, shape.activation)
        self.fused_activation = activation_name(self.activation)
        self.head_size: int = _part(layer, f"{shape.attention}.{shape.head_size}")
        self.heads: int = self.attention_out.modules[0].in_features // self.head_size

        self.is_sensitive = bool(shape.sensitive_share) and (
            self.attention.layer_idx < round(shape.sensitive_share * self.attention.config.num_hidden_layers)
        )

        known = [*projections, *ups, shape.attention_out, shape.down, shape.activation]
        known += [shape.attention_norm, shape.feed_forward_norm]
        known += [*head_norms, *shape.output_norms, *shape.optional]
        known += shape.output_gains
        for path in shape.output_gains:
            _part(layer, f"{path}.lambda1")
        if shape.positions == "bias_table":
            known.append(f"{shape.attention}.relative_attention_bias")
        _check_nothing_else(layer, known)

    @property
    def scale(self) -> float:
        """Gives the scale of the attention scores."""
        settings, size = vars(self.attention), self.head_size
        if self.shape.positions == "disentangled":
            size *= 1 + sum(term in settings["pos_att_type"] for term in ("c2p", "p2c"))
        return float(settings.get("scaling", settings.get("scale", size**-0.5)))

    def bind(self) -> Step:
        """Gives the layer as a function, with its weights as they are now."""
        projections, (out,), (down,) = self.qkv.bind(), self.attention_out.bind(), self.down.bind()
        (up,) = self.up.bind(None if self.shape.joined_gate else self.fused_activation)
        ungated = None if self.ungated is None else self.ungated.bind()[0]
        norms = [_bind_norm(each) for each in (self.attention_norm, self.feed_forward_norm)]
        head_norms, output_norms = ([*map(_bind_norm, each)] for each in (self.head_norms, self.output_norms))
        scale, down_dtype = self.scale, self.down.dtype

        def added(half: int, product: Product, x: Tensor, residual: Tensor) -> Tensor:
            if output_norms:
                return output_norms[half](product(x)) + residual
            if self.gains:
                return torch.addcmul(residual, product(x), self.gains[half].lambda1)
            return product(x, add=residual)

        def attention(x: Tensor, residual: Tensor, attend: Attend) -> Tensor:
            parts = [each(x) for each in projections]
            joined = parts[0].chunk(3, dim=1) if len(parts) == 1 else parts
            query, key, value = (each.view(len(x), -1, self.head_size) for each in joined)
            if head_norms:
                query, key = head_norms[0](query), head_norms[1](key)
            return added(0, out, attend(query, key, value, scale), residual)

        def feed_forward(x: Tensor, residual: Tensor) -> Tensor:
            if self.shape.joined_gate:
                wide, gate = up(x).chunk(2, dim=1)
                wide = self.activation(wide) * gate
            else:
                wide = up(x)
                wide = wide if self.fused_activation else self.activation(wide)
                wide = wide if ungated is None else wide.mul_(ungated(x))
            # In float16, T5 keeps its last linear in float32.
            return added(1, down, wide if self.up.dtype is down_dtype else wide.to(down_dtype), residual)

        def norm_before(rows: Tensor, attend: Attend) -> Tensor:
            rows = self._clamped(attention(norms[0](rows), rows, attend))
            return self._clamped(feed_forward(norms[1](rows), rows))

        def norm_after(rows: Tensor, attend: Attend) -> Tensor:
            rows = norms[0](attention(rows, rows, attend))
            return self._clamped(norms[1](feed_forward(rows, rows)))

        return norm_before if self.shape.norm_first else norm_after

    def _clamped(self, rows: Tensor) -> Tensor:
        if self.shape.clamps_float16 and rows.dtype is torch.float16:
            return rows.clamp_(-_FLOAT16_LIMIT, _FLOAT16_LIMIT)
        return rows


class _Product:
    """Holds one or more of the layer's linears, which take the same input."""

    def __init__(self, layer: nn.Module, *paths: str) -> None:
        self.modules: list[nn.Linear] = [_part(layer, path) for path in paths]
        for path, module in zip(paths, self.modules, strict=True):
            if type(module) is not nn.Linear:
                raise ReloomError(f"expected a Linear at {path}, found {type(module).__name__}")

    @property
    def dtype(self) -> torch.dtype:
        return weight_and_bias(self.modules[0])[0].dtype

    def bind(self, activation: Activation | None = None) -> list[Product]:
        pairs = map(weight_and_bias, self.modules)
        return [partial(FastLinear(activation), weight=weight, bias=bias) for weight, bias in pairs]


def _bind_norm(norm: Any) -> Callable[[Tensor], Tensor]:
    if type(norm) is nn.Identity:
        return lambda rows: rows
    if type(norm) is not nn.LayerNorm:
        return partial(rms_norm, norm)
    settings = norm.normalized_shape, *weight_and_bias(norm), norm.eps
    return lambda rows: torch.layer_norm(rows, *settings)


def _has(layer: nn.Module, path: str) -> bool:
    return path in dict(layer.named_modules())


def _part(layer: nn.Module, path: str) -> Any:
    try:
        return attrgetter(path)(layer)
    except AttributeError:
        raise ReloomError(f"expected {path}, which it does not have") from None


def _norm_at(layer: nn.Module, path: str) -> nn.Module:
    norm: nn.Module = _part(layer, path)
    if type(norm) is not nn.LayerNorm and not resembles_rms_norm(norm):
        raise ReloomError(f"expected a LayerNorm at {path}, found {type(norm).__name__}")
    return norm


def _check_is_stock(layer: nn.Module) -> None:
    for name, module in layer.named_modules():
        where, kind = name or "the layer", type(module)
        if has_foreign_forward(module):
            raise ReloomError(f"`forward` of {where} has been replaced, as offloading with a device map does")
        if not is_stock(module):
            raise ReloomError(
                f"{where} is a {kind.__module__}.{kind.__name__}, whose arithmetic reloom does not know"
                " (merge adapters before fusing; quantized and custom layers cannot be fused)"
            )


def _check_nothing_else(layer: nn.Module, known: list[str]) -> None:
    inside = tuple(f"{path}." for path in known)
    leaves = [
        name
        for name, module in layer.named_modules()
        if not any(True for _ in module.children()) and type(module) is not nn.Dropout
    ]
    names = [*leaves, *(name for name, _ in layer.named_parameters())]
    if unknown := [name for name in names if not f"{name}.".startswith(inside)]:
        raise ReloomError(f"it has parts that its model type does not: {some(unknown)}")
