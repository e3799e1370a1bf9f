"""`convert --check`: reads the written files as any user would, and holds them to the plan."""

from collections.abc import Iterator

from reloom.compare.finite_values import NOT_FINITE, FiniteDuplicate
from reloom.compare.sweep import failures
from reloom.errors import ReloomError, StorageError, some
from reloom.families.setting_differences import setting_differences
from reloom.layouts.base import Layout
from reloom.model.model import Model
from reloom.model.source import Source
from reloom.opening.checkpoints import Opening
from reloom.storage.location import Location
from reloom.tensor.checks import Duplicate
from reloom.tensor.stored import whole_file
from reloom.workers.threads import Progress, Workers


def check_output(
    model: Model,
    source: Source,
    layout: Layout,
    folder: Location,
    workers: Workers,
    progress: Progress,
    scratch: str | None = None,
) -> list[str]:
    """Raises ReloomError unless `folder` holds `model` bit for bit, and every checksum and every
    redundant copy, in it and in the source, is right. Returns warnings."""
    needs_base = layout.adapter == "with its base" or (source.is_adapter and model.training)
    base = source.base if needs_base else None
    try:
        output = Opening(optimizer=bool(model.training), unmerged=layout.adapter, base=base).model(folder)
    except StorageError:
        raise
    except ReloomError as refusal:
        raise _failure(f"the output cannot be read back: {refusal}") from None
    if output.source.layout != layout.name:
        raise _failure(f"the output reads back as {output.source.layout}, not as {layout.name}.")
    for problem in _structural_problems(model, output):
        raise _failure(problem)
    planned, found = ({**each.weights, **each.moments} for each in (model, output))
    roles = list(planned)
    checks = [
        *(
            FiniteDuplicate(found[role], tensor, f"{role} reads back with other values.")
            for role, tensor in planned.items()
        ),
        *(
            Duplicate(whole_file(folder / name), file, f"{name} differs from the source's.")
            for name, file in model.companions.items()
        ),
        *output.source.checks,
        *output.source.thorough_checks,
        *source.thorough_checks,
    ]
    not_finite = set()
    for index, complaint in failures(checks, "Reading back", workers, progress, scratch=scratch):
        if complaint.code != NOT_FINITE:
            raise _failure(str(complaint))
        not_finite.add(index)
    names = some(roles[index] for index in sorted(not_finite))
    return (
        [f"NaN or infinite values, as in the source: {names}. `reloom inspect --values` counts them."]
        if names
        else []
    )


def _failure(problem: str) -> ReloomError:
    return ReloomError(f"--check failed: {problem}", code="check_failed")


def _structural_problems(planned: Model, found: Model) -> Iterator[str]:
    by_name = planned.structure is None  # then the config is carried whole
    for setting in setting_differences(planned, found):
        if setting.arithmetic or by_name:
            yield f"the setting {setting.name} is {setting.a!r}, but reads back as {setting.b!r}."
    if lost := [role for role in planned.tensors if role not in found.tensors]:
        yield f"the output lacks {some(lost)}."
    if added := [role for role in found.tensors if role not in planned.tensors]:
        yield f"the output holds tensors that the source lacks: {some(added)}."
    if shifted := planned.centred ^ found.centred:
        yield f"{some(sorted(shifted))} read back with another offset."
    if planned.training and found.training:
        for name, ours, theirs in planned.training.differences(found.training):
            yield f"the optimizer's {name} is {ours!r}, but reads back as {theirs!r}."
    if odd := planned.moments.keys() ^ found.moments.keys():
        yield f"only the output or only the source has {some(sorted(odd))}."
    others = {**found.weights, **found.moments}
    for role, tensor in {**planned.weights, **planned.moments}.items():
        other = others[role]
        if (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
            yield (
                f"{role} is {tensor.dtype.name} {list(tensor.shape)}, "
                f"but reads back as {other.dtype.name} {list(other.shape)}."
            )
