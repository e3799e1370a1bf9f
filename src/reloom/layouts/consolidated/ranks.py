"""Joins and cuts the tensors of Meta's model-parallel ranks."""

import re
from collections.abc import Mapping, Sequence

from reloom.containers.torch_file import flatten, read_torch_file
from reloom.errors import ReloomError, some
from reloom.layouts.consolidated.folders import rank_file
from reloom.layouts.consolidated.names import EMBEDDING, cut_axis, is_key_or_value
from reloom.layouts.one_save import require_own_name
from reloom.model.ledger import Ledger
from reloom.model.structure import Structure
from reloom.storage.location import Location
from reloom.tensor.checks import Duplicate, same_bits
from reloom.tensor.lazy import Tensor, concat

Pieces = dict[str, list[Tensor]]  # each rank's, by name

_NAME_OF_RANK = re.compile(r"consolidated\.[0-9]+")
_FIRST = "layers.0.attention.{}.weight"


def read_pieces(files: Sequence[Location], ledger: Ledger) -> Pieces:
    pieces: Pieces = {}
    for rank, file in enumerate(files):
        saved = read_torch_file(file)
        require_own_name(file, saved, _NAME_OF_RANK)
        own = flatten(saved.content, file, skip=lambda name: name.endswith("_extra_state"))
        ledger.thorough_checks += saved.checksums(of=own.values())
        own = {name: tensor for name, tensor in own.items() if ledger.admits(name)}
        odd = sorted(own.keys() ^ pieces.keys()) or [
            name
            for name, (first, *_) in pieces.items()
            if (first.shape, first.dtype) != (own[name].shape, own[name].dtype)
        ]
        if rank and odd:
            raise ReloomError(
                f"{file} and {files[0].name} are not ranks of one model: they disagree on {some(odd)}.",
                code="damaged",
            )
        for name, tensor in own.items():
            pieces.setdefault(name, []).append(tensor)
    return pieces


def require_all_ranks(pieces: Pieces, query_rows: int, folder: Location) -> None:
    """No file records how many there are, but each has an equal share of the queries."""
    queries = pieces.get(_FIRST.format("wq"), [])
    rows = queries[0].shape[0] if queries and queries[0].shape else 0
    if rows and query_rows % rows == 0 and (wanted := query_rows // rows) > len(queries):
        raise ReloomError(
            f"{folder / rank_file(len(queries))} is missing: by params.json, each file is one of {wanted:,} ranks.",
            code="damaged",
        )


def distinct_kv_heads(pieces: Pieces, head_size: int) -> int | None:
    """Where each rank has one key/value head, neighbours may hold copies of it, which params.json counts too.

    The first layer tells, and joining verifies the others.
    """
    keys, values = (pieces.get(_FIRST.format(name), []) for name in ("wk", "wv"))
    if len(keys) < 2 or not values or keys[0].shape[:1] != (head_size,):
        return None

    def repeat(copies: int) -> bool:
        return all(same_bits(own[n], own[n - n % copies]) for own in (keys, values) for n in range(len(own)))

    return next(len(keys) // n for n in range(len(keys), 0, -1) if len(keys) % n == 0 and repeat(n))


def joined(pieces: Pieces, structure: Structure, ledger: Ledger) -> dict[str, Tensor]:
    """Llama 1 and 2 cut the embedding's columns, and Llama 3 its rows."""
    tensors = {}
    for name, own in pieces.items():
        axis = cut_axis(name, int(own[0].shape[1:] != (structure["hidden_size"],)))
        copies = len(own) if axis is None or len(own[0].shape) != 2 else 1
        if is_key_or_value(name) and own[0].shape[:1] == (structure["head_size"],):
            copies = max(copies, len(own) // structure["kv_heads"])
        for rank in (rank for rank in range(len(own)) if rank % copies):
            first = rank - rank % copies
            complaint = (
                f"{name} should be the same in {rank_file(first)} and {rank_file(rank)}, but it differs."
            )
            ledger.checks.append(Duplicate(own[rank], own[first], complaint))
        tensors[name] = concat(own[::copies], axis or 0) if len(own) > copies else own[0]
    return tensors


def cut(
    tensors: Mapping[str, Tensor], structure: Structure, ranks: int, embedding_axis: int
) -> list[dict[str, Tensor]]:
    """With more ranks than key/value heads, each rank gets a copy of the head that its queries use."""
    sizes = {"attention heads": structure["heads"], "rows of the MLP": structure["ffn_size"]}
    sizes["tokens"] = tensors[EMBEDDING].shape[0]
    for what, size in sizes.items():
        if size % ranks:
            raise ReloomError(f"--tp {ranks} does not divide the {size:,} {what}.", code="usage")
    if max(ranks, kv_heads := structure["kv_heads"]) % min(ranks, kv_heads):
        raise ReloomError(f"--tp {ranks} cannot share {kv_heads} key/value heads equally.", code="usage")
    shares: list[dict[str, Tensor]] = [{} for _ in range(ranks)]
    for name, tensor in tensors.items():
        axis = cut_axis(name, embedding_axis)
        parts = (
            [tensor]
            if axis is None
            else tensor.chunk(min(ranks, kv_heads) if is_key_or_value(name) else ranks, axis)
        )
        for rank, share in enumerate(shares):
            share[name] = parts[rank * len(parts) // ranks]
    return shares
