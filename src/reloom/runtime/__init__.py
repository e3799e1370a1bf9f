"""The module names in pickles that reloom 0.1 wrote: of fused models, of `ExpertChoiceMoE` and of results."""

import sys
from importlib import import_module

_FUSION = ("api", "block", "operators", "override", "sdpa", "shapes", "stack", "watch")
_EXPERT_CHOICE = ("arguments", "functional", "layer", "routing")
_HOMES = {
    "fast_linear": "kernels.fast_linear",
    "load_into": "live.load_into",
    "verify": "live.verify",
    "fusion": "fusion",
    "expert_choice": "expert_choice",
    **{f"expert_choice.{name}": f"expert_choice.{name}" for name in _EXPERT_CHOICE},
    **{f"fusion.{name}": f"fusion.{name}" for name in _FUSION},
}

for _old, _new in _HOMES.items():
    sys.modules[f"{__name__}.{_old}"] = import_module(f"reloom.{_new}")
