"""Runs a stack of encoder layers on tokens that are packed once.

The model's own loop stays in charge. When nothing looks between the layers, the first one runs them all and
the others hand its result on. Otherwise each packs and unpacks for itself, so packed rows never leave here.
"""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from reloom.errors import ReloomError
from reloom.fusion.block import Block, Step
from reloom.fusion.override import Override, argument_names, is_stock, override_of
from reloom.fusion.packing import arrange
from reloom.fusion.shapes import Shape
from reloom.fusion.watch import Watch, has_hooks, recorded
from reloom.kernels.fast_linear import is_being_transformed, onednn_takes

_NEEDS_STOCK_CODE = ("encoder_hidden_states", "cache", "past_key_values", "softcap")


def layers_of(stack: Any, shape: Shape) -> list[nn.Module]:
    """The layers in the order that the stack calls them."""
    members = list(getattr(stack, shape.layers))
    if shape.loop != "albert_groups":
        return members
    depth, groups = stack.config.num_hidden_layers, stack.config.num_hidden_groups
    return [layer for i in range(depth) for layer in members[int(i / (depth / groups))].albert_layers]


@dataclass
class _Pass:
    """One call of a stack."""

    stack: "StackForward"
    started: bool = False
    result: Any = None
    owed: deque["LayerForward"] = field(default_factory=deque)  # have run, but have yet to be called


_current: ContextVar[_Pass | None] = ContextVar("reloom_stack_pass", default=None)


class StackForward(Override):
    description = "packs once for its layers"

    def __init__(self, module: nn.Module, shape: Shape, config: Any) -> None:
        super().__init__(module)
        self.shape, self.config = shape, config
        self.names = argument_names(module)

    @staticmethod
    def suits(module: nn.Module, shape: Shape) -> bool:
        return shape.loop != "adds_between_layers" and is_stock(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.module.training or is_being_transformed():  # in training, some stacks drop layers at random
            return self.stock(*args, **kwargs)
        asked = dict(zip(self.names, args, strict=False), **kwargs).get("output_hidden_states")
        if asked is None:
            asked = self.config.output_hidden_states
        # Any index into the hidden states counts as a request for them, even 0.
        this = _Pass(self) if asked is None or asked is False else None
        token = _current.set(this)
        try:
            output = self.stock(*args, **kwargs)
        finally:
            _current.reset(token)
        if this is not None and this.owed:
            raise _broken_loop()
        return output

    def chain_from(self, first: "LayerForward") -> list["LayerForward"]:
        """Every layer, if `first` may run them all at once; or else `first` alone."""
        layers = layers_of(self.module, self.shape)
        groups = self.module.albert_layer_groups if self.shape.loop == "albert_groups" else ()
        if layers[0] is not first.module or recorded() or any(map(has_hooks, (*layers, *groups))):
            return [first]
        chain = [first]
        for layer in layers[1:]:
            forward = override_of(layer)
            if not (isinstance(forward, LayerForward) and forward.watch.allows_fusing()):
                return [first]
            chain.append(forward)
        return chain


class LayerForward(Override):
    def __init__(self, module: nn.Module, shape: Shape, config: Any, skip_padding: bool) -> None:
        super().__init__(module)
        self.block = Block(module, shape)
        self.watch = Watch(module)
        self.shape, self.config, self.skip_padding = shape, config, skip_padding
        self.names = argument_names(module)
        self.description = f"fused layer, {'skips' if skip_padding else 'computes'} padding"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed():
            return self.stock(*args, **kwargs)
        given = dict(zip(self.names, args, strict=False), **kwargs)
        this = _current.get()
        if this is not None and this.owed:
            handed = this.result if self.shape.returns is None else this.result[0]
            if this.owed.popleft() is not self or given[self.names[0]] is not handed:
                raise _broken_loop()
            return this.result
        may_chain = this is not None and not this.started
        if this is not None:
            this.started = True
        if self.obstacle() or not self.watch.allows_fusing() or not self._understands(given):
            return self.stock(*args, **kwargs)
        if this is None or not may_chain:
            return self.run([self], given)
        chain = this.stack.chain_from(self)
        this.result = self.run(chain, given)
        this.owed.extend(chain[1:])
        return this.result

    def obstacle(self) -> str | None:
        """Other attention backends have masks and keywords of their own."""
        backend = self.config._attn_implementation
        return None if backend in ("sdpa", "eager", None) else f"its attention is set to {backend!r}"

    def _mask(self, given: dict[str, Any]) -> Any:
        if not self.shape.time_first:
            return given.get("attention_mask")
        padding = given.get("encoder_padding_mask")
        return None if padding is None else ~padding[:, None, None]

    def _understands(self, given: dict[str, Any]) -> bool:
        shape, hidden, mask = self.shape, given.get(self.names[0]), self._mask(given)
        bias, angles = given.get("position_bias"), given.get("sinusoidal_pos")
        if type(hidden) is not Tensor or hidden.dim() != 3 or not hidden.numel() or hidden.is_meta:
            return False
        if mask is not None:
            batch, length = hidden.shape[1::-1] if shape.time_first else hidden.shape[:2]
            if type(mask) is not Tensor or mask.dim() != 4 or mask.shape[3] != length:
                return False
            if mask.shape[0] not in (1, batch) or mask.shape[2] not in (1, length):
                return False
            takes_booleans = shape.time_first or self.config._attn_implementation == "sdpa"
            if not (mask.is_floating_point() or (takes_booleans and mask.dtype is torch.bool)):
                return False
        tensors = [each for each in (hidden, mask, bias, angles) if each is not None]
        return not (
            given.get("output_attentions")
            or "attentions" in recorded()
            or any(given.get(name) is not None for name in _NEEDS_STOCK_CODE)
            or (given.get("is_causal") and not shape.may_be_causal)
            or (bias is not None and shape.positions not in ("bias", "bias_table"))
            or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        )

    def run(self, chain: list["LayerForward"], given: dict[str, Any]) -> Any:
        """What the last layer of `chain` returns, when this one, the first, is called with `given`."""
        shape, attention = self.shape, self.block.attention
        hidden = given[self.names[0]]
        if shape.time_first:
            hidden = hidden.transpose(0, 1)
        batch, length = hidden.shape[:2]
        bias = given.get("position_bias")
        if bias is None and shape.positions == "bias_table" and attention.has_relative_attention_bias:
            bias = attention.compute_bias(length, length, device=hidden.device)
        causal = bool(given.get("is_causal")) and self.config._attn_implementation == "sdpa"
        angles = given.get("sinusoidal_pos") if shape.positions == "rotary" else None
        if angles is not None:
            angles = angles[:, 0].expand(batch, length, -1)

        steps: list[Step] = []
        results = []
        for part, tokens in arrange(hidden, self._mask(given), bias, causal, self.skip_padding):
            rows = tokens.pack(hidden[part])
            if not steps:
                like = rows if onednn_takes(rows) else None
                steps = [layer.block.bind(like) for layer in chain]
            part_angles = None if angles is None else tokens.pack(angles[part])
            for step in steps:
                rows = step(rows, tokens, part_angles)
            results.append(tokens.unpack(rows))
        hidden = results[0] if len(results) == 1 else torch.cat(results)

        if shape.time_first:
            hidden = hidden.transpose(0, 1)
        outputs = {"hidden": hidden, "bias": bias, "nothing": None}
        return hidden if shape.returns is None else tuple(outputs[name] for name in shape.returns)


def _broken_loop() -> ReloomError:
    return ReloomError(
        "a fused encoder did not call its layers one after another, as its model type does;"
        " call reloom.unfuse(model) to run it"
    )
