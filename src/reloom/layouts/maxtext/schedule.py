"""MaxText's schedule of the learning rate, which its flags give in fractions of the whole run."""

import math
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.maxtext.flags import Flags
from reloom.model.schedule import CONSTANT, Schedule

_STYLES = ("linear", "cosine")
_NEVER = 10**9  # MaxText counts steps in 32 bits.
_LEVEL = {"learning_rate_final_fraction": 1.0, "warmup_steps_fraction": 0.0}


def length_of(flags: Flags) -> int:
    return int(
        flags["learning_rate_schedule_steps" if flags["learning_rate_schedule_steps"] > 0 else "steps"]
    )


def schedule_of(flags: Flags) -> Schedule:
    length, floor = length_of(flags), flags["learning_rate_final_fraction"]
    warmup = start = int(length * flags["warmup_steps_fraction"])
    style = flags["lr_schedule_type"]
    if style == "wsd":
        style, start = flags["wsd_decay_style"], length - int(length * flags["wsd_decay_steps_fraction"])
    if style not in _STYLES:
        raise ReloomError(f"reloom does not know the schedule {style:.40} of MaxText.")
    if floor == 1 or start >= length:
        return Schedule(style=CONSTANT, warmup=warmup)
    return Schedule(style=style, warmup=warmup, decay_from=start, decay_to=length - 1, floor=floor)


def rate_at(flags: Flags, step: int) -> float:
    """A run that is longer than its schedule goes on at a rate of zero."""
    has_ended = length_of(flags) <= step and length_of(flags) < flags["steps"]
    return 0.0 if has_ended else float(flags["learning_rate"] * schedule_of(flags).share(step))


def flags_for(schedule: Schedule, step: int) -> dict[str, Any] | None:
    """It gives None for a shape that MaxText lacks."""
    if schedule.style == CONSTANT and step >= schedule.warmup:
        return dict(_LEVEL)
    if schedule.style == CONSTANT:
        schedule = replace(schedule, style="cosine", decay_from=schedule.warmup, decay_to=_NEVER, floor=1.0)
    length = schedule.decay_to + 1
    if schedule.style not in _STYLES or step >= length:
        return None

    flags = {"learning_rate_schedule_steps": length, "learning_rate_final_fraction": schedule.floor}
    flags |= {"warmup_steps_fraction": _fraction(schedule.warmup, length)}
    if schedule.style == "cosine" and schedule.decay_from == schedule.warmup:
        return {**flags, "lr_schedule_type": "cosine"}
    decay = {
        "wsd_decay_style": schedule.style,
        "wsd_decay_steps_fraction": _fraction(length - schedule.decay_from, length),
    }
    return {**flags, "lr_schedule_type": "wsd", **decay}


def _fraction(steps: int, length: int) -> float:
    """MaxText multiplies it by the length and rounds down, so it must not be short by its last bit."""
    return steps / length if int(length * (steps / length)) == steps else math.nextafter(steps / length, 1)
