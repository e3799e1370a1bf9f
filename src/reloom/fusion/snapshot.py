"""Tells whether a program that was built from some modules still describes them.

Describing takes a fifth of a short call. Checking takes far less: the modules are checked in one native call, and
each loop over the tensors runs inside `map`.
"""

import operator
import weakref
from collections.abc import Iterable
from itertools import compress
from typing import Any

from torch import Tensor, nn

from reloom.kernels.operands import Operands
from reloom.kernels.private import CHILDREN, HOOKS, PARAMETERS, PRE_HOOKS, address_of
from reloom.kernels.watch_list import WatchList
from reloom.kernels.weight_changes import Audit

_ALWAYS = ("training", "forward")
_SETTINGS = ("eps", "variance_epsilon", "normalized_shape", "scaling", "scale", "rotary_value", "max_norm")
_FACTS = (address_of, Tensor.stride, operator.attrgetter("shape"), operator.attrgetter("dtype"))


class Snapshot:
    """It holds no tensor, so a weight that is moved or replaced is freed as usual."""

    def __init__(self, modules: Iterable[nn.Module], operands: Operands) -> None:
        self.watched, slots = WatchList(operands.library), []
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
            for name, value in state[PARAMETERS].items():
                if value is None:
                    self.watched.entry(state[PARAMETERS], name)
                else:
                    slots.append((state[PARAMETERS], name))
        self.slots = tuple(zip(*slots, strict=True))

        tensors, copied = self._parameters(), {id(weight) for weight, _ in operands.copied}
        self.is_copied = [id(tensor) in copied for tensor in tensors]
        self.copies = [weakref.ref(copy) for _, copy in operands.copied]
        self.audit = Audit([copy.record for _, copy in operands.copied])
        self.types, self.facts = list(map(type, tensors)), _facts(tensors)

    def memory(self) -> object | None:
        """Gives what keeps the program's memory alive during a call, or None if anything has changed."""
        tensors = self._parameters()
        if not self.watched.holds() or list(map(type, tensors)) != self.types:
            return None
        storages, copies = list(map(Tensor.untyped_storage, tensors)), list(map(operator.call, self.copies))
        if _facts(tensors) != self.facts or None in copies:
            return None
        return (storages, copies) if self.audit.passes(list(compress(tensors, self.is_copied))) else None

    def _parameters(self) -> list[Any]:
        return list(map(dict.get, *self.slots))


def _facts(tensors: list[Tensor]) -> list[list[Any]]:
    return [list(map(fact, tensors)) for fact in _FACTS]
