"""The shape of a learning rate's schedule, counted in steps, in no framework's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# Each gives what is left of the way from the floor to the peak, by the share of the decay that has passed.
DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "minus_sqrt": lambda passed: 1 - math.sqrt(passed),
}
CONSTANT, INVERSE_ROOT = "constant", "inverse-square-root"


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The rate rises in a line from zero, stays at its peak, and then decays."""

    style: str
    warmup: int = 0
    decay_from: int = 0
    decay_to: int = 0  # The inverse square root has no end if this is zero.
    floor: float = 0.0  # as a share of the peak

    def share(self, step: int) -> float:
        """Gives the share of the peak that is used once `step` steps have been taken."""
        if step < self.warmup:
            return step / self.warmup
        if self.style == CONSTANT or step <= self.decay_from:
            return 1.0
        if self.decay_to and step > self.decay_to:
            return self.floor
        if self.style == INVERSE_ROOT:
            return max(self.floor, math.sqrt(max(self.warmup, 1) / step))
        passed = (step - self.decay_from) / max(1, self.decay_to - self.decay_from)
        return self.floor + (1 - self.floor) * DECAYS[self.style](passed)

    def __str__(self) -> str:
        start = f"rises for {self.warmup:,} steps and " if self.warmup else ""
        if self.style == CONSTANT:
            return f"{start}stays at its peak"
        end = f" to {self.floor:g} of its peak at step {self.decay_to:,}" if self.decay_to else ""
        return f"{start}decays ({self.style}) from step {self.decay_from:,}{end}"
