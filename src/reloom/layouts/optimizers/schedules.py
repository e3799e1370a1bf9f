"""The shapes that Trainer, DeepSpeed and torch's schedulers record, and the settings that give each a shape.

A warm-up that is no line from zero can be expressed only once it is over.
"""

from collections.abc import Mapping
from typing import Any

from reloom.containers.inert import Object
from reloom.model.schedule import CONSTANT, INVERSE_ROOT, Schedule
from reloom.model.tokens import mapping
from reloom.tensor.stored import is_count

_WSD_DECAYS = {"linear": "linear", "cosine": "cosine", "1-sqrt": "minus_sqrt"}
_LEAST_WARMUP_OF_DEEPSPEED = 2


def _is_share(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= 1


def _decaying(style: str, warmup: Any, end: Any, floor: Any = 0.0, start: Any = None) -> Schedule | None:
    start = warmup if start is None else start
    if not all(map(is_count, (warmup, start, end))) or not warmup <= start < end or not _is_share(floor):
        return None
    return Schedule(style=style, warmup=warmup, decay_from=start, decay_to=end, floor=float(floor))


def _over(value: Any, peak: Any) -> float | None:
    return value / peak if {type(value), type(peak)} <= {int, float} and peak else None


def of_trainer(args: Mapping[str, Any], end: Any, iteration: int) -> Schedule | None:
    """`args` are the fields of its TrainingArguments, and `end` is the state's `max_steps`."""
    kind, more = args.get("lr_scheduler_type"), dict(mapping(args.get("lr_scheduler_kwargs")))
    kind = kind.args[-1] if isinstance(kind, Object) and kind.args else kind
    warmup = args.get("warmup_steps") or args.get("warmup_ratio") or 0
    if not is_count(end) or type(warmup) not in (int, float) or not 0 <= warmup < 1e18:
        return None
    warmup = int(warmup) if warmup >= 1 else -int(-end * warmup // 1)
    if type(kind) is not str or more.pop("num_cycles", 0.5) != 0.5:
        return None
    match kind.lower():
        case "constant" | "constant_with_warmup" as name:
            return Schedule(style=CONSTANT, warmup=0 if name == "constant" else warmup)
        case "linear" | "cosine" as style:
            return _decaying(style, warmup, end)
        case "cosine_with_min_lr":
            floor = more.get("min_lr_rate", _over(more.get("min_lr"), args.get("learning_rate")))
            return _decaying("cosine", warmup, end, floor)
        case "inverse_sqrt" if warmup and more.get("timescale") in (None, warmup):
            return Schedule(style=INVERSE_ROOT, warmup=warmup, decay_from=warmup)
        case "warmup_stable_decay" if is_count(length := more.get("num_decay_steps")):
            floor, decay = more.get("min_lr_ratio", 0), _WSD_DECAYS.get(str(more.get("decay_type", "cosine")))
            start = warmup + stable if is_count(stable := more.get("num_stable_steps")) else end - length
            is_line = more.get("warmup_type", "linear") == "linear" and not floor
            if decay and (is_line or iteration >= warmup):
                return _decaying(decay, warmup, start + length, floor, start)
    return None


def for_trainer(schedule: Schedule, iteration: int) -> dict[str, Any]:
    """Gives the TrainingArguments, or none if Trainer has no such schedule."""
    args: dict[str, Any] = {"warmup_steps": schedule.warmup}
    if schedule.style == CONSTANT:
        return args | {"lr_scheduler_type": "constant_with_warmup"}
    if schedule.style == INVERSE_ROOT:
        return {} if schedule.floor or not schedule.warmup else args | {"lr_scheduler_type": "inverse_sqrt"}
    args["max_steps"] = schedule.decay_to
    is_plain = schedule.decay_from == schedule.warmup
    if is_plain and schedule.style in ("linear", "cosine") and not schedule.floor:
        return args | {"lr_scheduler_type": schedule.style}
    if is_plain and schedule.style == "cosine":
        more: dict[str, Any] = {"min_lr_rate": schedule.floor}
        return args | {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": more}
    more = {"num_decay_steps": schedule.decay_to - schedule.decay_from, "min_lr_ratio": schedule.floor}
    more["decay_type"] = next(name for name, style in _WSD_DECAYS.items() if style == schedule.style)
    if schedule.floor and iteration < schedule.warmup:
        return {}
    return args | {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": more}


def of_deepspeed(section: Any, iteration: int) -> Schedule | None:
    """It takes the `scheduler` of its config. Its linear decay runs one step late, and its cosine does not."""
    kind, given = mapping(section).get("type"), mapping(mapping(section).get("params"))
    warmup, end = given.get("warmup_num_steps", 1000), given.get("total_num_steps")
    if not is_count(warmup) or iteration <= (warmup := max(warmup, _LEAST_WARMUP_OF_DEEPSPEED)):
        return None
    if kind == "WarmupLR":
        return Schedule(style=CONSTANT, warmup=warmup)
    if kind == "WarmupCosineLR":
        return _decaying("cosine", warmup, end, given.get("cos_min_ratio", 1e-4))
    if kind == "WarmupDecayLR" and is_count(end):
        floor = _over(given.get("warmup_min_lr", 0), given.get("warmup_max_lr", 1e-3))
        return _decaying("linear", warmup + 1, end + 1, floor)
    return None


def for_deepspeed(schedule: Schedule, peak: float, iteration: int) -> dict[str, Any]:
    """Gives the `scheduler` of its config, or nothing if none of its own has this shape from here on."""
    late = int(schedule.style == "linear")
    warmup = _LEAST_WARMUP_OF_DEEPSPEED if schedule.style == CONSTANT else schedule.decay_from - late
    if warmup < _LEAST_WARMUP_OF_DEEPSPEED or iteration <= warmup or iteration < schedule.warmup:
        return {}
    if schedule.style == CONSTANT:
        return {"type": "WarmupLR", "params": {"warmup_num_steps": warmup, "warmup_max_lr": peak}}
    given = {"warmup_num_steps": warmup, "total_num_steps": schedule.decay_to - late}
    if schedule.style == "cosine":
        return {"type": "WarmupCosineLR", "params": given | {"cos_min_ratio": schedule.floor}}
    rates = {"warmup_min_lr": schedule.floor * peak, "warmup_max_lr": peak}
    return {"type": "WarmupDecayLR", "params": given | rates} if late else {}


def of_torch(record: Any, iteration: int) -> Schedule | None:
    """It takes a scheduler's state dict. A LambdaLR's records no shape."""
    start = 0
    match record:
        case {"_milestones": [milestone], "_schedulers": [_, last]} if (
            is_count(milestone) and milestone <= iteration
        ):
            start, record = milestone, last
    match record:
        case {"T_max": length, "eta_min": least, "base_lrs": [peak, *others]} if is_count(length):
            is_even = not least or all(other == peak for other in others)
            return _decaying("cosine", start, start + length, _over(least, peak)) if is_even else None
        case {"start_factor": 1, "end_factor": floor, "total_iters": length} if is_count(length):
            return _decaying("linear", start, start + length, floor)
    return None
