"""The optimizer inside ZeRO, which sees each group, or in stage 3 each part of one, as a single flat parameter."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from operator import add
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.one_save import MIXED_FILES
from reloom.layouts.optimizers import muon, records, schedules
from reloom.model.optimizers import ADAMW, MUON
from reloom.model.remarks import Remarks
from reloom.model.tokens import mapping
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.stored import is_count

BY_HEAD = "per_head_muon"


@dataclass(frozen=True)
class FlatStates:
    moments: list[dict[str, Tensor]]  # of each flat parameter
    steps: list[Any]
    groups: list[dict[Any, Any]]


def flat_states(optimizer: Any, count: int, file: Location) -> FlatStates:
    if isinstance(optimizer, list):
        raise ReloomError(
            f"{file} was saved with elastic_checkpoint, whose optimizer state reloom does not read."
        )
    by_number, groups = records.parts_of(optimizer, file)
    homes = [group for group in groups for _ in group["params"]]
    states = [by_number.get(number) for number in range(count)]
    moments = []
    for state, group in zip(states, homes if len(homes) == count else groups[:1] * count, strict=False):
        is_muons = muon.is_muons(group)
        if is_muons and not state:  # This rank has no part of any matrix.
            state = {MUON.moments[0]: Zeros((0,), FLOAT32)}
        if not isinstance(state, dict):
            raise records.no_state(file, "the optimizer has not taken a step, or its state is on NVMe")
        # Stage 3 gives Adam's parameters an average of Muon's too, and never uses it.
        used = {
            k: v for k, v in state.items() if is_muons or "use_muon" not in group or k not in MUON.moments
        }
        moments.append(records.moments_in("a flat parameter", used, file))
        if any(len(vector.shape) != 1 for vector in moments[-1].values()):
            raise ReloomError(f"{file} is damaged: a moment is no vector.", code="damaged")
    steps = [state["step"] for state in states if isinstance(state, dict) and "step" in state]
    return FlatStates(moments, steps or [group["step"] for group in groups if "step" in group], groups)


def from_whole_matrices(
    vectors: Sequence[Tensor], shapes: Mapping[str, Shape], gaps: Sequence[int], shares: Sequence[int]
) -> dict[str, Tensor] | None:
    """In stages 1 and 2, a rank keeps Muon's average of the whole of each matrix that it has a share of.

    It gives None where the `vectors` are not so, as when the optimizer is offloaded and they lie as the masters do.
    """
    sizes = {name: prod(shape) for name, shape in shapes.items()}
    starts = dict(zip(sizes, accumulate(map(add, sizes.values(), gaps), initial=0), strict=False))
    found: dict[str, Tensor] = {}
    for vector, start, share in zip(vectors, accumulate(shares, initial=0), shares, strict=False):
        held = [name for name, at in starts.items() if at < start + share and start < at + sizes[name]]
        if vector.size != sum(sizes[name] for name in held):
            return None
        pieces = vector.split([sizes[name] for name in held]) if held else []
        found |= {name: piece.reshape(shapes[name]) for name, piece in zip(held, pieces, strict=True)}
    return found if len(found) == len(shapes) else None


def groups_with_members(
    groups: Sequence[dict[Any, Any]], flat: Sequence[Collection[str]], file: Location
) -> list[tuple[dict[Any, Any], list[str]]]:
    """`flat` has the names in each flat parameter."""
    numbers = [number for group in groups for number in group["params"]]
    if numbers != list(range(len(flat))):
        raise ReloomError(f"{file} does not record which parameters each of the optimizer's groups has.")
    return [(group, [name for number in group["params"] for name in flat[number]]) for group in groups]


def with_progress(training: Training, header: dict[Any, Any], file: Location) -> Training:
    steps, samples, config = header.get("global_steps"), header.get("global_samples"), _config(header)
    iteration = records.position_in(
        header.get("lr_scheduler"), steps if is_count(steps) else training.iteration
    )
    batch = config.get("train_micro_batch_size_per_gpu")
    training = replace(
        training,
        iteration=iteration,
        samples=samples if is_count(samples) else None,
        micro_batch=batch if is_count(batch) else None,
    )
    if _optimizer_settings(header).get("adam_w_mode") is False and any(
        group.weight_decay for group in training.groups if group.optimizer is ADAMW
    ):
        raise ReloomError(f"{file} has adam_w_mode=False, and --optimizer carries only plain AdamW.")
    if training.loss_scale and MUON in training.optimizers:
        raise ReloomError(
            f"{file} is of Muon in float16, whose average DeepSpeed keeps under a changing loss scale."
        )
    is_own = "last_batch_iteration" in mapping(header.get("lr_scheduler"))  # A script's scheduler would win.
    schedule = schedules.of_deepspeed(config.get("scheduler"), iteration) if is_own else None
    if schedule and (share := schedule.share(iteration)):  # Its schedulers leave no peak in the groups.
        peaks = (replace(group, peak_lr=float(f"{group.lr / share:.12g}")) for group in training.groups)
        training = replace(training, groups=tuple(peaks))
    return training.following(schedule)


def _config(header: dict[Any, Any]) -> dict[str, Any]:
    return mapping(header.get("ds_config"))


def _optimizer_settings(header: dict[Any, Any]) -> dict[str, Any]:
    return mapping(mapping(_config(header).get("optimizer")).get("params"))


def is_by_head(header: dict[Any, Any]) -> bool | None:
    """A run that was given its config as a file's name records only that name."""
    return bool(_optimizer_settings(header).get(BY_HEAD)) if _config(header) else None


def judge_step(step: float | None, header: dict[Any, Any], file: Location, remarks: Remarks) -> None:
    """`header` is in the model's `file`. A run that was resumed without its optimizer counts otherwise too."""
    taken, skipped = header.get("global_steps"), header.get("skipped_steps", 0)
    if is_count(taken) and is_count(skipped) and step is not None and step not in (taken, taken - skipped):
        remarks.differ(
            MIXED_FILES,
            f"{file.name} is of step {taken}, but the optimizer's files are of step {step:.0f}. "
            "Unless the optimizer was reset during the run, they are not of one save.",
        )
