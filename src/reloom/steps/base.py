"""What the steps are asked to make of a model."""

from dataclasses import dataclass, field

from reloom.layouts.base import Layout, Options, Unmerged
from reloom.tensor.dtypes import DType


@dataclass(frozen=True, kw_only=True)
class Target:
    layout: Layout
    options: Options = field(default_factory=Options)
    dtype: DType | None = None
    accept: frozenset[str] = frozenset()
    may_read: bool = True  # A plan that is kept for a live model must not depend on its values.

    @property
    def unmerged(self) -> Unmerged | None:
        """Whoever `--for` names finds an adapter's factors by the names that the base has."""
        return "with its base" if self.layout.adapter and self.options.for_ else self.layout.adapter
