"""Tells whether a program that was built from some modules still describes them.

Describing takes a fifth of a short call. Checking takes far less, because each of its loops runs inside `map`.
"""

import operator
import weakref
from collections.abc import Iterable
from itertools import compress
from typing import Any

from torch import Tensor, nn

from reloom.kernels.operands import Operands
from reloom.kernels.private import CHILDREN, HOOKS, PARAMETERS, PRE_HOOKS, address_of
from reloom.kernels.weight_changes import Audit

_ALWAYS = ("training", "forward")
_SETTINGS = ("eps", "variance_epsilon", "normalized_shape", "scaling", "scale", "rotary_value", "max_norm")
_FACTS = (address_of, Tensor.stride, operator.attrgetter("shape"), operator.attrgetter("dtype"))


class Snapshot:
    """It holds no tensor, so a weight that is moved or replaced is freed as usual."""

    def __init__(self, modules: Iterable[nn.Module], operands: Operands) -> None:
        self.modules = list(modules)
        states = list(map(vars, self.modules))
        settings = [(state, name) for state in states for name in _SETTINGS if name in state]
        settings += [(state, name) for state in states for name in _ALWAYS]
        self.settings = tuple(zip(*settings, strict=True))
        self.hooks = [state[name] for state in states for name in (HOOKS, PRE_HOOKS)]
        self.children = [state[CHILDREN] for state in states if state[CHILDREN]]
        self.old_children = list(map(dict.copy, self.children))
        slots = [(state[PARAMETERS], name) for state in states for name in state[PARAMETERS]]
        self.slots = tuple(zip(*slots, strict=True))

        values, copied = self._parameters(), {id(weight) for weight, _ in operands.copied}
        self.is_tensor = [value is not None for value in values]
        self.is_copied = [id(value) in copied for value in values]
        self.copies = [weakref.ref(copy) for _, copy in operands.copied]
        self.audit = Audit([copy.record for _, copy in operands.copied])
        self.structure, self.facts = self._structure(values), _facts(list(compress(values, self.is_tensor)))

    def memory(self) -> object | None:
        """Gives what keeps the program's memory alive during a call, or None if anything has changed."""
        values = self._parameters()
        if self._structure(values) != self.structure or self.children != self.old_children:
            return None
        tensors, copies = list(compress(values, self.is_tensor)), list(map(operator.call, self.copies))
        storages = list(map(Tensor.untyped_storage, tensors))
        if _facts(tensors) != self.facts or None in copies:
            return None
        return (storages, copies) if self.audit.passes(list(compress(values, self.is_copied))) else None

    def _parameters(self) -> list[Any]:
        return list(map(dict.get, *self.slots))

    def _structure(self, values: list[Any]) -> list[object]:
        return [*map(type, self.modules + values), *map(len, self.hooks), *map(dict.get, *self.settings)]


def _facts(tensors: list[Tensor]) -> list[list[Any]]:
    return [list(map(fact, tensors)) for fact in _FACTS]
