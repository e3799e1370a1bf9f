"""Tells whether a program that was built from some modules still describes them.

Describing takes a fifth of a short call. Checking takes far less, because the modules and their parameters are checked
in one native call.
"""

import operator
import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from reloom.kernels.operands import Operands, is_plain
from reloom.kernels.private import BUFFERS, CHILDREN, HOOKS, PARAMETERS, PRE_HOOKS, is_unwritten
from reloom.kernels.watch_list import WatchList
from reloom.kernels.weight_changes import Audit

_ALWAYS = ("training", "forward")
_WEIGHTS = frozenset(["weight", "bias", "lambda1"])
_SETTINGS = (
    "eps",
    "variance_epsilon",
    "normalized_shape",
    "scaling",
    "scale",
    "rotary_value",
    "max_norm",
    "act",
)


class Snapshot:
    """It holds no tensor, so a weight that is moved or replaced is freed as usual."""

    def __init__(self, modules: Iterable[nn.Module], operands: Operands) -> None:
        self.watched = WatchList(operands.library)
        copies = {id(weight): copy for weight, copy in operands.copied}
        needed: list[object] = [*copies.values()]
        self.copied: list[tuple[dict[str, Tensor], str]] = []
        for module in modules:
            state = vars(module)
            self.watched.type_of(module)
            for name in (*_ALWAYS, *filter(state.__contains__, _SETTINGS)):
                self.watched.entry(state, name)
            for name in HOOKS, PRE_HOOKS:
                self.watched.size(state[name])
            if children := state[CHILDREN]:
                self.watched.size(children)
            for name in children:
                self.watched.entry(children, name)
            # FSDP, for one, keeps a weight outside the parameters. Such a module is described on every call.
            self.watched.is_sound &= _WEIGHTS.isdisjoint([*state, *state[BUFFERS]])
            for name, value in state[PARAMETERS].items():
                if value is None or not is_plain(value):
                    self.watched.entry(state[PARAMETERS], name)
                    continue
                self.watched.tensor(state[PARAMETERS], name, with_mark=id(value) in copies)
                needed.append(value.untyped_storage())
                if id(value) in copies:
                    self.copied.append((state[PARAMETERS], name))
        # The records come after the marks, so that no thread pairs an old record with a new mark.
        for weight, copy in operands.copied:
            self.watched.entry(vars(copy.record), "stripes")
            self.watched.is_sound &= copy.record.stripes is not None and is_unwritten(weight)
        self.needed = list(map(weakref.ref, needed))
        self.audit = Audit([copy.record for _, copy in operands.copied])

    def memory(self) -> object | None:
        """Gives what keeps the program's memory alive during a call, or None if anything has changed."""
        alive = list(map(operator.call, self.needed))
        if None in alive or not self.watched.holds():
            return None
        return alive if self.audit.next_stripe_passes(holder[name] for holder, name in self.copied) else None
