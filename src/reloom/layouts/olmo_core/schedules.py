"""OLMo-core's schedulers. They count a step before they set its rate, so each runs one step ahead of torch's."""

import math
from dataclasses import dataclass
from typing import Any

from reloom.layouts.olmo_core.sections import Keys, Section
from reloom.model.schedule import CONSTANT, DECAYS, INVERSE_ROOT, Schedule

_STYLES = {
    "ConstantScheduler": CONSTANT,
    "ConstantWithWarmup": CONSTANT,
    "LinearWithWarmup": "linear",
    "CosWithWarmup": "cosine",
    "InvSqrtWithWarmup": INVERSE_ROOT,
    "WSD": "linear",
}


@dataclass(frozen=True, kw_only=True)
class Scheduler:
    """Its positions are in steps or in tokens, and its floor is a share of the peak or a rate."""

    style: str
    counts_tokens: bool
    warmup: int
    first_rate: float
    decay_from: int
    decay_to: int
    floor_share: float
    floor_rate: float

    def rate(self, peak: float, position: int) -> float:
        if position < self.warmup:
            return self.first_rate + (peak - self.first_rate) * position / self.warmup
        if self.style == CONSTANT or position <= self.decay_from:
            return peak
        if self.style == INVERSE_ROOT:
            left = math.sqrt(self.warmup / position)
        else:
            left = DECAYS[self.style](
                min(1, (position - self.decay_from) / max(1, self.decay_to - self.decay_from))
            )
        floor = peak * self.floor_share + self.floor_rate
        return floor + (peak - floor) * left

    def shape(self, peak: float, iteration: int, per_step: int) -> Schedule | None:
        """Gives the same rates from here on. Being a step ahead, its warm-up is no line from zero."""
        unit = per_step if self.counts_tokens else 1
        marks = (self.warmup, self.decay_from, self.decay_to)
        if self.style == INVERSE_ROOT or not peak or any(mark % unit for mark in marks):
            return None
        warmup, start, end = (mark // unit - 1 for mark in marks)
        if iteration < warmup:
            return None
        if self.style == CONSTANT:
            return Schedule(style=CONSTANT, warmup=max(0, warmup))
        floor = self.floor_share + self.floor_rate / peak
        if not 0 <= start < end:
            return None
        return Schedule(style=self.style, warmup=max(0, warmup), decay_from=start, decay_to=end, floor=floor)


def read(section: Section, max_steps: int, per_step: int) -> Scheduler | None:
    """It is None for a scheduler whose rates reloom cannot work out."""
    if section.class_name not in _STYLES or section.get("lr_field", str, "lr") != "lr":
        return None
    counts_tokens = section.choice("units", {"steps": False, "tokens": True}, "steps")
    end = section.get("t_max", int, max_steps * per_step if counts_tokens else max_steps)

    def length(name: str) -> int:
        stated = section.get(f"{name}_steps", int, round(end * section.get(f"{name}_fraction", float, 0.0)))
        return section.get(name, int, stated)

    is_wsd, warmup = section.class_name == "WSD", length("warmup")
    return Scheduler(
        style=_STYLES[section.class_name],
        counts_tokens=counts_tokens,
        warmup=warmup,
        first_rate=section.get("warmup_min_lr", float, 0.0),
        decay_from=end - length("decay") if is_wsd else warmup,
        decay_to=end,
        floor_share=0.0 if is_wsd else section.get("alpha_f", float, 0.1),
        floor_rate=section.get("decay_min_lr", float, 0.0),
    )


def written(schedule: Schedule | None, iteration: int) -> dict[str, Any] | None:
    """Gives a scheduler that has the same rates from here on, if OLMo-core has one."""
    if schedule is None or iteration < schedule.warmup:
        return None
    if schedule.style == CONSTANT:
        return Keys("optim.scheduler.ConstantScheduler").written()
    name = {"linear": "LinearWithWarmup", "cosine": "CosWithWarmup"}.get(schedule.style)
    if name is None or iteration < schedule.decay_from:  # These have no stretch at the peak.
        return None
    return Keys(f"optim.scheduler.{name}").written(
        warmup=schedule.decay_from + 1, t_max=schedule.decay_to + 1, alpha_f=schedule.floor
    )
