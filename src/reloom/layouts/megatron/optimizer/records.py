"""What Megatron records beside the moments: parameter groups, the step, the loss scale and the samples consumed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from reloom.containers.text import read_yaml
from reloom.errors import ReloomError
from reloom.layouts.megatron.optimizer import muon
from reloom.layouts.megatron.optimizer.schedule import with_schedule
from reloom.layouts.megatron.settings.bridge_reading import RUN_CONFIG
from reloom.layouts.optimizers import loss_scales, records
from reloom.model.config import Config, setting
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW, LION, MUON, SGD, Optimizer
from reloom.model.roles import OUTPUT, WORDS
from reloom.model.tokens import mapping
from reloom.model.training import Group, Training
from reloom.storage.location import Location
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count

MASTER = "param"

_OPTIMIZERS = {"adam": ADAMW, "lion": LION, "sgd": SGD, **dict.fromkeys(muon.NAMES, MUON)}
# With these, the saved weights are the masters after FP8 or FP4.
_QUANTISED = ("fp8_param_gather", "fp8_param", "fp4_param_gather", "fp4_param")
_MOST_NESTED = 6


class Kind(NamedTuple):
    """Megatron's groups do not list their members, which follow from these."""

    optimizer: Optimizer
    decays: bool
    is_decoupled: bool  # It has the rate of `--decoupled-lr`.


def decays(model: Model, role: str) -> bool:
    """Megatron spares every vector."""
    return len(model.weights[role].shape) > 1


def is_embedding(role: str) -> bool:
    return role in (WORDS, OUTPUT)


def is_quantised(args: Config) -> bool:
    return any(map(args.get, _QUANTISED))


def with_bridges_settings(args: Config, folder: Location) -> Config:
    """Megatron-Bridge keeps the optimizer's settings in sections of their own, under the names of the args."""
    config = read_yaml(folder / RUN_CONFIG) if (folder / RUN_CONFIG).is_file() else {}
    sections = ("train", "scheduler", "optimizer")
    return {**{key: value for name in sections for key, value in mapping(config.get(name)).items()}, **args}


def optimizer_in(args: Config, where: object) -> Optimizer:
    if (name := setting(args, "optimizer", str, "adam")) not in _OPTIMIZERS:
        raise ReloomError(f"{where} is the state of {name}. --optimizer carries {', '.join(_OPTIMIZERS)}.")
    if args.get("decoupled_weight_decay") is False and args.get("weight_decay") and name != "sgd":
        raise ReloomError(f"{where} has decoupled_weight_decay=False, and --optimizer carries only AdamW.")
    return _OPTIMIZERS[name]


def _within(saved: Any, key: str, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """Finds each dict that has `key`. Chained optimizers are listed or numbered, and each is wrapped once or twice."""
    if isinstance(saved, dict) and key in saved:
        yield saved
    elif isinstance(saved, dict | list) and depth < _MOST_NESTED:
        for inner in list(saved.values() if isinstance(saved, dict) else saved)[:8]:
            yield from _within(inner, key, depth + 1)


def with_state(
    model: Model,
    values: Mapping[str, Mapping[str, Tensor]],
    saved: Any,
    header: Config,
    args: Config,
    where: object,
    working_dtype: DType | None = None,
) -> Model:
    """`values` has the masters and each moment by role. `saved` holds the optimizers' own state dicts."""
    optimizers = [one for one in _within(saved, "param_groups") if isinstance(one["param_groups"], list)]
    listed = [group for one in optimizers for group in one["param_groups"] if isinstance(group, dict)]
    moments = {kind: of for kind, of in values.items() if kind != MASTER and of}
    groups = _groups(model, moments, listed, args, where)
    common = [mapping(one.get("state")).get("common_step") for one in optimizers]
    steps = [*common, *(record.get("step") for record in listed)]
    step = records.one_step(steps, where) if any(group.optimizer.counts_steps for group in groups) else None
    iteration, samples, batch = (
        header.get("iteration"),
        args.get("consumed_train_samples"),
        args.get("micro_batch_size"),
    )
    scheduler = header.get("opt_param_scheduler")
    position = mapping(scheduler).get("num_steps")
    training = Training(
        moments=moments,
        groups=groups,
        step=step,
        iteration=iteration if is_count(iteration) else step or 0,
        samples=next((count for count in (samples, position) if is_count(count) and count), None),
        micro_batch=batch if is_count(batch) else None,
        working_dtype=working_dtype or model.dtype,
    )
    if scale := loss_scales.read(next(_within(saved, "grad_scaler"), {}).get("grad_scaler"), where):
        window = args.get("loss_scale_window")
        training = replace(training, loss_scale=replace(scale, window=window if is_count(window) else None))
    if MUON in training.optimizers:
        tp = setting(args, "tensor_model_parallel_size", int, 1)
        training = replace(training, matrices=muon.matrices(model, training, args, tp))
    return replace(model.holding(values.get(MASTER, {})), training=with_schedule(training, scheduler, args))


def _groups(
    model: Model,
    moments: Mapping[str, Mapping[str, Tensor]],
    listed: list[dict[Any, Any]],
    args: Config,
    where: object,
) -> tuple[Group, ...]:
    has_muon, decoupled = optimizer_in(args, where) is MUON, args.get("decoupled_lr")
    by_kind: dict[Kind, Group] = {}
    for record in listed:
        own = muon.settings_of(record, args, where) if has_muon and "betas" not in record else None
        group = records.group_from(record, (), where, own)
        is_apart = record.get("is_decoupled_lr") or (
            record.get("default_config") is False and decoupled is not None
        )
        kind = Kind(group.optimizer, record.get("wd_mult", 1) != 0, bool(is_apart))
        if (
            by_kind.setdefault(kind, group).settings != group.settings
            or args.get("rmsnorm_weight_decay_mult") is not None
        ):
            raise ReloomError(
                f"{where} has parameter groups with settings of their own, and does not record their members."
            )
    has_apart = any(kind.is_decoupled for kind in by_kind)
    members: dict[Kind, list[str]] = {kind: [] for kind in sorted(by_kind, key=_usual_order)}
    for role in (role for role in model.weights if any(role in of for of in moments.values())):
        held = {kind for kind, of in moments.items() if role in of}
        is_qk_norm = "query_norm" in role or "key_norm" in role
        does = decays(model, role) or (is_qk_norm and bool(args.get("apply_wd_to_qk_layernorm")))
        wanted = (held, does, has_apart and is_embedding(role))
        if not (homes := [kind for kind in members if (set(kind.optimizer.moments), *kind[1:]) == wanted]):
            raise ReloomError(
                f"{where} has no parameter group that {role} could belong to, with {sorted(held)}."
            )
        members[homes[0]].append(role)
    return tuple(replace(by_kind[kind], members=tuple(roles)) for kind, roles in members.items() if roles)


def _usual_order(kind: Kind) -> tuple[bool, bool, bool]:
    return kind.optimizer is not MUON, not kind.decays, kind.is_decoupled
