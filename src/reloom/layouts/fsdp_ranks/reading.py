"""Joins the ranks' state dicts, and those of their optimizers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from reloom.containers.dtensor import Share, joined, share_in
from reloom.containers.torch_file import TorchFile, read_torch_file, require_backed
from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.request import Request
from reloom.layouts.base import Adapter
from reloom.layouts.fsdp_ranks.flat import unflattened, units_of
from reloom.layouts.fsdp_ranks.folders import HF_FILES, IDENTITY, named_step, rank_files, ranks_folder
from reloom.layouts.nearby_config import config_near
from reloom.layouts.one_save import MIXED_FILES, require_own_name
from reloom.layouts.optimizers import live, records
from reloom.layouts.optimizers.adapters import with_named_state
from reloom.layouts.optimizers.attaching import with_hf_state
from reloom.layouts.optimizers.numbering import Reading, named
from reloom.layouts.optimizers.order import Order
from reloom.layouts.peft.in_saves import saved_adapter
from reloom.layouts.saves import unfinished_torch_file
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import Tensor


def read(path: Location, request: Request, ledger: Ledger) -> Model | Adapter:
    folder = ranks_folder(path)
    files = rank_files(folder, "model")
    if not files:
        raise ReloomError(f"{folder} holds no file of the ranks of its world size.")
    saved = [_open(file, ledger) for file in files]
    ranks = [each.content for each in saved]
    stored = _join(ranks, files, ledger)
    for file, each in zip(files, saved, strict=True):
        require_own_name(file, each, IDENTITY)
    position = _position(files)
    ledger.add(stored)
    ledger.remarks.facts["ranks"] = len(files)

    def state_of(names: Iterable[str]) -> Training:
        first = next(iter(ranks[0]))
        like = [share_in(held[first], str(first), rank, files[rank]) for rank, held in enumerate(ranks)]
        state = _state(folder, {name: stored[name] for name in names}, like, request, ledger)
        return _at(position, state, folder, ledger.remarks)

    def with_adapters_state(model: Model) -> Model:
        own = {model.origins[name][0] for name in model.weights}
        return with_named_state(model, state_of(filter(own.__contains__, stored)), ledger)

    if adapter := saved_adapter(request, ledger):
        return replace(adapter, resumed=with_adapters_state)
    config = config_near([folder / HF_FILES if HF_FILES in folder.names() else folder], request, ledger)
    model = read_hf_names(ledger, config, request.by_name)
    if request.optimizer:
        return with_hf_state(model, stored, state_of(_parameters(model, stored)), config, ledger)
    return model


def _open(file: Location, ledger: Ledger) -> TorchFile:
    saved = read_torch_file(file)
    if not isinstance(saved.content, dict):
        raise ReloomError(f"{file} does not hold a state dict.")
    ledger.thorough_checks += saved.checksums()
    return saved


def _position(models: Sequence[Location]) -> int | None:
    """Gives the scheduler's count, which each rank's extra_state records, and refuses ranks that disagree on it."""
    found: dict[int, Location] = {}
    for file in (model.parent / model.name.replace("model", "extra_state", 1) for model in models):
        extra = None if unfinished_torch_file([file]) else read_torch_file(file).content
        if isinstance(extra, dict) and (count := records.position_in(extra.get("lr_scheduler"), -1)) >= 0:
            found.setdefault(count, file)
    if len(found) > 1:
        (one, file), (other, second), *_ = found.items()
        raise ReloomError(
            f"{file} and {second.name} are not of one save: the step is {one:,} in one and {other:,} in the other.",
            code="damaged",
        )
    return next(iter(found), None)


def _at(position: int | None, training: Training, folder: Location, remarks: Remarks) -> Training:
    """In each of its own steps, verl takes as many of Adam's as it has mini-batches."""
    named = named_step(folder)
    step = named if position is None else position
    taken = training.step or step or 0
    if step and (taken % step or named not in (None, step)):
        remarks.differ(
            MIXED_FILES,
            f"The save is of step {named or step:,}, its scheduler has taken {step:,} and its optimizer "
            f"{taken:,}. Unless the run skipped steps, they are not of one save.",
        )
    return replace(training, iteration=taken if position is None else position)


def _join(ranks: Sequence[dict[Any, Any]], files: Sequence[Location], ledger: Ledger) -> dict[str, Tensor]:
    shares = []
    for rank, (file, held) in enumerate(zip(files, ranks, strict=True)):
        if held.keys() != ranks[0].keys():
            raise ReloomError(f"{file} and {files[0].name} are not of one save: they hold other tensors.")
        shares.append({str(name): share_in(value, str(name), rank, file) for name, value in held.items()})
        require_backed((share.local for share in shares[-1].values()), file)
    return {name: joined([held[name] for held in shares], name, ledger.thorough_checks) for name in shares[0]}


def _parameters(model: Model, stored: dict[str, Tensor]) -> list[str]:
    """A state dict lists them in the order in which the optimizer numbers them."""
    if model.structure is None:
        return list(stored)
    trained = {name for role in live.trained_roles(model) for name in model.origins[role]}
    return [name for name in stored if name in trained]


def _state(
    folder: Location, weights: dict[str, Tensor], like: list[Share], request: Request, ledger: Ledger
) -> Training:
    files = rank_files(folder, "optim")
    if not files:
        raise records.no_state(folder, "there is no optim_world_size_*_rank_*.pt")
    ranks = []
    for file in files:
        require_own_name(file, saved := _open(file, ledger), IDENTITY)
        ranks.append(records.parts_of(saved.content, file))
    groups, units = ranks[0][1], units_of(list(weights))
    is_flat = len(units) < len(weights) and [len(group["params"]) for group in groups] == [len(units)]
    names = [unit[0] for unit in units if unit] if is_flat else list(weights)
    if [group["params"] for group in groups] == [list(range(len(names)))]:
        members: Sequence[Sequence[str]] = [names]
    else:
        members = _inferred(ranks[0], weights, request, files[0])
    numbers = {
        n: name
        for g, own in zip(groups, members, strict=True)
        for n, name in zip(g["params"], own, strict=True)
    }
    held = [
        {name: states[number] for number, name in numbers.items() if isinstance(states.get(number), dict)}
        for states, _ in ranks
    ]
    for file, states in zip(files, held, strict=True):
        for state in states.values():
            records.kinds_in(state, file)
    steps = [state.get("step") for states in held for state in list(states.values())[:1]]
    steps += [state.get("step") for state in held[0].values()]
    if any(step is not None for step in steps):
        records.one_step(steps, folder)
    whole: dict[str, dict[str, Any]] = {}
    for kind in records.optimizer_of(groups[0], files[0]).moments:
        parts = [{name: state.get(kind) for name, state in states.items()} for states in held]
        moments = {} if is_flat else _join(parts, files, ledger)
        for unit in units if is_flat else ():
            flat = [of_rank.get(unit[0]) for of_rank in parts]
            moments |= unflattened(flat, like, {name: weights[name] for name in unit}, ledger.thorough_checks)
        for name, moment in moments.items():
            whole.setdefault(name, dict(held[0][names[0] if is_flat else name]))[kind] = moment
    return records.training_from(
        whole, [(groups[0], list(weights))] if is_flat else list(zip(groups, members, strict=True)), files[0]
    )


def _inferred(
    saved: tuple[dict[Any, Any], list[dict[Any, Any]]],
    weights: dict[str, Tensor],
    request: Request,
    file: Location,
) -> Reading:
    """This is for a run that froze some parameters or had several groups. FSDP2's moments know their whole shapes."""
    states, groups = saved

    def shape(state: Any) -> Shape | None:
        if not isinstance(state, dict) or not state:
            return None
        return share_in(state[records.kinds_in(state, file)[0]], "a moment", 0, file).shape

    wanted = [[shape(states.get(number)) for number in group["params"]] for group in groups]
    return named(Order(list(weights)), {name: t.shape for name, t in weights.items()}, wanted, request, file)
