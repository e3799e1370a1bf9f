"""The files beside the weights from which transformers' Trainer resumes."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from reloom.containers.inert import Object
from reloom.containers.text import json_bytes, read_json
from reloom.containers.torch_file import read_torch_file, torch_file_parts
from reloom.errors import ReloomError, StorageError, some
from reloom.families.request import Request
from reloom.layouts.one_save import MIXED_FILES
from reloom.layouts.optimizers import grouping, live, loss_scales, muon, notes, records, schedules
from reloom.layouts.optimizers.numbered import order_in_memory, with_numbered_state
from reloom.layouts.optimizers.own_names import as_stored, in_memory
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW, MUON
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import is_count

_OPTIMIZER, _FSDP_OPTIMIZER = "optimizer.pt", "optimizer.bin"
_SCHEDULER, _SCALER, _STATE, _ARGS = "scheduler.pt", "scaler.pt", "trainer_state.json", "training_args.bin"
_FLAGS = ("should_epoch_stop", "should_evaluate", "should_log", "should_save", "should_training_stop")
_USUAL_BATCH = 8


def with_trainer_state(model: Model, folder: Location, request: Request, ledger: Ledger) -> Model:
    file = folder / (_FSDP_OPTIMIZER if (folder / _FSDP_OPTIMIZER).is_file() else _OPTIMIZER)
    if not file.is_file():
        raise records.no_state(folder, f"there is no {_OPTIMIZER}")
    saved = read_torch_file(file)
    ledger.thorough_checks += saved.checksums()
    positioned = partial(with_position, folder=folder, remarks=ledger.remarks)
    return with_numbered_state(model, [saved.content], positioned, request, file, ledger)


def with_position(training: Training, folder: Location, remarks: Remarks) -> Training:
    state = read_json(folder / _STATE) if (folder / _STATE).is_file() else {}
    if (folder / _SCALER).is_file():
        scale = loss_scales.read(read_torch_file(folder / _SCALER).content, folder / _SCALER)
        training = replace(training, loss_scale=scale)
    if not is_count(step := state.get("global_step")):
        return training
    taken = step if training.step is None else training.step
    if step != taken and not (step > taken and _skipped_steps(training, folder)):
        remarks.differ(
            MIXED_FILES,
            f"{_STATE} is of step {step:,}, but the optimizer has taken {taken:,}. "
            "Unless it was reset or skipped steps, they are not of one save.",
        )
    batch = state.get("train_batch_size")
    training = replace(training, iteration=step, micro_batch=batch if is_count(batch) and batch else None)
    return training.following(schedules.of_trainer(_arguments(folder), state.get("max_steps"), step))


def _skipped_steps(training: Training, folder: Location) -> bool:
    """Under a loss scaler, a step that overflows moves neither the optimizer nor the scheduler."""
    if not all((folder / name).is_file() for name in (_SCALER, _SCHEDULER)):
        return False
    return records.position_in(read_torch_file(folder / _SCHEDULER).content, -1) == training.step


def _arguments(folder: Location) -> Mapping[str, Any]:
    """Only the schedule's shape is taken from them, so a file that cannot be read costs no more than that."""
    try:
        saved = read_torch_file(folder / _ARGS).content if (folder / _ARGS).is_file() else None
    except StorageError:
        raise
    except ReloomError:
        return {}
    return saved.fields if isinstance(saved, Object) else {}


def trainer_files(model: Model, remarks: Remarks) -> tuple[Model, list[OutputFile]]:
    """Also gives the model as it reads back."""
    source = model.training
    assert source
    if len(source.optimizers) > 1:
        raise ReloomError(
            f"The run has {' and '.join(map(str, source.optimizers))}, and Trainer has only one. dcp takes both."
        )
    model = live.with_muon_of(muon.TORCH, live.within_transformers(model, remarks), remarks)
    living = in_memory(model)
    order, training = order_in_memory(living)[0], live.by_parameter(living)
    ordered = [name for name in order.names if name in training.members]
    if strays := training.members.keys() - set(ordered):
        raise ReloomError(f"The run trained {some(sorted(strays))}, which transformers does not train.")
    more = [notes.untrained(training, order.names), _schedule_note(source)]
    if grouping.uneven(training.groups) or MUON in training.optimizers:
        more.append(
            f"Give Trainer an optimizer with these groups: {grouping.described(training, order.names)}."
        )
    else:
        decayed = set(order.trainer_groups()[0])
        training = grouping.in_two_groups(training, decayed.__contains__, "Trainer", remarks)
        if training.optimizers != [ADAMW]:
            more.append(f"Give Trainer the optimizer {training.optimizers[0]}.")
    notes.note_resuming(source, "Trainer", remarks, *more)
    training = records.fused_by_default(training)
    names = [[name for name in ordered if training.members[name] is group] for group in training.groups]
    numbers = {name: number for number, name in enumerate(name for own in names for name in own)}
    optimizer = {
        "state": {number: records.state_record(training, name) for name, number in numbers.items()},
        "param_groups": [
            records.group_record(group) | {"params": [numbers[name] for name in own], "param_names": own}
            for group, own in zip(training.groups, names, strict=True)
        ],
    }
    control = {"args": dict.fromkeys(_FLAGS, False), "attributes": {}}
    # Trainer insists on a batch size, from which `auto_find_batch_size` starts.
    state = {
        "global_step": training.iteration,
        "train_batch_size": training.micro_batch or _USUAL_BATCH,
        "stateful_callbacks": {"TrainerControl": control},
    }
    contents = {
        _OPTIMIZER: optimizer,
        _SCHEDULER: records.scheduler_record(training.groups, training.iteration),
    }
    contents |= {_SCALER: loss_scales.for_torch(training.loss_scale)} if training.loss_scale else {}
    files = [OutputFile(name, torch_file_parts(content)) for name, content in contents.items()]
    return _as_read_back(model, living, training), [*files, OutputFile(_STATE, [json_bytes(state)])]


def _as_read_back(model: Model, living: Model, written: Training) -> Model:
    """Gives the model's own state the groups of `written`, which is keyed by parameter."""
    assert model.training
    if model.structure or live.is_adapter(model):
        roles = live.parameters(living)
        groups = written.taken({role: name for name in written.members for role in roles[name]}).groups
    else:
        groups = as_stored(model, written).groups
    return replace(model, training=replace(model.training, groups=groups, samples=None))


def _schedule_note(training: Training) -> str:
    args = schedules.for_trainer(training.schedule, training.iteration) if training.schedule else {}
    spelt = ", ".join(f"{name}={json.dumps(value)}" for name, value in args.items())
    return f"These TrainingArguments give that shape: {spelt}." if args else ""
