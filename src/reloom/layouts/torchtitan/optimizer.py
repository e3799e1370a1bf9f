"""torchtitan's optimizers, whose state dict repeats a group's settings for each of its parameters."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from reloom.containers.dcp import Dcp
from reloom.errors import ReloomError, some
from reloom.families.request import Request
from reloom.layouts.optimizers import grouping, muon, notes, records
from reloom.layouts.torchtitan.names import Release, with_pair_axis
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW, MUON
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.model.training import TRAINING_SETTING, Training
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, Zeros

Packer = Callable[[Mapping[str, Tensor], list[Binding]], dict[str, Tensor]]

_RECORD = "optimizer.muon_by_head"  # reloom writes this for itself, and torchtitan passes over it.


def _parameters(model: Model, release: Release) -> list[Binding]:
    schema = release.schema(model.config["model_type"], for_optimizer=True)
    return [
        each for each in schema.bind(model.described("torchtitan"), "torchtitan") if each.slots[0].trained
    ]


def _matrices(model: Model, training: Training, release: Release, by_head: bool) -> frozenset[str]:
    bindings = _parameters(model, release)
    shaped = [(with_pair_axis(b.name, Zeros(b.shape, FLOAT32)).shape, b.roles) for b in bindings]
    whole = muon.matrices(shaped, model, training, muon.QKV if by_head else ())
    return whole | muon.heads(training, "torchtitan") if by_head else whole


def with_stated_matrices(
    model: Model, release: Release, dcp: Dcp, request: Request, remarks: Remarks
) -> Model:
    """Only the run's config knows the compute layouts, which may cut a parameter into several matrices."""
    training = model.training
    assert training
    if MUON not in training.optimizers:
        return model
    recorded = dcp.objects[_RECORD].open().content if _RECORD in dcp.objects else None
    by_head = muon.is_by_head(training, recorded, request, remarks)
    return replace(model, training=replace(training, matrices=_matrices(model, training, release, by_head)))


def state_for(
    model: Model, release: Release, packed: Packer, remarks: Remarks
) -> tuple[Model, dict[str, Tensor], dict[str, Any]]:
    """Gives the model as it reads back, and the tensors and objects that torchtitan's checkpoint manager asks for."""
    source = model.training
    assert source
    source.require_optimizers((ADAMW, MUON), "torchtitan")
    bindings = _parameters(model, release)
    training, more = source.only(role for binding in bindings for role in binding.roles), []
    is_by_head = False
    if release.has_groups:
        ways = [_matrices(model, training, release, by_head) for by_head in (False, True)]
        training = muon.fitted(training, muon.TORCHTITAN, ways, remarks)
        if is_by_head := MUON in training.optimizers and training.matrices != ways[0]:
            more.append("Give Muon compute layouts that take the attention's projections head by head.")
    else:
        has_muon = MUON in training.optimizers
        if unlike := ["their optimizer"] if has_muon else grouping.uneven(training.groups):
            text = (
                f"The run's parameter groups differ in {some(unlike)}, and torchtitan 0.2 has one AdamW for all. "
                "--titan-release 0.3 and 0.4 keep the groups."
            )
            if has_muon:
                raise ReloomError(text)
            remarks.differ(TRAINING_SETTING, text)
        training = grouping.in_two_groups(training, lambda role: True, "torchtitan 0.2", remarks)
    training = replace(training, groups=tuple(group for group in training.groups if group.members))
    model = replace(model, training=replace(training, samples=None, megatron_schedule={}, loss_scale=None))
    parameters = {binding.name: binding.roles for binding in bindings}
    training = records.fused_by_default(training.packed(parameters, lambda of: packed(of, bindings)))
    if len(training.groups) > 1 or MUON in training.optimizers:
        more.append(f"Give it patterns that make these groups: {grouping.described(training, parameters)}.")
    source = replace(source, groups=training.groups)
    notes.note_resuming(source, "torchtitan", remarks, notes.untrained(training, parameters), *more)
    tensors: dict[str, Tensor] = {}
    objects: dict[str, Any] = {"train_state.step": training.iteration, "train_state.ntokens_seen": 0}
    objects |= {_RECORD: is_by_head} if MUON in training.optimizers else {}
    for name, group in training.members.items():
        tensors |= {f"optimizer.state.{name}.{k}": t for k, t in records.state_record(training, name).items()}
        objects |= {f"optimizer.param_groups.{name}.{k}": v for k, v in records.group_record(group).items()}
    scheduler = records.scheduler_record(training.groups[:1], training.iteration)
    return model, tensors, objects | {f"lr_scheduler.{key}": value for key, value in scheduler.items()}
