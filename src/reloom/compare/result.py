"""What `reloom.diff` returns."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from reloom.compare.causes import Cause
from reloom.compare.drift import Drift
from reloom.compare.files import FileDifference
from reloom.compare.sides import Side
from reloom.families.setting_differences import SettingDifference
from reloom.tensor.boxes import Shape


@dataclass(frozen=True, kw_only=True)
class TensorDifference:
    """Each pair is A's, then B's. Where the shapes differ, no values are measured."""

    name: str  # the role, or Hugging Face's name if either model has no table
    stored_as: tuple[tuple[str, ...], tuple[str, ...]]
    shapes: tuple[Shape, Shape]
    dtypes: tuple[str, str]
    count: int | None = None  # of values beyond the tolerance
    largest_error: float | None = None  # between finite values
    first_position: Shape | None = None
    first_values: tuple[float, float] | None = None
    cause: Cause | None = None


@dataclass(frozen=True, kw_only=True)
class Diff:
    a: Side
    b: Side
    atol: float
    rtol: float
    compared: int  # tensors that both sides have
    checks: int  # checksums and redundant copies verified
    largest_error: float  # between any two finite values, within the tolerance or not
    settings: list[SettingDifference]
    tensors: list[TensorDifference]
    only_in_a: list[str]
    only_in_b: list[str]
    other_dtype: int  # tensors that are stored in different dtypes, which alone is no difference
    damage: list[str]  # wrong checksums and unequal copies
    warnings: list[str]
    # `equal` does not count these, which are the tokenizer and such.
    files: list[FileDifference] = field(default_factory=list)
    drift: Drift | None = None  # if it was asked for

    @property
    def equal(self) -> bool:
        arithmetic = any(setting.arithmetic for setting in self.settings)
        return not (arithmetic or self.tensors or self.only_in_a or self.only_in_b or self.damage)

    def __bool__(self) -> bool:
        raise TypeError("A Diff has no truth value; ask for its `equal`.")

    def __repr__(self) -> str:
        return f"<Diff {'equal' if self.equal else 'different'}: {len(self.tensors)} of {self.compared} tensors differ>"

    def as_dict(self) -> dict[str, Any]:
        return {"equal": self.equal} | as_json(asdict(self))


def as_json(content: Mapping[str, Any]) -> dict[str, Any]:
    """NaN and infinities become text, since JSON has no such numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return as_json(value)
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return {key: plain(value) for key, value in content.items()}
