"""How `from_pretrained` joins, splits and turns stored tensors, as when it fuses experts, and the way back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from reloom.families.catalogue.blueprint import Sides
from reloom.families.catalogue.renaming import Renaming
from reloom.tensor.lazy import Tensor, concat, stack
from reloom.tensor.weaving import unweave, weave

Parts = list[list[Tensor]]  # the tensors of each pattern
Undo = Callable[[Parts], Parts]
_KEEP_SHAPES = {"PermuteForRope"}  # reloom knows what this does to shapes, but not to values.
_FOLLOWED = {"MergeModulelist", "Concatenate", "Chunk", "Split", "Transpose", "Interleave"}


@dataclass
class Group:
    """Stored tensors from which transformers makes others."""

    renaming: Renaming
    shapes: Mapping[str, Sides]  # of those that it makes
    sources: dict[int, list[str]] = field(default_factory=dict)  # by their pattern

    @property
    def stored(self) -> list[str]:
        return [name for _, names in sorted(self.sources.items()) for name in names]

    @property
    def knows_values(self) -> bool:
        return all(name in _FOLLOWED for name, _ in self.renaming.operations)

    @property
    def knows_shapes(self) -> bool:
        return all(name in _FOLLOWED | _KEEP_SHAPES for name, _ in self.renaming.operations)

    def rearranged(
        self, tensors: Mapping[str, Tensor]
    ) -> tuple[dict[str, Tensor], Callable[[Mapping[str, Tensor]], dict[str, Tensor]]]:
        """Also gives the function that turns such tensors back. It raises ValueError if the parts do not fit."""
        parts, undoings = [[tensors[n] for n in names] for _, names in sorted(self.sources.items())], []
        for name, arguments in self.renaming.operations:
            parts, undo = self._step(name, arguments, parts)
            undoings.append(undo)

        def back(made: Mapping[str, Tensor]) -> dict[str, Tensor]:
            parts = [[made[name]] for name in self.shapes]
            for undo in reversed(undoings):
                parts = undo(parts)
            return dict(zip(self.stored, _flat(parts), strict=True))

        return dict(zip(self.shapes, _flat(parts), strict=True)), back

    def _step(self, name: str, arguments: Any, parts: Parts) -> tuple[Parts, Undo]:
        tensors = _flat(parts)
        first, wanted = tensors[0], list(self.shapes.values())
        if not first.shape or len({len(tensor.shape) for tensor in tensors}) > 1:
            raise ValueError
        axis = arguments.get("dim", 0) % len(first.shape)
        if name == "MergeModulelist":
            return [[stack(each)] for each in parts], lambda made: [each[0].unstack() for each in made]
        if name == "Concatenate":

            def apart(made: Parts) -> Parts:
                pieces = iter(made[0][0].split([tensor.shape[axis] for tensor in tensors], axis))
                return [list(islice(pieces, len(each))) for each in parts]

            return [[concat(tensors, axis)]], apart
        if name in ("Chunk", "Split"):
            even = first.shape[axis] // len(wanted)
            sizes = [(shape and name == "Split" and shape[axis]) or even for shape in wanted]
            if sum(sizes) != first.shape[axis]:
                raise ValueError
            return [[piece] for piece in first.split(sizes, axis)], lambda made: [[concat(_flat(made), axis)]]
        if name == "Interleave":
            if first.shape[axis] % 2:
                raise ValueError
            weaves = arguments["inverse"]
            return [[_woven(first, axis, weaves)]], lambda made: [[_woven(made[0][0], axis, not weaves)]]
        if name == "Transpose" and not (arguments["check_dims"] and first.shape == wanted[0]):
            return _turned(parts), _turned
        return parts, lambda made: made


def _flat(parts: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for each in parts for tensor in each]


def _woven(tensor: Tensor, axis: int, weaves: bool) -> Tensor:
    """Makes the two halves of an axis take turns, or else sorts them apart."""
    if axis:
        return stack([_woven(each, axis - 1, weaves) for each in tensor.unstack()])
    half = tensor.shape[0] // 2
    return weave(tensor.chunk(2), half) if weaves else concat(unweave(tensor, [half, half], half))


def _turned(parts: Parts) -> Parts:
    """transformers turns only matrices and stacks of them."""

    def turn(tensor: Tensor) -> Tensor:
        return stack(list(map(turn, tensor.unstack()))) if len(tensor.shape) > 2 else tensor.transpose()

    return [list(map(turn, each)) for each in parts]
