"""The optimizer inside ZeRO, which sees each group, or in stage 3 each part of one, as a single flat parameter."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.one_save import MIXED_FILES
from reloom.layouts.optimizers import adam
from reloom.model.remarks import Remarks
from reloom.model.training import MOMENTS, Training
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count


@dataclass(frozen=True)
class FlatStates:
    moments: dict[str, list[Tensor]]  # each lies as the master weights do
    steps: list[Any]
    groups: list[dict[Any, Any]]


def flat_states(optimizer: Any, masters: Sequence[Tensor], file: Location) -> FlatStates:
    if isinstance(optimizer, list):
        raise ReloomError(
            f"{file} was saved with elastic_checkpoint, whose optimizer state reloom does not read."
        )
    by_number, groups = adam.parts_of(optimizer, file)
    states = [by_number[number] for number in sorted(filter(is_count, by_number))]
    if len(states) != len(masters) or not all(isinstance(state, dict) for state in states):
        raise adam.no_state(file, "the optimizer has not taken a step, or its state is on NVMe")
    moments: dict[str, list[Tensor]] = {kind: [] for kind in MOMENTS}
    for state, master in zip(states, masters, strict=True):
        adam.require_adam(state, file)
        for kind, found in moments.items():
            vector = state[kind]
            if not isinstance(vector, Tensor) or len(vector.shape) != 1 or vector.size < master.size:
                raise ReloomError(f"{file} is damaged: {kind} does not fit the weights.", code="damaged")
            found.append(vector.narrow(0, 0, master.size))  # only the masters are saved without their padding
    steps = [state["step"] for state in states if "step" in state] or [group.get("step") for group in groups]
    return FlatStates(moments, steps, groups)


def groups_with_members(
    groups: Sequence[dict[Any, Any]], flat: Sequence[Collection[str]], file: Location
) -> list[tuple[dict[Any, Any], list[str]]]:
    """Gives `flat` has the names in each flat parameter."""
    numbers = [number for group in groups for number in group["params"]]
    if numbers != list(range(len(flat))):
        raise ReloomError(f"{file} does not record which parameters each of the optimizer's groups has.")
    return [(group, [name for number in group["params"] for name in flat[number]]) for group in groups]


def with_progress(training: Training, header: dict[Any, Any]) -> Training:
    steps, samples = header.get("global_steps"), header.get("global_samples")
    iteration = adam.position_in(header.get("lr_scheduler"), steps if is_count(steps) else training.step)
    return replace(training, iteration=iteration, samples=samples if is_count(samples) else None)


def judge_step(step: float | None, header: dict[Any, Any], file: Location, remarks: Remarks) -> None:
    """`header` is in the model's `file`. A run that was resumed without its optimizer counts otherwise too."""
    taken, skipped = header.get("global_steps"), header.get("skipped_steps", 0)
    if is_count(taken) and is_count(skipped) and step is not None and step not in (taken, taken - skipped):
        remarks.differ(
            MIXED_FILES,
            f"{file.name} is of step {taken}, but the optimizer's files are of step {step:.0f}. "
            "Unless the optimizer was reset during the run, they are not of one save.",
        )
