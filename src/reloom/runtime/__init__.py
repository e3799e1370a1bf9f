"""The migration for models that reloom 0.1 pickled, which name its private modules and classes.

Early pickles name modules under this package, and later ones modules under `fusion`, which imports this.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_FUSION = ("block", "operators", "sdpa", "shapes", "shortcut", "stack", "watch")
_MOE = ("functional", "layer", "routing")
_GONE = [
    *(f"{package}.{name}" for package in ("fusion", "runtime.fusion") for name in _FUSION),
    *(f"runtime.expert_choice.{name}" for name in _MOE),
    *("runtime.fusion", "runtime.expert_choice"),
    *("runtime.fusion.api", "runtime.fast_linear", "kernels.native.linears"),
]
_MOVED = {
    **dict.fromkeys(["ExpertChoiceMoE", "Routing", "expert_choice_moe"], "reloom.nn"),
    **dict.fromkeys(
        ["FusionReport", "Verdict", "can_fuse", "fuse", "fusion_report", "unfuse"], "reloom.fusion.api"
    ),
}
_OPERATORS = "LinearForward RmsNormForward TanhGeluForward _Bark _Bloom _Fsmt _GptNeo _ProphetNet"
_ROLES = {"LayerForward": "layer", "StackForward": "stack", "ShortcutForward": "model"}
_ROLES |= dict.fromkeys(_OPERATORS.split(), "operator")
_WITHOUT_WEIGHTS = ("Block", "FastLinear", "NativeLinear", "Shape", "Watch", "_Product")


class _Old:
    """Becomes today's `FusedForward` if it has a role. The rest is dropped with whatever held it."""

    role: str | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if role := self.role:
            options = {name: state.get(name) for name in ("config", "precision")}
            # A stored True may have been the old default, whose zeros ordinary code reads.
            options["skip_padding"] = False if state.get("skip_padding") is False else None
            self.__class__ = current = import_module("reloom.nn").FusedForward
            current.__init__(self, state["module"], role, options)


def _find(name: str) -> object:
    if name in _MOVED:
        return getattr(import_module(_MOVED[name]), name)
    if name in _ROLES or name in _WITHOUT_WEIGHTS:
        return type(name, (_Old,), {"role": _ROLES.get(name)})
    raise AttributeError(name)


for _name in _GONE:
    sys.modules[f"reloom.{_name}"] = _module = ModuleType(f"reloom.{_name}")
    vars(_module)["__getattr__"] = _find
