"""Reads a Universal Checkpoint's `zero` folder, which has a folder of whole tensors for each parameter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from reloom.containers.torch_file import read_torch_file
from reloom.errors import ReloomError
from reloom.layouts.deepspeed.folders import IDENTITY
from reloom.layouts.deepspeed.optimizer import groups_with_members, judge_step
from reloom.layouts.deepspeed.partitions import shape_groups
from reloom.layouts.one_save import require_own_name
from reloom.layouts.optimizers import loss_scales, records
from reloom.model.ledger import Ledger
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count

GLOBAL_STATE = "optimizer_state.pt"

_MOST_RANKS = 1 << 16
_SAMPLE = 4096


def read_universal(
    tag: Location, header: dict[Any, Any], model_file: Location, optimizer: bool, ledger: Ledger
) -> tuple[dict[str, Tensor], Training | None]:
    zero, flat = tag / "zero", shape_groups(header.get("param_shapes"), model_file)
    shapes = {name: shape for group in flat for name, shape in group.items()}
    ranks = count if is_count(count := header.get("dp_world_size")) else _MOST_RANKS
    value = partial(_value, ranks=ranks, ledger=ledger)
    masters = {name: value(zero / name / "fp32.pt", shape) for name, shape in shapes.items()}
    has_state = (zero / GLOBAL_STATE).is_file()
    if not optimizer:
        ledger.remarks.dropped |= {"zero/*/exp_avg*.pt": "training state, not read"} if has_state else {}
        return masters, None
    if not has_state:
        raise records.no_state(tag, f"there is no zero/{GLOBAL_STATE}")
    saved = read_torch_file(zero / GLOBAL_STATE).content
    saved = saved if isinstance(saved, dict) else {}
    _, groups = records.parts_of(
        {"state": {}, "param_groups": saved.get("param_groups")}, zero / GLOBAL_STATE
    )
    # Parameters that no group has are listed last.
    trained = flat[: sum(len(group["params"]) for group in groups)]
    states = {name: _state(zero / name, shapes[name], saved, value) for group in trained for name in group}
    training = records.training_from(states, groups_with_members(groups, trained, zero / GLOBAL_STATE), zero)
    judge_step(training.step, header, model_file, ledger.remarks)
    ledger.checks += [
        _Squares(tensor, str(zero / name)) for name, tensor in training.moments.get("exp_avg_sq", {}).items()
    ]
    return masters, replace(training, loss_scale=loss_scales.read(saved.get("loss_scaler"), zero))


@dataclass(frozen=True)
class _Squares:
    """Holds a second moment to its name, where the file does not say what it was saved as."""

    moment: Tensor
    where: str
    nbytes = 4 * _SAMPLE

    def run(self) -> None:
        if any((block < 0).any() for block in self.moment.blocks(0, min(self.moment.size, _SAMPLE))):
            raise ReloomError(
                f"{self.where}/exp_avg_sq.pt has negative values, so it is no mean of squares. "
                "The files were swapped, or one was copied over another.",
                code="damaged",
            )


def _state(
    folder: Location, shape: Shape, shared: dict[Any, Any], value: Callable[[Location, Shape], Tensor]
) -> dict[str, Any]:
    kinds = {name.removesuffix(".pt") for name in folder.names() if name.endswith(".pt")} - {"fp32"}
    records.kinds_in(kinds, folder)
    state: dict[str, Any] = {kind: value(folder / f"{kind}.pt", shape) for kind in kinds - {"step"}}
    match shared:
        case _ if "step" in kinds:
            state["step"] = read_torch_file(folder / "step.pt").content
        case {"optimizer_state_dict": {"state": {0: {"step": step}}}}:
            state["step"] = step
    return state


def _value(file: Location, shape: Shape, ranks: int, ledger: Ledger) -> Tensor:
    require_own_name(file, saved := read_torch_file(file), IDENTITY)
    tensor = saved.content.get("param") if isinstance(saved.content, dict) else saved.content
    # Stage 3 leaves it flat, and may leave the padding that evened out the ranks' shares.
    if not isinstance(tensor, Tensor) or not (tensor.shape == shape or tensor.shape >= (prod(shape),)):
        raise ReloomError(f"{file} does not hold a tensor of the shape {list(shape)}.", code="damaged")
    if tensor.shape != shape and (len(tensor.shape) != 1 or tensor.size >= prod(shape) + max(ranks, 1)):
        raise ReloomError(f"{file} has the shape {list(tensor.shape)}, not {list(shape)}.", code="damaged")
    ledger.thorough_checks += saved.checksums()
    return tensor if tensor.shape == shape else tensor.narrow(0, 0, prod(shape)).reshape(shape)
