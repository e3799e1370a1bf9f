"""The fully reshardable form: each weight's master and moments under its own key, which loads at any sharding."""

from dataclasses import dataclass, replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.base import Options
from reloom.layouts.megatron.formats.stacking import stacked_key, stacks_layers
from reloom.layouts.megatron.optimizer import groups, muon, schedule
from reloom.layouts.megatron.optimizer.records import MASTER, Kind, is_embedding
from reloom.layouts.megatron.placement.names import schema
from reloom.layouts.megatron.settings.flags import flags_for
from reloom.layouts.megatron.writing import Target
from reloom.layouts.optimizers import notes
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW, MUON
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, FLOAT16
from reloom.tensor.lazy import Tensor

_WHOLE_MASTERS = (
    "The master weights are whole, so a run with --use-precision-aware-optimizer loads them only if its "
    "OptimizerConfig has store_param_remainders=False."
)


@dataclass(frozen=True)
class State:
    model: Model  # as it reads back
    tensors: dict[str, dict[str, Tensor]]  # by the start of their keys, then by role
    header: dict[str, Any]
    flags: list[str]
    iteration: int


def working_copy(model: Model) -> Model:
    training = model.training
    if training is None or training.working_dtype is None:
        return model
    roles = (role for role, slot in model.described("megatron").slots.items() if slot.trained)
    return model.holding({role: cast(model.weights[role], training.working_dtype, role) for role in roles})


def state_for(model: Model, working: Model, target: Target, options: Options, remarks: Remarks) -> State:
    """`target` was prepared from `working`, the `working_copy` of `model`."""
    training = model.training
    assert training
    if options.for_ not in (None, "megatron-lm", "bridge"):
        raise ReloomError(
            f"--optimizer writes for megatron-lm and bridge only, not --for {options.for_}.", code="usage"
        )
    if changed := [r for r, t in target.model.weights.items() if t is not working.weights.get(r)]:
        raise ReloomError(f"The moments cannot follow what writing for Megatron does to {changed[0]}.")
    training.require_optimizers((ADAMW, MUON), "Megatron")
    training = training.only(role for role, slot in target.structure.slots.items() if slot.trained)
    frozen = _frozen(training, target)
    if training.samples is None and options.global_batch_size:
        training = replace(training, samples=training.iteration * options.global_batch_size)
    args: dict[str, Any] = {}
    if has_muon := MUON in training.optimizers:
        if training.working_dtype == FLOAT16:
            raise ReloomError("Megatron runs no Muon in float16. Choose bf16 or fp32 with --dtype.")
        routing = muon.require_members(model, training, is_embedding)
        training, args = muon.fitted(model, training, target.sharding.tp, remarks)
        args |= routing
    by_kind = groups.regrouped(model, training, remarks)
    training = replace(training, groups=tuple(by_kind.values()))
    decay = max(group.weight_decay for group in training.groups)
    training, schedule_flags = schedule.scheduled(training, training.groups[0].peak_lr, decay, remarks)
    training, rates = _with_rates(training, list(by_kind))
    is_distributed = not has_muon or training.working_dtype == BFLOAT16  # The layer-wise Muon saves only so.
    args |= rates | {"weight_decay": decay, "use_distributed_optimizer": is_distributed}
    if training.loss_scale and training.loss_scale.window:
        args["loss_scale_window"] = training.loss_scale.window
    flags = [flag for flag in target.flags if flag != "--finetune"]
    flags += [*flags_for(args), *schedule_flags, "--no-load-rng"]
    more = [frozen, _WHOLE_MASTERS if training.working_dtype == BFLOAT16 and not has_muon else ""]
    if target.consumer.has_run_config:
        settings = ", ".join(f"{name}={value}" for name, value in args.items())
        remarks.facts["load with"] = "checkpoint.load=DST"
        more.append(f"Megatron-Bridge takes its optimizer from your config. The run had {settings}.")
        flags = flags if target.flags else []
    is_whole = schedule_flags[0].startswith("--use")
    said = training if is_whole else replace(training, megatron_schedule={})
    notes.note_resuming(said, "" if is_whole else "Megatron", remarks, *more)
    masters = {role: model.weights[role] for role in training.members}
    kinds = {kind: dict(of) for kind, of in training.moments.items()}
    for role, master in masters.items() if is_distributed else ():
        name = MASTER if training.members[role].optimizer is ADAMW else f"fp32_{MASTER}"
        kinds.setdefault(name, {})[role] = master
    tensors = {
        f"optimizer.state.{kind}.": {r: t.pad_rows(target.tensors[r].shape[0]) for r, t in of.items()}
        for kind, of in kinds.items()
    }
    header = _header(training, list(by_kind), args, target)
    return State(
        replace(target.model.holding(masters), training=training), tensors, header, flags, training.iteration
    )


def _frozen(training: Training, target: Target) -> str:
    """Megatron has one key for a parameter of all layers, or of all experts, so it must be trained in all or none."""
    structure, with_layers = target.structure, stacks_layers(target.args)
    keys: dict[str, list[str]] = {}
    for binding in schema(structure, target.is_local, is_dist=True).bind(structure, "megatron"):
        if binding.slots[0].trained and binding.used_roles:
            keys.setdefault(stacked_key(binding, structure, with_layers)[0], []).extend(binding.used_roles)
    for key, roles in keys.items():
        if len(found := {role in training.members: role for role in roles}) > 1:
            raise ReloomError(
                f"The optimizer has no state for {found[False]}, and Megatron keeps that in one tensor with the state "
                f"of {found[True]}: {key}. dcp and hf take a run that froze any of its parameters."
            )
    return notes.frozen([key for key, roles in keys.items() if roles[0] not in training.members], keys)


def _with_rates(training: Training, kinds: list[Kind]) -> tuple[Training, dict[str, Any]]:
    own = dict(training.megatron_schedule)
    args = {"lr": training.groups[0].peak_lr, "min_lr": own["min_lr"]}
    for kind, group in zip(kinds, training.groups, strict=True):
        if group.optimizer is ADAMW:
            args |= dict(
                zip(("adam_beta1", "adam_beta2"), group.own["betas"], strict=True), adam_eps=group.own["eps"]
            )
        if kind.is_decoupled:
            args["decoupled_lr"] = group.peak_lr
            own.setdefault("decoupled_min_lr", own["min_lr"] * group.peak_lr / (own["max_lr"] or 1))
    if "decoupled_lr" not in args:
        own.pop("decoupled_min_lr", None)
    return replace(training, megatron_schedule=own), args | {
        key: own[key] for key in schedule.ARGS if key in own
    }


def _header(training: Training, kinds: list[Kind], args: dict[str, Any], target: Target) -> dict[str, Any]:
    sharding, slots = target.sharding, target.structure.slots
    is_apart = sharding.ep > 1 or sharding.etp != sharding.tp
    experts = {role for role in training.members if is_apart and slots[role].expert is not None}
    header: dict[str, Any] = target.header()
    header |= {
        "iteration": training.iteration,
        "optimizer": groups.chained(training, kinds, experts, args["use_distributed_optimizer"]),
        "opt_param_scheduler": {
            k: v for k, v in training.megatron_schedule.items() if k not in schedule.ARGS
        },
        "content_metadata": {
            **header.get("content_metadata", {}),
            "distrib_optim_sharding_type": groups.FORM,
            "singleton_local_shards": False,
            "chained_optim_avoid_prefix": True,
        },
    }
    header["args"].state |= args | {"consumed_train_samples": training.samples or 0, "no_save_rng": True}
    header["args"].state.pop("no_save_optim", None)
    return header
