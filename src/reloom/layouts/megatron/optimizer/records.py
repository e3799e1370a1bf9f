"""What Megatron records beside the moments: parameter groups, the step, the schedule and the samples consumed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.optimizers import adam
from reloom.model.config import Config, setting
from reloom.model.model import Model
from reloom.model.training import MOMENTS, Training
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count

MASTER = "param"
KINDS = (MASTER, *MOMENTS)
SCHEDULE = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style")
SCHEDULE_OF_DECAY = ("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style")
# Of the schedule too, but found only in `args`.
SCHEDULE_ARGS = ("lr_warmup_init", "lr_wsd_decay_style", "lr_wsd_decay_iters", "lr_wsd_decay_samples")

_MOST_NESTED = 5


def decays(model: Model, role: str) -> bool:
    """Megatron spares every vector."""
    return len(model.weights[role].shape) > 1


def require_adamw(args: Config, where: object) -> None:
    if (name := setting(args, "optimizer", str, "adam")) != "adam":
        raise ReloomError(f"{where} is the state of {name}. --optimizer carries only Adam's and AdamW's.")
    if args.get("decoupled_weight_decay") is False and args.get("weight_decay"):
        raise ReloomError(f"{where} has decoupled_weight_decay=False, and --optimizer carries only AdamW.")


def _optimizers(saved: Any, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """Chained ones are listed or numbered, and each is wrapped once or twice."""
    if isinstance(saved, dict) and isinstance(saved.get("param_groups"), list):
        yield saved
    elif isinstance(saved, dict | list) and depth < _MOST_NESTED:
        for inner in list(saved.values() if isinstance(saved, dict) else saved)[:8]:
            yield from _optimizers(inner, depth + 1)


def with_state(
    model: Model,
    values: Mapping[str, Mapping[str, Tensor]],
    saved: Any,
    header: Config,
    args: Config,
    where: object,
    working_dtype: DType | None = None,
) -> Model:
    """`values` has each of KINDS by role. `saved` holds the optimizers' own state dicts, and `header` the rest."""
    optimizers = list(_optimizers(saved))
    records = [group for one in optimizers for group in one["param_groups"] if isinstance(group, dict)]
    common = [one["state"].get("common_step") for one in optimizers if isinstance(one.get("state"), dict)]
    step = adam.one_step([*common, *(record.get("step") for record in records)], where)
    # Its groups do not list their members, which follow from rules. Those that split by more than decay are not kept.
    alike = {(r.get("wd_mult", 1) != 0, adam.group_from(r, (), where)) for r in records}
    by_decay = dict(alike)
    if len(by_decay) != len(alike) or args.get("rmsnorm_weight_decay_mult") is not None:
        raise ReloomError(
            f"{where} has parameter groups with rates of their own, as from --decoupled-lr, and does not record "
            "their members."
        )
    members: dict[bool, list[str]] = {does: [] for does in sorted(by_decay, reverse=True)}
    for role in values[MOMENTS[0]]:
        is_qk_norm = "query_norm" in role or "key_norm" in role
        does = decays(model, role) or (is_qk_norm and bool(args.get("apply_wd_to_qk_layernorm")))
        if does not in members:
            raise ReloomError(f"{where} has no parameter group that {role} could belong to.")
        members[does].append(role)
    iteration, samples = header.get("iteration"), args.get("consumed_train_samples")
    scheduler = header.get("opt_param_scheduler")
    position = scheduler.get("num_steps") if isinstance(scheduler, dict) else None
    training = Training(
        moments={kind: values[kind] for kind in MOMENTS},
        groups=tuple(replace(by_decay[does], members=tuple(roles)) for does, roles in members.items()),
        step=step,
        iteration=iteration if is_count(iteration) else step,
        samples=next((count for count in (samples, position) if is_count(count) and count), None),
        schedule=_schedule(scheduler, args),
        working_dtype=working_dtype or model.dtype,
    )
    return replace(model.holding(values[MASTER]), training=training)


def _schedule(scheduler: Any, args: Config) -> dict[str, Any]:
    if not isinstance(scheduler, dict):
        return {}
    found = {key: scheduler.get(key) for key in (*SCHEDULE, *SCHEDULE_OF_DECAY, "num_steps")}
    if not all(type(value) in (int, float, str) for value in found.values()):
        return {}
    more = {key: args.get(key) for key in SCHEDULE_ARGS}
    return found | {key: value for key, value in more.items() if value and type(value) in (int, float, str)}
