"""Runs a stack of layers on tokens that are packed once.

The model's own loop stays in charge. When nothing looks between the layers, each only notes its arguments and
hands its input on, and the last runs them all. Otherwise each packs and unpacks for itself, so packed tokens
never leave here.
"""

from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from reloom.errors import ReloomError
from reloom.fusion import lowering
from reloom.fusion.dispatch import run_layers
from reloom.fusion.hooks import attention_backend, has_hooks, recorded
from reloom.fusion.layer_call import Call, FusedLayer
from reloom.fusion.layer_shapes import Shape
from reloom.fusion.override import Override, argument_names, is_stock, override_of
from reloom.fusion.padding import skips_padding
from reloom.fusion.trial_run import check_on_real_input
from reloom.kernels.choice import library_for, pinned
from reloom.kernels.operands import Operands
from reloom.kernels.private import is_being_transformed
from reloom.native.library import Unsupported

_NEEDS_STOCK_CODE = ("encoder_hidden_states", "past_key_values", "softcap", "query_states")
# All that a layer of an unlisted type may be given.
_UNDERSTOOD = {"hidden_states", "attention_mask", "position_embeddings", "position_ids", "cache", "use_cache"}
_UNDERSTOOD |= {"is_causal", "output_hidden_states", "output_attentions", "return_dict"}


def layers_of(stack: Any, shape: Shape) -> list[nn.Module]:
    """Gives the layers in the order that the stack calls them."""
    members = list(attrgetter(shape.layers)(stack))
    if shape.loop == "configured_depth":
        return members[: stack.config.num_hidden_layers]
    if shape.loop != "albert_groups":
        return members
    depth, groups = stack.config.num_hidden_layers, stack.config.num_hidden_groups
    return [layer for i in range(depth) for layer in members[int(i / (depth / groups))].albert_layers]


@dataclass
class _Pass:
    """Holds one call of a stack."""

    stack: "StackForward"
    started: bool = False
    calls: list[Call] = field(default_factory=list)  # noted, but not yet run
    owed: deque["LayerForward"] = field(default_factory=deque)  # the rest of their chain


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
        """Gives every layer if `first` may run them all at once, and otherwise none."""
        layers = layers_of(self.module, self.shape)
        groups = self.module.albert_layer_groups if self.shape.loop == "albert_groups" else ()
        if self.shape.positions == "disentangled":
            # DeBERTa's encoder always collects every layer's output. Only the model knows if anyone reads them.
            groups = (self.module.encoder,)
            if self.module.z_steps > 1:
                return []
        if layers[0] is not first.module or recorded() or any(map(has_hooks, (*layers, *groups))):
            return []
        chain = [first]
        for layer in layers[1:]:
            forward = override_of(layer)
            if not (isinstance(forward, LayerForward) and forward.watch.allows_fusing()):
                return []
            chain.append(forward)
        return chain


class LayerForward(FusedLayer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed():
            return self.stock(*args, **kwargs)
        call = Call(self, dict(zip(self.names, args, strict=False), **kwargs))
        this = _current.get()
        if this is not None and this.owed:
            handed = this.calls[0].given[self.names[0]]
            if this.owed.popleft() is not self or call.given[self.names[0]] is not handed:
                raise _broken_loop()
            this.calls.append(call)
            return self._output(call, handed) if this.owed else self.run(this.calls, is_whole_stack=True)
        may_chain = this is not None and not this.started
        if this is not None:
            this.started = True
        if not (self._understands(call) and not self.obstacle() and self.watch.allows_fusing()):
            return self.stock(*args, **kwargs)
        call.add_position_bias()
        if self.shape.guessed and not check_on_real_input(call):
            return self.stock(*args, **kwargs)
        chain = this.stack.chain_from(self) if this is not None and may_chain else []
        if this is None or len(chain) <= 1:
            return self.run([call], is_whole_stack=bool(chain))
        this.calls.append(call)
        this.owed.extend(chain[1:])
        return self._output(call, call.given[self.names[0]])

    def prepare(self) -> None:
        with suppress(Unsupported):
            lowering.describe(
                self.block, Operands(library_for(pinned()), self.block.up.dtype, self.precision)
            )

    def obstacle(self) -> str | None:
        """Other attention backends have masks and keywords of their own."""
        backend = attention_backend(self.config)
        return self.mismatch if backend in ("sdpa", "eager", None) else f"its attention is set to {backend!r}"

    def _understands(self, call: Call) -> bool:
        shape, given = self.shape, call.given
        hidden, cache = given.get(self.names[0]), given.get("cache")
        if cache is not None and not (
            shape.is_decoder
            and type(cache) is DynamicCache
            and not cache.offloading
            and not cache.get_seq_length(self.block.attention.layer_idx)
        ):
            return False
        if type(hidden) is not Tensor or hidden.dim() != 3 or not hidden.numel() or hidden.is_meta:
            return False
        if shape.guessed and any(
            value is not None and name not in _UNDERSTOOD for name, value in given.items()
        ):
            return False
        return (
            call.has_known_mask
            and call.has_known_angles
            and not (
                given.get("output_attentions")
                or "attentions" in recorded()
                or any(given.get(name) is not None for name in _NEEDS_STOCK_CODE)
                or (given.get("is_causal") and not shape.may_be_causal)
                or (given.get("position_bias") is not None and shape.positions not in ("bias", "bias_table"))
                or call.needs_gradient
            )
        )

    def run(self, calls: list[Call], is_whole_stack: bool) -> Any:
        """Gives what this layer, the last of `calls`, returns."""
        hidden = run_layers(calls, skips_padding(calls[0].layer, calls[0].mask, is_whole_stack))
        return self._output(calls[0], hidden.transpose(0, 1) if self.shape.time_first else hidden)

    def _output(self, call: Call, hidden: Tensor) -> Any:
        if self.shape.returns is None:
            return hidden
        outputs = {"hidden": hidden, "bias": call.given.get("position_bias"), "nothing": None}
        return tuple(outputs[name] for name in self.shape.returns)


def _broken_loop() -> ReloomError:
    return ReloomError(
        "a fused encoder did not call its layers one after another, as its model type does;"
        " call reloom.unfuse(model) to run it"
    )
