"""Copies and pickles of a fused model hold only its options, so reloom's classes are free to change."""

import copyreg
import threading
from contextlib import suppress
from typing import Any

from torch import nn

from reloom.errors import ReloomError
from reloom.fusion.bert_shortcut import ShortcutForward
from reloom.fusion.decoder_attention import SDPA_FORWARDS, sdpa_attention
from reloom.fusion.fast_operators import LinearForward, RmsNormForward, TanhGeluForward, fast_operator
from reloom.fusion.layer_shapes import Shape, for_config
from reloom.fusion.layers import LayerForward, StackForward
from reloom.fusion.model_types import row_of
from reloom.fusion.override import Override, remove_override
from reloom.fusion.padding import ClassifierForward
from reloom.fusion.sentence_encode import EncodeCall
from reloom.fusion.unlisted import guess_shape
from reloom.kernels.private import is_being_transformed

_WITHOUT_OPTIONS: dict[str, type[Override]] = {
    "model": ShortcutForward,
    "classifier": ClassifierForward,
    "encode": EncodeCall,
}
_lock = threading.RLock()


class FusedForward(Override):
    """Stands for a fused module's `forward` in a copy or a pickle, and fuses the module again on first use.

    It has to wait, because the module is still empty while it is being loaded. Users store its arguments, so
    every later release must understand them.
    """

    __module__ = "reloom.nn"
    _built: Override | None

    def __init__(self, module: nn.Module, role: str, options: dict[str, Any]) -> None:
        super().__init__(module)
        self.role, self.options = role, options
        self.method = "encode" if role == "encode" else "forward"
        self.install()

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.module, self.role, self.options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        built = None if is_being_transformed() else self.ready()
        return (built or self.stock)(*args, **kwargs)

    def ready(self) -> Override | None:
        with _lock:
            if "_built" not in vars(self):
                self._built = None
                with suppress(ReloomError):  # A module that was changed after fusing keeps its stock code.
                    self._built = _build(self.module, self.role, self.options)
                if vars(self.module).get(self.method) is self:
                    self._built.install() if self._built else remove_override(self.module)
            return self._built


def _build(module: nn.Module, role: str, options: dict[str, Any]) -> Override | None:
    config, precision = options.get("config"), options.get("precision")
    if role == "operator":
        return fast_operator(module, precision) or sdpa_attention(module)
    if role in _WITHOUT_OPTIONS:
        return _WITHOUT_OPTIONS[role](module)
    if (shape := _shape_of(module, config)) is None:
        return None
    if role == "stack":
        return StackForward(module, shape, config)
    return LayerForward(module, shape, config, options.get("skip_padding"), precision)


def _shape_of(module: nn.Module, config: Any) -> Shape | None:
    row = row_of(config.model_type)
    if row is None:
        return guess_shape([module], "", config)
    return next((for_config(shape, config) for shape in row.stacks.values()), None)


_ROLES: dict[type[Override], str] = {
    LayerForward: "layer",
    StackForward: "stack",
    **{kind: role for role, kind in _WITHOUT_OPTIONS.items()},
    **dict.fromkeys([LinearForward, RmsNormForward, TanhGeluForward, *SDPA_FORWARDS.values()], "operator"),
}


def _reduce(override: Override) -> tuple[Any, ...]:
    options = {name: vars(override).get(name) for name in ("config", "skip_padding", "precision")}
    return FusedForward, (override.module, _ROLES[type(override)], options)


for _kind in _ROLES:
    copyreg.pickle(_kind, _reduce)
