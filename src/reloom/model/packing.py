"""How roles lie in one native tensor. No value is changed, so any tensors of the roles' shapes can be packed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from reloom.errors import ReloomError, some
from reloom.model.blocks.base import Slot
from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import Tensor, Zeros, concat, stack
from reloom.tensor.weaving import paired, unweave, weave


class Pack:
    """The rows of several roles in one tensor. Roles that the model lacks are left out.

    With no `per`, all rows of the first role come first. Otherwise the roles take turns: each gives its rows of the
    first group, head or row, then of the second.
    """

    def __init__(self, *roles: str, per: Literal["group", "head", "row"] | None = None) -> None:
        self.roles, self.per = roles, per

    def turns(self, first: Slot) -> int:
        return 1 if self.per is None else first.shape[0] if self.per == "row" else first.axes[self.per]


@dataclass(frozen=True)
class Rule:
    """One native name and the roles that it holds. `{}` stands for a layer's or expert's number.

    A rule names a module and covers its weight and its bias, whose native names end in `suffixes`.
    If the role itself ends in `.weight` or `.bias`, the rule covers that tensor alone, under exactly `name`.
    If it ends in a dot, the rule covers each role that begins so and has no other rule, and keeps the rest of it.
    """

    name: str
    role: str | Pack
    transposed: bool = False  # the weight is stored [in, out]
    swapped: bool = False  # the two halves of the weight's inputs have changed places
    paired: bool = False  # in its first two roles, a query and a key, the two halves of each head take turns
    as_row: bool = False  # a vector is stored as a matrix of one row
    unpadded: bool = False  # it lacks the rows that the model never reads
    first_layer: int = 0  # the layer that has the number 0 in `name`
    stacked: bool = False  # all experts lie in one tensor, along a new first axis
    joined: bool = False  # the numbered parts of a table lie end to end in one tensor
    suffixes: tuple[str, str] = (".weight", ".bias")
    also: tuple[str, ...] = ()  # other spellings of `name`, which are read and never written
    if_gated: bool = False  # holds only for a model with a gated MLP, where it overrides an earlier rule
    cut: Any = None  # how the layout cuts the tensor between ranks
    state_of: str = (
        ""  # a module with no tensor of its own, whose state the layout saves along with this tensor
    )

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.role,) if isinstance(self.role, str) else self.role.roles


@dataclass(slots=True)
class Binding:
    """A rule applied to one native tensor of one model."""

    rule: Rule
    numbers: tuple[int, ...]  # for the rule's name
    suffix: str
    roles: Sequence[str]  # in order; if they are stacked, all of one expert and then all of the next
    slots: Sequence[Slot]  # of the roles, or of one expert's
    turns: int = 1
    layer: int | None = None

    @property
    def name(self) -> str:
        return self._numbered(self.rule.name)

    @property
    def spellings(self) -> list[str]:
        return [self.name, *map(self._numbered, self.rule.also)]

    def _numbered(self, name: str) -> str:
        first = self.rule.first_layer
        return (name.format(self.numbers[0] - first) if first else name.format(*self.numbers)) + self.suffix

    @property
    def used_roles(self) -> Sequence[str]:
        if not self.slots[-1].unused:  # those come last
            return self.roles
        return [role for role, slot in zip(self.roles, self.slots, strict=True) if not slot.unused]

    @property
    def expert(self) -> int | None:
        return None if self.rule.stacked else self.slots[0].expert

    @property
    def shape(self) -> Shape:
        shape = self.slots[0].shape
        if self.rule.unpadded:
            shape = (self.slots[0].used_rows, *shape[1:])
        if len(self.slots) > 1:
            shape = (sum(slot.shape[0] for slot in self.slots), *shape[1:])
        shape = shape[::-1] if self.rule.transposed else (1, *shape) if self.rule.as_row else shape
        return (len(self.roles) // len(self.slots), *shape) if self.rule.stacked else shape

    def parts(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Gives the tensor of each role, and zeros for one that is unused."""
        used = self.used_roles
        parts = self._paired([tensors[role] for role in used], into_pairs=True)
        if any(part.dtype != parts[0].dtype for part in parts[1:]):
            found = some(f"{role} is {tensors[role].dtype.name}" for role in used)
            raise ReloomError(f"{self.name} holds one dtype, but {found}. Choose one with --dtype.")
        if used is self.roles:
            return parts
        dtype = (parts[0] if parts else next(iter(tensors.values()))).dtype
        pairs = zip(self.roles, self.slots, strict=True)
        return [Zeros(slot.shape, dtype) if slot.unused else tensors[role] for role, slot in pairs]

    def pack(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if self.rule.unpadded:
            return tensors[self.roles[0]].narrow(0, 0, self.shape[0])
        if len(self.roles) == 1 and not self.rule.stacked:
            return self._oriented(self.parts(tensors)[0] if self.slots[0].unused else tensors[self.roles[0]])
        parts, each = self.parts(tensors), len(self.slots)
        packed = [self._oriented(weave(parts[n : n + each], self.turns)) for n in range(0, len(parts), each)]
        return stack(packed) if self.rule.stacked else packed[0]

    def unpack(self, native: Tensor) -> dict[str, Tensor]:
        if self.rule.unpadded:
            return {self.roles[0]: native.pad_rows(self.slots[0].shape[0])}
        if len(self.roles) == 1 and not self.rule.stacked:
            return {} if self.slots[0].unused else {self.roles[0]: self._oriented(native)}
        rows = [slot.shape[0] for slot in self.slots]
        packed = native.unstack() if self.rule.stacked else [native]
        parts = [part for tensor in packed for part in unweave(self._oriented(tensor), rows, self.turns)]
        by_role = dict(zip(self.roles, self._paired(parts, into_pairs=False), strict=True))
        return {role: by_role[role] for role in self.used_roles}

    def _paired(self, parts: list[Tensor], *, into_pairs: bool) -> list[Tensor]:
        if not self.rule.paired:
            return parts
        heads = self.slots[0].axes["head"]
        return [*(paired(part, heads, into_pairs=into_pairs) for part in parts[:2]), *parts[2:]]

    def _oriented(self, tensor: Tensor) -> Tensor:
        """Turns the role's form into the native one, or back."""
        if self.rule.swapped:
            return concat(tensor.chunk(2, 1)[::-1], 1)
        if self.rule.as_row:
            return tensor.reshape(tensor.shape[1:] or (1, *tensor.shape))
        return tensor.transpose() if self.rule.transposed and len(tensor.shape) == 2 else tensor
