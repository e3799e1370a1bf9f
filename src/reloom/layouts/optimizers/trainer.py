"""The files beside the weights from which transformers' Trainer resumes."""

import re
from dataclasses import replace
from typing import Any

from reloom.containers.text import json_bytes, read_json
from reloom.containers.torch_file import read_torch_file, torch_file_parts
from reloom.errors import ReloomError
from reloom.families.hf_names import hf_named
from reloom.families.live_names import unwrapped
from reloom.layouts.one_save import MIXED_FILES
from reloom.layouts.optimizers import adam, live
from reloom.layouts.optimizers.attaching import with_hf_state
from reloom.layouts.optimizers.order import order_of
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import is_count

_OPTIMIZER, _FSDP_OPTIMIZER = "optimizer.pt", "optimizer.bin"
_SCHEDULER, _SCALER, _STATE = "scheduler.pt", "scaler.pt", "trainer_state.json"
_WITHIN_A_FILE = re.compile(r"optim(izer)?s?(_states?(_dict)?)?")
_FLAGS = ("should_epoch_stop", "should_evaluate", "should_log", "should_save", "should_training_stop")


def _groups(model: Model) -> list[list[str]]:
    if model.structure is None or model.family is None:
        raise ReloomError(f"Trainer's {_OPTIMIZER} numbers the parameters, and {model.obstacle}")
    return order_of(model, live.parameters(model)).trainer_groups()


def with_trainer_state(model: Model, folder: Location, ledger: Ledger) -> Model:
    # Reading the weights passed these over, and an optimizer.pt beside their file would be another save's.
    if inner := [key for key in ledger.remarks.dropped if _WITHIN_A_FILE.fullmatch(key)]:
        raise ReloomError(
            f"The weights' file keeps the optimizer's state under {inner[0]}, as Lightning and training scripts do. "
            "That numbers the parameters in an order that only the script knows. Save the result of get_state_dict "
            "with torch.distributed.checkpoint, which names them."
        )
    file = folder / (_FSDP_OPTIMIZER if (folder / _FSDP_OPTIMIZER).is_file() else _OPTIMIZER)
    if not file.is_file():
        raise adam.no_state(folder, f"there is no {_OPTIMIZER}")
    saved = read_torch_file(file)
    ledger.thorough_checks += saved.checksums()
    states, groups = adam.parts_of(saved.content, file)
    for state in filter(lambda state: isinstance(state, dict) and state, states.values()):
        adam.require_adam(state, file)
    names = _names(groups, model, file)
    named = {
        name: states.get(key)
        for group, members in zip(groups, names, strict=True)
        for key, name in zip(group["params"], members, strict=True)
    }
    training = adam.training_from(named, list(zip(groups, names, strict=True)), file)
    # The optimizer knows the parameters as they are in memory, which is not how they are stored.
    packed = hf_named(model, live=True)
    origins = {role: (name,) for name, (_, roles) in reversed(packed.items()) for role in roles}
    stored = {name: tensor for name, (tensor, _) in packed.items()}
    in_memory = replace(model, origins=origins)
    found = with_hf_state(
        in_memory, stored, with_position(training, folder, ledger.remarks), model.config, ledger
    )
    return replace(model, training=found.training)


def _names(groups: list[dict[Any, Any]], model: Model, file: Location) -> list[list[str]]:
    if all(type(key) is str for group in groups for key in group["params"]):
        return [[unwrapped(key, outermost=True) for key in group["params"]] for group in groups]
    names = _groups(model)
    held, wanted = [len(group["params"]) for group in groups], list(map(len, names))
    if held != wanted:
        raise ReloomError(
            f"{file} has groups of {held} parameters and no names, where Trainer makes groups of {wanted} for "
            "this model. Some were frozen, or the run had its own groups or another release of transformers."
        )
    return names


def with_position(training: Training, folder: Location, remarks: Remarks) -> Training:
    step = read_json(folder / _STATE).get("global_step") if (folder / _STATE).is_file() else None
    if not is_count(step):
        return training
    if step != training.step and not (step > training.step and _skipped_steps(training, folder)):
        remarks.differ(
            MIXED_FILES,
            f"{_STATE} is of step {step:,}, but the optimizer has taken {training.step:,}. "
            "Unless it was reset or skipped steps, they are not of one save.",
        )
    return replace(training, iteration=step)


def _skipped_steps(training: Training, folder: Location) -> bool:
    """Under a loss scaler, a step that overflows moves neither the optimizer nor the scheduler."""
    if not all((folder / name).is_file() for name in (_SCALER, _SCHEDULER)):
        return False
    return adam.position_in(read_torch_file(folder / _SCHEDULER).content, -1) == training.step


def trainer_files(model: Model, remarks: Remarks) -> tuple[Model, list[OutputFile]]:
    """Also gives the model as it reads back."""
    assert model.training
    adam.note_resuming(model.training, "Trainer", remarks)
    groups, roles = _groups(model), live.parameters(model)
    model = live.within_transformers(model, remarks)
    assert model.training
    model.training.require(live.trained_roles(model), "Trainer")
    decayed = {role for name in groups[0] for role in roles[name]}
    training = model.training.regrouped(decayed.__contains__, "Trainer", remarks)
    model = replace(model, training=replace(training, samples=None))
    moments = live.by_parameter(model).moments
    numbers = {name: number for number, name in enumerate(groups[0] + groups[1])}
    optimizer = {
        "state": {
            number: {"step": adam.step_tensor(training), **{kind: of[name] for kind, of in moments.items()}}
            for name, number in numbers.items()
        },
        "param_groups": [
            adam.group_record(group) | {"params": [numbers[name] for name in names]}
            for group, names in zip(training.groups, groups, strict=True)
        ],
    }
    control = {"args": dict.fromkeys(_FLAGS, False), "attributes": {}}
    # Trainer insists on a batch size, which it only compares with its own.
    state = {
        "global_step": training.iteration,
        "train_batch_size": 0,
        "stateful_callbacks": {"TrainerControl": control},
    }
    return model, [
        OutputFile(_OPTIMIZER, torch_file_parts(optimizer)),
        OutputFile(_SCHEDULER, torch_file_parts(adam.scheduler_record(training))),
        OutputFile(_STATE, [json_bytes(state)]),
    ]
