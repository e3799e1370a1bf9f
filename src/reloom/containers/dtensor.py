"""The DTensors in files that each rank saved with `torch.save`, joined again. Their classes are never imported."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from reloom.containers.inert import Global, Object
from reloom.errors import ReloomError
from reloom.tensor.boxes import Shape
from reloom.tensor.checks import Check, Duplicate
from reloom.tensor.lazy import Tensor, concat
from reloom.tensor.stored import checked_shape, is_count


@dataclass(frozen=True)
class Share:
    """What one rank has of a tensor."""

    local: Tensor
    shape: Shape  # of the whole
    coordinates: Shape  # of the rank, on each axis of the mesh
    axes: tuple[int | None, ...]  # of the tensor, that each axis of the mesh cuts; None where it repeats it


def share_in(value: Any, name: str, rank: int, where: object) -> Share:
    """A plain tensor is the same on every rank."""
    match value:
        case Tensor():
            return Share(value, value.shape, (rank,), (None,))
        case Object(args=(_, Global(name="DTensor"), (_, _, shape, *_), (_, dict(state)) | dict(state))):
            match state:
                case {
                    "_local_tensor": Tensor() as local,
                    "_spec": Object(
                        fields={
                            "mesh": Object(fields={"_coordinate_on_dim": at}),
                            "placements": [*placements],
                        }
                    ),
                } if isinstance(at, list | tuple) and len(at) == len(placements):
                    whole = checked_shape(
                        shape.args[0] if isinstance(shape, Object) and shape.args else shape, where
                    )
                    axes = tuple(_axis(placement, len(whole), name, where) for placement in placements)
                    return Share(local, whole, checked_shape(at, where), axes)
    kind = value.kind if isinstance(value, Object) else type(value).__name__
    raise ReloomError(f"{where}: {name} is neither a tensor nor a DTensor that reloom can read, but {kind}.")


def _axis(placement: Any, rank: int, name: str, where: object) -> int | None:
    match placement:
        case Object(maker=Global(name="Replicate")):
            return None
        case Object(maker=Global(name="Shard"), fields={"dim": axis}) if is_count(axis) and axis < rank:
            return axis
    kind = placement.kind.rpartition(".")[2] if isinstance(placement, Object) else "unknown"
    raise ReloomError(f"{where}: {name} has the placement {kind}; reloom reads Shard and Replicate.")


def joined(shares: Sequence[Share], name: str, replicas: list[Check]) -> Tensor:
    """Adds to `replicas` the checks that what ranks repeat is equal."""
    first = shares[0]
    misfit = ReloomError(f"The ranks' parts of {name} do not fit together: the files are not of one save.")
    if any((s.shape, s.axes, s.local.dtype) != (first.shape, first.axes, first.local.dtype) for s in shares):
        raise misfit

    def along(axis: int, members: Sequence[Share]) -> Tensor:
        if axis == len(first.axes):
            if len(members) > 1:
                raise misfit
            return members[0].local
        by_place: dict[int, list[Share]] = {}
        for share in members:
            by_place.setdefault(share.coordinates[axis], []).append(share)
        parts = [along(axis + 1, by_place[place]) for place in sorted(by_place)]
        if (cut := first.axes[axis]) is not None:
            return concat([part for part in parts if part.size] or parts[:1], cut)
        complaint = f"{name} should be the same on every rank that repeats it, but it differs."
        replicas.extend(Duplicate(copy, parts[0], complaint) for copy in parts[1:])
        return parts[0]

    try:
        whole = along(0, shares)
    except (ValueError, IndexError):
        raise misfit from None
    if whole.shape != first.shape:
        raise misfit
    return whole
