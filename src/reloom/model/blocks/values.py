"""The values that several kinds of block hold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from reloom.model.blocks.base import Slot, Value


@dataclass(frozen=True, kw_only=True)
class Norm(Value):
    kind: Literal["layer", "rms"]
    eps: float
    place: Literal["pre", "post"] = "pre"  # pre-norm towers end in one more norm

    def slots(self, name: str, size: int) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", (size,), is_norm_scale=True)
        if self.kind == "layer":
            yield Slot(f"{name}.bias", (size,))


@dataclass(frozen=True, kw_only=True)
class Rope(Value):
    theta: float = 0.0  # 0 where nothing is rotated
    scaling: Mapping[str, Any] | None = None  # in Hugging Face's keys
    fraction: float = field(default=1.0, metadata={"setting": "rotary_fraction"})
    interleaved: bool = False  # neighbours are rotated together, and not the two halves of a head


@dataclass(frozen=True, kw_only=True)
class Activation(Value):
    kind: str  # by Hugging Face's name: `gelu` is the exact form, `gelu_new` the tanh form
    limit: float = 0.0  # a gate is clamped to at most this, and what it multiplies to within this of zero
    offset: float = 0.0  # added to what a gate multiplies
