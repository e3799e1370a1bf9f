"""Reuses the description of a chain of layers for as long as nothing that it was read from has changed.

Describing takes a fifth of a short call. Checking takes far less, because `map` keeps its loops out of Python.
"""

import operator
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from reloom.fusion import lowering
from reloom.fusion.layer_call import FusedLayer
from reloom.kernels.operands import Operands
from reloom.kernels.private import PARAMETERS, address_of
from reloom.kernels.weight_changes import Audit

_SETTINGS = ("eps", "variance_epsilon", "normalized_shape", "scaling", "scale", "rotary_value")
_FACTS = (address_of, Tensor.stride, operator.attrgetter("shape"), operator.attrgetter("dtype"))


class _Memory:
    """It holds no tensor, so a weight that is moved or replaced is freed as usual."""

    def __init__(self, layers: Sequence[FusedLayer], operands: Operands) -> None:
        self.described = tuple([lowering.describe(layer.block, operands) for layer in layers])
        self.copies = [weakref.ref(copy) for _, copy in operands.copied]
        self.audit = Audit([copy.record for _, copy in operands.copied])
        states = [
            vars(module)
            for layer in layers
            for module in layer.module.modules()
            if module is not layer.module
        ]
        slots = [(state[PARAMETERS], name) for state in states for name in state[PARAMETERS]]
        self.owners, self.names = zip(*slots, strict=True)
        self.settings = [(state, name) for state in states for name in _SETTINGS if name in state]
        values, copied = self._values(), {id(weight) for weight, _ in operands.copied}
        self.types = list(map(type, values))
        self.is_tensor = [value is not None for value in values]
        self.is_copied = [id(value) in copied for value in values]
        self.facts = self._facts(values)

    def holds(self, operands: Operands) -> bool:
        values, copies = self._values(), list(map(operator.call, self.copies))
        if list(map(type, values)) != self.types:
            return False
        operands.alive += copies, list(map(Tensor.untyped_storage, compress(values, self.is_tensor)))
        return (
            self._facts(values) == self.facts
            and None not in copies
            and self.audit.passes(list(compress(values, self.is_copied)))
        )

    def _values(self) -> list[Any]:
        return list(map(dict.get, self.owners, self.names))

    def _facts(self, values: list[Any]) -> list[object]:
        tensors = list(compress(values, self.is_tensor))
        return [
            *(list(map(fact, tensors)) for fact in _FACTS),
            [state.get(name) for state, name in self.settings],
        ]


# By a chain's first layer, and then by what was asked for.
_memories: "weakref.WeakKeyDictionary[FusedLayer, dict[object, _Memory]]" = weakref.WeakKeyDictionary()


def described(layers: Sequence[FusedLayer], operands: Operands) -> tuple[lowering.Layer, ...]:
    memories = _memories.setdefault(layers[0], {})
    key = operands.dtype, operands.format, operands.adds_pairs, *[layer.block for layer in layers]
    memory = memories.get(key)
    if memory is None or not memory.holds(operands):
        memory = memories[key] = _Memory(layers, operands)
    return memory.described
