"""Puts ZeRO's flat partitions together again, as views of each rank's file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, TypeAlias

from reloom.containers.inert import Object
from reloom.containers.torch_file import TorchFile, flatten, read_torch_file, require_backed
from reloom.errors import ReloomError
from reloom.layouts.deepspeed.folders import IDENTITY, refuse_parallel
from reloom.layouts.deepspeed.optimizer import (
    flat_states,
    from_whole_matrices,
    groups_with_members,
    judge_step,
)
from reloom.layouts.one_save import require_own_name
from reloom.layouts.optimizers import loss_scales
from reloom.layouts.optimizers.records import one_step, training_from
from reloom.model.ledger import Ledger
from reloom.model.optimizers import MUON
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, Zeros, concat
from reloom.tensor.stored import checked_shape, is_count

MAX_GROUPS = 100_000

_STAGES = {"optimizer_states": 1, "gradients": 2, "weights": 3}
_WITHOUT_MASTERS = "In stages 1 and 2, move the optimizer files away to read the module's own weights."

Shapes: TypeAlias = dict[str, Shape]


@dataclass(frozen=True)
class _Rank:
    stage: int
    groups: list[Tensor]  # flat
    paddings: Any  # for each group, the elements to skip after each parameter
    old_shapes: Any  # until February 2022, param_shapes was kept here
    progress: dict[str, float]  # what shows how far training had come, and is the same on every rank
    sums: tuple[int, ...]  # of the groups, where the file has them
    optimizer: Any  # the state dict of the optimizer inside ZeRO
    saved: TorchFile


def read_masters(
    files: Sequence[Location], header: dict[Any, Any], model_file: Location, optimizer: bool, ledger: Ledger
) -> tuple[dict[str, Tensor], Training | None]:
    """Gives the weights that the optimizer trains and, if asked, its state. `header` is in `model_file`."""
    ranks = [_read_rank(file, len(files), optimizer, ledger) for file in files]
    first = ranks[0]
    for file, rank in zip(files, ranks, strict=True):
        if rank.stage != first.stage or [g.dtype for g in rank.groups] != [g.dtype for g in first.groups]:
            raise ReloomError(
                f"{file} and {files[0].name} are not of one save: their stage or groups differ.",
                code="damaged",
            )
    _require_one_step(files, ranks)
    judge_step(first.progress.get("step"), header, model_file, ledger.remarks)
    ledger.remarks.facts |= {"stage": first.stage, "ranks": len(ranks)}
    recorded = header.get("param_shapes") or first.old_shapes
    masters = _by_name(ranks, files, recorded, model_file)
    for file, rank in zip(files, ranks, strict=True):
        require_own_name(file, rank.saved, IDENTITY)
    if not optimizer:
        ledger.remarks.dropped["optimizer_state_dict"] = "training state, but for the master weights"
        return masters, None
    return masters, _training(ranks, files, shape_groups(recorded, model_file))


def _training(ranks: Sequence[_Rank], files: Sequence[Location], shapes: list[Shapes]) -> Training:
    first, tag = ranks[0], files[0].parent
    flat = [
        flat_states(rank.optimizer, len(rank.groups), file) for file, rank in zip(files, ranks, strict=True)
    ]
    groups = groups_with_members(flat[0].groups, shapes, files[0])
    steps = [step for state in flat for step in state.steps]
    counted = {"step": one_step(steps, tag)} if steps else {}
    states: dict[str, dict[str, Any]] = {name: dict(counted) for group in shapes for name in group}
    paddings = _paddings(None if first.stage == 3 else first.paddings, shapes, files[0])
    for number, (own, gaps) in enumerate(zip(shapes, paddings, strict=True)):
        shares = [rank.groups[number].size for rank in ranks]
        for kind in flat[0].moments[number]:
            vectors = [state.moments[number].get(kind) or Zeros((0,), FLOAT32) for state in flat]
            found = None
            if first.stage < 3 and kind in MUON.moments:
                found = from_whole_matrices(vectors, own, gaps, shares)
            if found is None:
                if any(vector.size < share for vector, share in zip(vectors, shares, strict=True)):
                    raise ReloomError(f"{tag} is damaged: {kind} does not fit the weights.", code="damaged")
                # Only the masters are saved without their padding.
                vectors = [vector.narrow(0, 0, share) for vector, share in zip(vectors, shares, strict=True)]
                found = (
                    _from_every_rank(own, vectors, files)
                    if first.stage == 3
                    else _cut_in_order(own, gaps, concat(vectors), 2 * len(ranks), tag)
                )
            for name, tensor in found.items():
                states[name][kind] = tensor
    scaler = first.saved.content["optimizer_state_dict"].get("loss_scaler")
    return replace(training_from(states, groups, files[0]), loss_scale=loss_scales.read(scaler, files[0]))


def _by_name(
    ranks: Sequence[_Rank], files: Sequence[Location], recorded: Any, model_file: Location
) -> dict[str, Tensor]:
    first, tag, groups = ranks[0], model_file.parent, shape_groups(recorded, model_file)
    if first.stage == 3:
        shapes = {name: shape for group in groups for name, shape in group.items()}
        return _from_every_rank(shapes, [concat(rank.groups) for rank in ranks], files)
    vectors = [concat(pieces) for pieces in zip(*(rank.groups for rank in ranks), strict=True)]
    slack = 2 * len(ranks)  # a group is padded to a multiple of this, and may or may not be trimmed again
    if isinstance(recorded, dict):
        groups = _regrouped(groups[0], vectors, slack, tag)
    if len(groups) != len(vectors):
        raise ReloomError(
            f"{tag} has {len(vectors)} groups of weights, but param_shapes lists {len(groups)}."
        )
    masters: dict[str, Tensor] = {}
    for shapes, vector, gaps in zip(
        groups, vectors, _paddings(first.paddings, groups, files[0]), strict=True
    ):
        masters |= _cut_in_order(shapes, gaps, vector, slack, tag)
    return masters


def _read_rank(file: Location, count: int, optimizer: bool, ledger: Ledger) -> _Rank:
    saved = read_torch_file(file)
    state = saved.content.get("optimizer_state_dict") if isinstance(saved.content, dict) else None
    if not isinstance(state, dict):
        raise ReloomError(f"{file} has no optimizer_state_dict.")
    if "local_sub_partitions_of_fp32_groups" in state:
        raise ReloomError(
            f"{file} has the sub-partitions of the first ZeRO 1, which record no names. {_WITHOUT_MASTERS}"
        )
    stage = state.get("zero_stage", 1)  # the bf16 optimizer is a stage 1 that does not say so
    if isinstance(stage, Object) and stage.args:  # an enum, which some Pythons pickle by name
        stage = _STAGES.get(stage.args[-1]) if type(stage.args[-1]) is str else stage.args[-1]
    if type(stage) is not int or stage not in (1, 2, 3):
        raise ReloomError(f"{file} is not of ZeRO stage 1, 2 or 3.")
    counts = state.get("partition_count")
    counts = counts if isinstance(counts, list) else [counts]
    if not counts or not all(map(is_count, counts)):
        raise ReloomError(f"{file} is damaged: it has no partition_count.", code="damaged")
    if len(set(counts)) > 1:
        refuse_parallel("expert", file.parent, "its groups have different numbers of partitions")
    if counts[0] != count:
        raise ReloomError(
            f"{file} is one of {counts[0]} partitions, but {file.parent.name} has {count} *_optim_states.pt files."
        )
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    groups = state.get(key)
    if not isinstance(groups, list) or not 0 < len(groups) <= MAX_GROUPS or not all(map(_is_flat, groups)):
        raise ReloomError(
            f"{file} is damaged: {key} is not a list of at most {MAX_GROUPS:,} vectors.", code="damaged"
        )
    if len({group.dtype for group in groups}) > 1:
        raise ReloomError(f"{file} is damaged: {key} has several dtypes.", code="damaged")
    require_backed(groups, file)
    checksums = saved.checksums(of=groups)
    ledger.thorough_checks += saved.checksums() if optimizer else checksums
    paddings, old_shapes = state.get("param_alignment_paddings"), saved.content.get("param_shapes")
    base = state.get("base_optimizer_state") or state.get("optimizer_state_dict")
    sums = tuple(checksum.expected for checksum in checksums)
    return _Rank(stage, groups, paddings, old_shapes, _progress(state, base), sums, base, saved)


def _progress(state: dict[Any, Any], base: Any) -> dict[str, float]:
    """torch's optimizers count steps in each parameter's state, and fused ones in each group."""
    first = _first(base.get("state") if isinstance(base, dict) else base)
    group = _first(base.get("param_groups")) if isinstance(base, dict) else {}
    scaler = state.get("loss_scaler")
    found = {
        "step": first.get("step", group.get("step", state.get("base_optimizer_state_step"))),
        "learning rate": group.get("lr"),
        "loss scaler's step": scaler.fields.get("cur_iter") if isinstance(scaler, Object) else None,
    }
    numbers: dict[str, Any] = {
        name: v.read().item() if isinstance(v, Tensor) and v.size == 1 else v for name, v in found.items()
    }
    return {
        name: value for name, value in numbers.items() if type(value) in (int, float) and abs(value) < 1e18
    }


def _first(records: Any) -> dict[Any, Any]:
    listed = records.values() if isinstance(records, dict) else records if isinstance(records, list) else ()
    return next((record for record in listed if isinstance(record, dict)), {})


def _require_one_step(files: Sequence[Location], ranks: Sequence[_Rank]) -> None:
    seen: dict[tuple[int, ...], Location] = {}
    for file, rank in zip(files, ranks, strict=True):
        for name, value in rank.progress.items():
            if (expected := ranks[0].progress.get(name, value)) != value:
                raise ReloomError(
                    f"{file} and {files[0].name} are not of one save: the {name} is {value:.10g} in one "
                    f"and {expected:.10g} in the other.",
                    code="damaged",
                )
        if rank.sums and (twin := seen.setdefault(rank.sums, file)) != file:
            raise ReloomError(f"{file} holds the same weights as {twin.name}: one is a copy.", code="damaged")


def _is_flat(value: object) -> bool:
    return isinstance(value, Tensor) and len(value.shape) == 1


def shape_groups(recorded: Any, file: Location) -> list[Shapes]:
    """Before October 2021 one map served all groups."""
    maps = [recorded] if isinstance(recorded, dict) else recorded
    if not isinstance(maps, list) or not maps or not all(isinstance(shapes, dict) for shapes in maps):
        raise ReloomError(f"{file} has no param_shapes to tell the flat weights apart. {_WITHOUT_MASTERS}")
    groups, seen = [], set[str]()
    for shapes in maps:
        for name in shapes:
            if type(name) is not str or name in seen:
                raise ReloomError(
                    f"{file} is damaged: it lists {name} twice, or that is not a name.", code="damaged"
                )
            seen.add(name)
        groups.append({name: _shape(size, f"{file}: {name}") for name, size in shapes.items()})
    return groups


def _shape(size: Any, where: str) -> Shape:
    is_torch_size = isinstance(size, Object) and size.args
    return checked_shape(size.args[0] if is_torch_size else size, where)


def _regrouped(shapes: Shapes, vectors: list[Tensor], slack: int, tag: Location) -> list[Shapes]:
    """Divides one old map between the groups by their lengths."""
    is_padded = sum(map(prod, shapes.values())) != sum(vector.size for vector in vectors)
    waiting, groups = list(reversed(shapes.items())), []
    for vector in vectors[:-1]:
        group, room = {}, vector.size
        while waiting and prod(waiting[-1][1]) <= room:
            name, group[name] = waiting.pop()
            if is_padded and room < slack:
                raise ReloomError(f"{tag} does not record whether {name} ends one group or starts the next.")
            room -= prod(group[name])
        groups.append(group)
    return [*groups, dict(reversed(waiting))]


def _paddings(recorded: Any, groups: list[Shapes], file: Location) -> list[list[int]]:
    if recorded is None:
        return [[0] * len(group) for group in groups]
    if isinstance(recorded, list) and all(isinstance(gaps, list) for gaps in recorded):
        fits = list(map(len, recorded)) == list(map(len, groups))
        if fits and all(is_count(gap) for gaps in recorded for gap in gaps):
            return recorded
    raise ReloomError(
        f"{file} is damaged: param_alignment_paddings does not fit param_shapes.", code="damaged"
    )


def _cut_in_order(
    shapes: Shapes, gaps: list[int], vector: Tensor, slack: int, tag: Location
) -> dict[str, Tensor]:
    """Stages 1 and 2: a group is its parameters end to end, and the ranks share it out."""
    sizes = [size for shape, gap in zip(shapes.values(), gaps, strict=True) for size in (prod(shape), gap)]
    needed = sum(sizes[:-1])
    if not needed <= vector.size < sum(sizes) + slack:
        raise ReloomError(
            f"{tag}: the ranks hold {vector.size:,} values of a group whose parameters take {needed:,}. "
            "Its files are damaged, or not of one save.",
            code="damaged",
        )
    pieces = vector.split([*sizes[:-1], vector.size - needed])
    return {
        name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces[::2], strict=False)
    }


def _from_every_rank(shapes: Shapes, vectors: list[Tensor], files: Sequence[Location]) -> dict[str, Tensor]:
    """Stage 3: each rank has an equal share of every parameter."""
    shares = [_share(shape, len(vectors)) for shape in shapes.values()]
    for file, vector in zip(files, vectors, strict=True):
        if vector.size != sum(shares):
            raise ReloomError(
                f"{file} holds {vector.size:,} values, but its share of the parameters is {sum(shares):,}. "
                "It is damaged, or of another save, or its weights were offloaded to NVMe.",
                code="damaged",
            )
    by_parameter = zip(*(vector.split(shares) for vector in vectors), strict=True)
    return {name: _joined(p, shape) for (name, shape), p in zip(shapes.items(), by_parameter, strict=False)}


def _share(shape: Shape, ranks: int) -> int:
    return -(-prod(shape) // ranks)


def _joined(pieces: Sequence[Tensor], shape: Shape) -> Tensor:
    return concat(pieces).narrow(0, 0, prod(shape)).reshape(shape)


def frozen_parameters(
    files: Sequence[Location], first: TorchFile, ranks: int, ledger: Ledger
) -> dict[str, Tensor]:
    """Stage 3 keeps the shares of these in each rank's model file, in the training dtype."""
    if not first.content.get("frozen_param_shapes"):
        return {}
    shapes = shape_groups([first.content["frozen_param_shapes"]], files[0])[0]
    if len(files) != ranks:
        raise ReloomError(
            f"{files[0].parent} has {len(files)} *_model_states.pt files, but its frozen weights lie in {ranks}."
        )
    pieces: dict[str, list[Tensor]] = {name: [] for name in shapes}
    for rank, file in enumerate(files):
        saved = read_torch_file(file) if rank else first
        step = saved.content.get("global_steps") if isinstance(saved.content, dict) else None
        if is_count(step) and step != first.content.get("global_steps"):
            raise ReloomError(
                f"{file} and {files[0].name} are not of one save: their steps differ.", code="damaged"
            )
        held = flatten(
            saved.content.get("frozen_param_fragments") if isinstance(saved.content, dict) else {}, file
        )
        require_own_name(file, saved, IDENTITY)
        ledger.thorough_checks += saved.checksums(of=held.values())
        for name, shape in shapes.items():
            piece = held.get(name)
            if not piece or piece.shape != (_share(shape, ranks),):
                raise ReloomError(f"{file} lacks its share of the frozen parameter {name}.")
            if rank and piece.dtype != pieces[name][0].dtype:
                raise ReloomError(
                    f"{file} and {files[0].name} are not of one save: {name} has two dtypes.", code="damaged"
                )
            pieces[name].append(piece)
    return {name: _joined(pieces[name], shape) for name, shape in shapes.items()}
