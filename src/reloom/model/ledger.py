"""The account of a conversion: every source tensor is placed, or dropped for a named reason."""

from collections.abc import Collection, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from reloom.errors import Misfit, ReloomError, some
from reloom.model.remarks import Remarks
from reloom.tensor.checks import Check, Duplicate
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import MAX_NAME_LENGTH

MAX_TENSORS = 1_000_000


def matching_glob(name: str, globs: Iterable[str]) -> str | None:
    return next((glob for glob in globs if name == glob or fnmatchcase(name, glob)), None)


@dataclass
class Ledger:
    """Holds the source tensors that have no place yet, and tells `remarks` of each that it drops."""

    remarks: Remarks = field(default_factory=Remarks)
    drop_globs: tuple[str, ...] = ()
    spare_globs: tuple[str, ...] = ()  # like `drop_globs`, but they need not match
    dropped_roles: Mapping[str, str] = field(default_factory=dict)  # stored names, with a glob of their roles
    pick: str | None = None  # The reader that finds several sets of weights takes it.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # run by every conversion
    thorough_checks: list[Check] = field(default_factory=list)  # run by `--check` and `diff` too
    _origins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    _used_globs: dict[str, bool] = field(default_factory=dict)  # whether it matched a stored name

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def admits(self, name: str, is_stored: bool = True) -> bool:
        """It is false, and the drop is recorded, for a name that `--drop` matches.

        A glob that matches a stored name is not held against the names that reading gives to what it left.
        """
        for glob in (*self.drop_globs, *self.spare_globs):
            matches = matching_glob(name, [glob]) is not None or self.dropped_roles.get(name) == glob
            if matches and (is_stored or not self._used_globs.get(glob)):
                self._used_globs[glob] = is_stored
                self.remarks.dropped[name] = f"--drop {glob}"
                return False
        return True

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        self._add(tensors, are_stored=True)

    def _add(self, tensors: Mapping[str, Tensor], are_stored: bool) -> None:
        if len(self.tensors) + len(tensors) > MAX_TENSORS:
            raise ReloomError(f"The checkpoint is past the limit of {MAX_TENSORS:,} tensors.")
        for name, tensor in tensors.items():
            if len(name) > MAX_NAME_LENGTH:
                raise ReloomError(f"{name:.80}... is past the limit of {MAX_NAME_LENGTH:,} characters.")
            if name in self.tensors:
                raise ReloomError(f"The checkpoint holds the tensor {name} twice.")
            if self.admits(name, are_stored):
                self.tensors[name] = tensor

    def take(self, name: str) -> Tensor:
        return self.tensors.pop(name)

    def origin(self, name: str) -> tuple[str, ...]:
        return self._origins.get(name, (name,))

    def replace(self, old: Iterable[str], new: Mapping[str, Tensor]) -> None:
        """Puts tensors that are made from others in their place."""
        names = list(old)
        origin = tuple(stored for name in names for stored in self.origin(name))
        for name in names:
            del self.tensors[name]
        self._add(new, are_stored=False)
        self._origins |= dict.fromkeys(new, origin)

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives each tensor the name that `names` has for it, all at once."""
        self._origins |= {new: self.origin(old) for old, new in names.items() if old != new}
        self.tensors = {names[name]: tensor for name, tensor in self.tensors.items()}

    def drop(self, name: str, reason: str) -> None:
        self.tensors.pop(name, None)
        self.remarks.dropped[name] = reason

    def drop_matching(self, glob: str, reason: str) -> None:
        literal = max(glob.split("*"), key=len)  # a quick sieve, for a hundred thousand names
        for name in [name for name in self.tensors if literal in name and fnmatchcase(name, glob)]:
            self.drop(name, reason)

    def drop_duplicate(self, name: str, original_name: str, original: Tensor) -> None:
        """Drops a tensor that should repeat another. Converting verifies that it does."""
        complaint = (
            f"{name} should be a copy of {original_name}, but their values differ, and the model has one "
            "place for both. Choose which to lose with --drop."
        )
        self.checks.append(Duplicate(self.take(name), original, complaint))
        self.remarks.dropped[name] = "a copy of a tensor that is kept"

    def copy(self) -> "Ledger":
        """Gives a ledger on which a reading can be tried."""
        trial = copy(self)
        vars(trial).update(
            {name: copy(value) for name, value in vars(self).items()}, remarks=self.remarks.copy()
        )
        return trial

    def restore(self, earlier: "Ledger") -> None:
        """Undoes all since `earlier` was copied. Others hold the same lists and remarks, so those are kept."""
        self.tensors, self._origins, self.checks[:] = earlier.tensors, earlier._origins, earlier.checks
        vars(self.remarks).update(vars(earlier.remarks))

    def picked(self, names: Collection[str], what: str) -> str | None:
        """Gives the one of `names` that `--pick` chose, if it was given."""
        name, self.pick = self.pick, None
        if name is not None and name not in names:
            raise ReloomError(f"--pick {name} is none of the {what}: {some(sorted(names))}.", code="usage")
        return name

    def require_empty(self) -> None:
        if self.tensors:
            raise Misfit(
                f"No rule places {len(self.tensors)} of the checkpoint's tensors: {some(self.tensors)}.\n"
                "Converting would lose them. If that is what you want, name them with --drop GLOB."
            )

    def unused_globs(self) -> list[str]:
        return [glob for glob in (*self.drop_globs, *self.spare_globs) if glob not in self._used_globs]

    def close(self) -> None:
        self.require_empty()
        if self.pick is not None:
            raise ReloomError(
                f"--pick {self.pick} has nothing to choose: there is one set of weights.", code="usage"
            )
        if unused := [glob for glob in self.drop_globs if glob not in self._used_globs]:
            raise ReloomError(
                f"--drop {some(unused)} matches no tensor. `reloom inspect --tensors` lists them."
            )
