"""Tells the user what the training script has to bring to a resumed run."""

import math
from collections.abc import Collection, Sequence

from reloom.errors import some
from reloom.layouts.optimizers import live
from reloom.layouts.optimizers.grouping import described, patterns, uneven
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW
from reloom.model.remarks import Remarks
from reloom.model.training import TRAINING_SETTING, Training


def note_resuming(training: Training, target: str, remarks: Remarks, *more: str) -> None:
    """It is one note. `target` is empty if the schedule is written."""
    group, schedule = next(group for group in training.groups if group.members), training.schedule
    text = "The random state and the data loader's position are the training script's to set."
    if training.samples is not None:
        text += f" The run has consumed {training.samples:,} samples."
    if target and (schedule or training.megatron_schedule or not math.isclose(group.lr, group.peak_lr)):
        text += (
            f" The schedule is at step {training.iteration:,}, at a learning rate of {group.lr:g} from a peak of "
            f"{group.peak_lr:g}{f', and {schedule}' if schedule else ''}. Give {target} the same peak and shape."
        )
    remarks.note(" ".join(filter(None, (text, *more))))
    own = training.megatron_schedule
    if target and own.get("wd_incr_style", "constant") != "constant" and own["start_wd"] != own["end_wd"]:
        remarks.differ(
            TRAINING_SETTING,
            f"The run's weight decay moves from {own['start_wd']} to {own['end_wd']}, and {target} would hold it.",
        )


def frozen(idle: Sequence[str], parameters: Collection[str]) -> str:
    return f"Freeze {some(patterns(idle, parameters), 6)}, as the run did." if idle else ""


def untrained(training: Training, parameters: Collection[str]) -> str:
    """`training` is keyed by the target's `parameters`."""
    return frozen([name for name in parameters if name not in training.members], parameters)


def for_a_script(model: Model, training: Training) -> list[str]:
    """`training` is the model's, keyed by parameter. The groups are listed unless they are the usual ones."""
    parameters = live.parameters(model)
    if live.is_adapter(model):
        said = ["It holds the adapter alone, so build the script's peft model on the same base."]
    else:  # Without a table, buffers cannot be told from frozen parameters.
        said = [untrained(training, parameters)] if model.structure else []
    if (
        training.optimizers != [ADAMW]
        or uneven(training.groups)
        or not all(g.members for g in training.groups)
    ):
        said.append(f"Give it these groups: {described(training, parameters)}.")
    return said
