"""Walks a model and decides, without changing it, what each module becomes."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from torch import nn
from transformers import PreTrainedModel

from reloom.errors import ReloomError, some
from reloom.fusion.bert_shortcut import ShortcutForward
from reloom.fusion.decoder_attention import sdpa_attention
from reloom.fusion.fast_operators import fast_operator
from reloom.fusion.hooks import check_libraries
from reloom.fusion.layer_shapes import Shape, for_config
from reloom.fusion.layers import LayerForward, StackForward, layers_of
from reloom.fusion.model_types import Row, row_of
from reloom.fusion.override import Override, has_foreign_forward
from reloom.fusion.padding import ClassifierForward
from reloom.fusion.sentence_encode import EncodeCall
from reloom.fusion.trial_run import check_against_stock
from reloom.fusion.unlisted import guess_row
from reloom.kernels.choice import library_for, pinned
from reloom.kernels.operands import Precision
from reloom.native.library import Unsupported


@dataclass(frozen=True)
class _Scope:
    """Holds what the enclosing models say about a module."""

    row: Row
    config: Any
    in_layer: bool = False


@dataclass
class Plan:
    skip_padding: bool | None
    precision: Precision | None
    overrides: dict[str, Override] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _names: dict[nn.Module, str] = field(default_factory=dict)
    _seen: set[nn.Module] = field(default_factory=set)
    _stacks: int = 0

    @classmethod
    def of(cls, model: nn.Module, skip_padding: bool | None, precision: Precision | None = None) -> "Plan":
        if precision not in (None, *get_args(Precision)):
            raise ReloomError(f'precision must be "bf16", "int8" or None, not {precision!r}')
        if not isinstance(model, nn.Module):
            hint = "; pass its `.model`" if isinstance(getattr(model, "model", None), nn.Module) else ""
            raise ReloomError(f"expected a transformers model, found a {type(model).__name__}{hint}")
        if not any(isinstance(module, PreTrainedModel) for module in model.modules()):
            raise ReloomError(f"this {type(model).__name__} is not a transformers model and holds none")
        check_libraries()
        with suppress(Unsupported):
            library_for(pinned())  # A pin that cannot be kept is refused before anything changes.
        plan = cls(skip_padding, precision, _names={module: name for name, module in model.named_modules()})
        plan._visit(model, None)
        return plan

    def _visit(self, module: nn.Module, scope: _Scope | None) -> None:
        if module in self._seen:
            return
        self._seen.add(module)
        if not isinstance(module, PreTrainedModel):
            self._visit_inside(module, scope)
            return
        config = module.config
        listed = row_of(config.model_type)
        is_same_type = scope is not None and scope.config.model_type == config.model_type
        try:
            row = listed or (scope.row if scope is not None and is_same_type else guess_row(module))
        except ReloomError as error:
            if scope is None:
                raise
            self.left[self._names[module]] = str(error)
            return
        stacks_before = self._stacks
        self._visit_inside(module, _Scope(row, config))
        if row.kind == "encoder" and scope is None and self._stacks == stacks_before:
            raise ReloomError(
                f"cannot fuse this {type(module).__name__}: a {config.model_type!r} model keeps its layers"
                f" in a {some(row.stacks)}, and it has none"
            )
        if self._stacks > stacks_before and ShortcutForward.suits(module):
            self.overrides[self._names[module]] = ShortcutForward(module)
        elif self._stacks > stacks_before and self.skip_padding is None and ClassifierForward.suits(module):
            self.overrides[self._names[module]] = ClassifierForward(module)

    def _visit_inside(self, module: nn.Module, scope: _Scope | None) -> None:
        name = self._names[module]
        if self.skip_padding is None and EncodeCall.suits(module):
            self.overrides[name] = EncodeCall(module)
        if scope is not None:
            classes = [kind.__name__ for kind in type(module).__mro__]
            precision = self.precision if scope.in_layer else None  # heads and poolers keep their own
            if shape := next((scope.row.stacks[each] for each in classes if each in scope.row.stacks), None):
                self._add_stack(module, for_config(shape, scope.config), scope)
            elif isinstance(module, nn.ModuleList):
                scope = replace(scope, in_layer=True)
            elif override := fast_operator(module, precision) or sdpa_attention(module):
                self.overrides[name] = override
            elif has_foreign_forward(module):
                self.left[name] = "its `forward` has been replaced"
            elif "Linear" in "".join(classes):
                self.left[name] = f"its class is {classes[0]}, not Linear"
        for child_name, child in module.named_children():
            if scope is not None and child_name in scope.row.excluded:
                self.left[self._names[child]] = scope.row.excluded[child_name]
            else:
                self._visit(child, scope)

    def _add_stack(self, stack: nn.Module, shape: Shape, scope: _Scope) -> None:
        self._stacks += 1
        name = self._names[stack]
        try:
            layers = list(dict.fromkeys(layers_of(stack, shape)))
        except AttributeError as error:
            raise ReloomError(f"cannot fuse {name or 'the model'}: {error}") from None
        if any(getattr(layer, "is_decoder", False) for layer in layers):
            return
        if any(getattr(layer, "adapter_layer", None) is not None for layer in layers):
            self.left[name] = "its layers hold adapters, so only their linears are fused"
            return
        probed = set()
        for layer in layers:
            try:
                forward = LayerForward(layer, shape, scope.config, self.skip_padding, self.precision)
                if type(layer) not in probed and not shape.guessed:  # guessing has tried them all
                    check_against_stock(forward)
                    probed.add(type(layer))
            except ReloomError as error:
                raise ReloomError(f"cannot fuse {self._names[layer]}: {error}") from None
            self.overrides[self._names[layer]] = forward
            # For a call that such a layer cannot take, its stock code runs with fast operators.
            self._seen.update([layer] if shape.is_modern else layer.modules())
            for child in layer.children():
                self._visit(child, replace(scope, in_layer=not forward.block.is_sensitive))
        if layers and StackForward.suits(stack, shape):
            self.overrides[name] = StackForward(stack, shape, scope.config)
