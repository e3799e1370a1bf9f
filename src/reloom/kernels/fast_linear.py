"""Linear layers for inference: oneDNN with prepacked weights where that is safe, torch's own ops elsewhere.

oneDNN's ops are private to torch. They give no gradient without raising, ignore autocast and accept few
dtypes, so `FastLinear` decides on every call and its callers need not.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reloom.kernels.private import is_being_transformed
from reloom.kernels.weight_changes import make_watchable, stamp_of

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "quick_gelu"]
# Takes the input, an activation and a tensor to add.
Product = Callable[[Tensor, Activation | None, Tensor | None], Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_POST_OPS: dict[Activation | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "relu": ("relu", [], ""),
    "silu": ("swish", [], ""),
}

# A oneDNN call costs about 15 microseconds more than F.linear, which smaller products cannot earn back.
MIN_MULTIPLICATIONS = 400_000
# Longer inputs run in pieces, so that the set of kernels is finite.
MAX_ROWS = 4096
# The layout chosen for this many rows was as fast as any other at every row count.
_PACK_FOR_ROWS = 256
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def kernel_rows(rows: int) -> int:
    """Gives `rows`, rounded up to one of the row counts that kernels are built for (98 up to `MAX_ROWS`).

    oneDNN compiles and keeps a kernel for every shape it meets. Callers that chain products can pad to this
    once; other inputs are padded on each call.
    """
    if rows <= 8:
        return rows
    step = 4 if rows <= 32 else 8 if rows <= 128 else max(16, 1 << (rows.bit_length() - 5))
    return -(-rows // step) * step


class FastLinear:
    """Computes `activation(x @ weight.T + bias) + add`, with one packed copy of the weight kept between calls.

    Keep one instance for each weight and pass the weight on every call, as `[out, in]` with any strides:
    `stacked[expert].T` will do. Several weights, with as many biases, act as one whose outputs are joined.
    The copy is made on first use, made again when the weight changes, and freed with the weight. Calls that
    need gradients, run under autocast or a compiler, or use another device or dtype take ordinary torch ops.
    Threads may share an instance. Copies and pickles of it start empty.
    """

    __slots__ = ("__weakref__", "_packed")

    def __init__(self) -> None:
        self._packed: _Packed | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FastLinear, ()

    def __call__(
        self,
        x: Tensor,
        weight: Tensor | Sequence[Tensor],
        bias: Tensor | Sequence[Tensor | None] | None = None,
        *,
        activation: Activation | None = None,
        add: Tensor | None = None,
    ) -> Tensor:
        weights = (weight,) if isinstance(weight, Tensor) else weight
        if not (bias is None or isinstance(bias, Tensor)):
            bias = _joined_bias(weights, bias)
        width = x.shape[-1] if x.dim() and not x.is_nested else 0
        if not (
            width == weights[0].shape[-1] > 0
            and onednn_takes(x)
            and (packed := self._packed_for(x.numel() // width, x.dtype, weights, bias)) is not None
        ):
            return _portable(weights, bias, x, activation, add)
        if add is None or (
            activation is None and _is_plain(add, x.dtype) and add.shape == (*x.shape[:-1], packed.outputs)
        ):
            return _onednn(packed.weight, bias, x, activation, add)
        return _onednn(packed.weight, bias, x, activation, None) + add

    def bind(
        self, like: Tensor | None, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
    ) -> Product:
        """Decides ahead of time, for `[rows, in]` inputs that resemble `like` in all but their width.

        `like` is None unless `onednn_takes` it. The caller uses the result at once, and passes an activation
        or a `[rows, out]` tensor to add, never both. A stack of layers gains by deciding everything first,
        because each product flushes the interpreter out of the CPU's caches.
        """
        bias = biases[0] if len(biases) == 1 else _joined_bias(weights, biases)
        packed = None if like is None else self._packed_for(like.shape[0], like.dtype, weights, bias)
        if packed is None:
            return functools.partial(_portable, weights, bias)
        return functools.partial(_onednn, packed.weight, bias)

    def _packed_for(
        self, rows: int, dtype: torch.dtype, weights: Sequence[Tensor], bias: Tensor | None
    ) -> "_Packed | None":
        if rows * weights[0].numel() * len(weights) < max(MIN_MULTIPLICATIONS, 1):
            return None
        for weight in weights:
            if not _is_plain(weight, dtype):
                return None
            if weight.dim() != 2:
                return None
            make_watchable(weight)
        packed, stamps = self._packed, list[object](map(stamp_of, weights))
        if packed is None or packed.stamps != stamps:
            packed = self._pack(weights, stamps)
        if bias is None or (
            _is_plain(bias, dtype) and bias.shape == (packed.outputs,) and bias.is_contiguous()
        ):
            return packed
        return None

    @property
    def packed_bytes(self) -> int:
        """Gives the size of the packed copy: 0 until oneDNN has been used."""
        packed = self._packed
        return 0 if packed is None else packed.weight.numel() * packed.weight.element_size()

    def release(self) -> None:
        """Frees the packed copy. The next call makes a new one."""
        self._packed = None

    def _pack(self, weights: Sequence[Tensor], stamps: list[object]) -> "_Packed":
        self._packed = None
        owner = weakref.ref(self)

        def release(_: object) -> None:
            if (linear := owner()) is not None:
                linear.release()

        watchers: list[object] = [weakref.ref(weight.untyped_storage(), release) for weight in weights]
        with torch.no_grad():
            # Always a copy, because oneDNN asks for a writable pointer, which would change the stamp.
            joined = torch.cat(list(weights)).contiguous()
            weight = torch.ops.mkldnn._reorder_linear_weight(joined, _PACK_FOR_ROWS)
        self._packed = packed = _Packed(weight, len(joined), stamps, watchers)
        return packed


class _Packed(NamedTuple):
    weight: Tensor
    outputs: int
    stamps: list[object]
    watchers: list[object]  # weak references, which free this when a source is freed


def _joined_bias(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor | None:
    present = [bias for bias in biases if bias is not None]
    if len(present) == len(weights):
        return torch.cat(present)
    if not present:
        return None
    pairs = zip(weights, biases, strict=True)
    return torch.cat([weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in pairs])


def onednn_takes(x: Tensor) -> bool:
    """Tells whether oneDNN may compute with this input, here and now."""
    return (
        not is_being_transformed()
        and _is_plain(x, x.dtype)
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and _onednn_works(x.dtype)
    )


def unpacked_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear` by oneDNN, keeping no copy of the weight. For tensors that `onednn_takes`."""
    return _onednn(weight, bias, x, None, None)


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


@functools.cache
def _onednn_works(dtype: torch.dtype) -> bool:
    """Tries every private op once: what exists, and for which dtype, varies with the CPU and with torch."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return False
    weight = torch.linspace(-1, 1, 32 * 16, dtype=dtype, device="cpu").view(32, 16)
    x, bias, add = weight[10:14], weight[:, 0].contiguous(), weight.view(16, 32)[:4]
    cases = [(activation, None) for activation in _POST_OPS] + [(None, add)]
    tolerance = 1e-5 if dtype is torch.float32 else 5e-2
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _PACK_FOR_ROWS)
        pairs = [(_onednn(packed, bias, x, *case), _portable([weight], bias, x, *case)) for case in cases]
    except (AttributeError, RuntimeError, TypeError):
        return False
    return all(torch.allclose(found, wanted, atol=tolerance, rtol=tolerance) for found, wanted in pairs)


def _portable(
    weights: Sequence[Tensor],
    bias: Tensor | None,
    x: Tensor,
    activation: Activation | None,
    add: Tensor | None,
) -> Tensor:
    if len(weights) == 1:
        y = F.linear(x, weights[0], bias)
    else:
        sizes = [len(weight) for weight in weights]
        biases = [None] * len(weights) if bias is None else torch.split(bias, sizes)
        y = torch.cat([F.linear(x, *pair) for pair in zip(weights, biases, strict=True)], dim=-1)
    if activation is not None:
        y = ACTIVATIONS[activation](y)
    return y if add is None else y + add


def _onednn(
    packed: Tensor, bias: Tensor | None, x: Tensor, activation: Activation | None, add: Tensor | None
) -> Tensor:
    if activation is not None and activation not in _POST_OPS:
        return ACTIVATIONS[activation](_onednn(packed, bias, x, None, None))
    if add is not None and add.dtype is not x.dtype:  # A float16 T5 keeps its residual in float32.
        return _onednn(packed, bias, x, activation, None) + add
    rows = x.numel() // x.shape[-1]
    if x.dim() >= 2 and rows <= MAX_ROWS and rows == kernel_rows(rows):
        if add is None:
            y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, *_POST_OPS[activation])
        else:
            y = torch.ops.mkldnn._linear_pointwise.binary(x, add.contiguous(), packed, bias, "add")
        return y
    flat, pieces = x.reshape(rows, -1), []
    for start in range(0, rows, MAX_ROWS):
        piece = flat[start : start + MAX_ROWS]
        spare = kernel_rows(len(piece)) - len(piece)
        padded = F.pad(piece, (0, 0, 0, spare)) if spare else piece
        pieces.append(_onednn(packed, bias, padded, activation, None)[: len(piece)])
    y = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(*x.shape[:-1], -1)
    return y if add is None else y.add_(add)
