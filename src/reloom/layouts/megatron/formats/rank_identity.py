"""Holds each per-rank file to its folder's name, by what the file says of itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.placement.sharding import Ranks
from reloom.layouts.megatron.settings.args import MAPPED
from reloom.layouts.megatron.settings.refused import REFUSED
from reloom.layouts.one_save import MIXED_FILES
from reloom.model.config import Config
from reloom.model.remarks import Remarks
from reloom.storage.location import Location
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor

_OF_THE_RUN = sorted(MAPPED | REFUSED | {"seed", "world_size", "tensor_model_parallel_size"})
_SAMPLED = ("linear_fc1.weight", "linear_fc1.weight0", "dense_h_to_4h.weight")  # cut by TP, EP and PP alike


@dataclass(frozen=True)
class RankFile:
    file: Location
    tp: int
    pp: int
    ep: int
    chunks: dict[int, dict[str, Tensor]]  # by virtual stage
    args: dict[str, Any]


def require_one_run(files: Sequence[RankFile], ranks: Ranks, remarks: Remarks) -> None:
    first = files[0]
    for file in files[1:]:
        for name in _OF_THE_RUN:
            if (own := repr(file.args.get(name))) != (wanted := repr(first.args.get(name))):
                raise ReloomError(
                    f"{file.file} is from another run than {first.file}: its {name} is {own:.60}, not {wanted:.60}.",
                    code="damaged",
                )
    # Converters often store one rank's args in every file, so only numbers that differ are believed.
    if len({repr(file.args.get("rank")) for file in files}) > 1:
        for file in files:
            _require_place(file, ranks)
    else:
        _require_distinct(files, remarks)


def global_rank(ranks: Ranks, tp: int, pp: int, ep: int) -> dict[str, int]:
    """Gives the args by which a file says which it is, as in the smallest job that has these ranks."""
    stage = ranks.stage_size
    within = next(rank for rank in range(tp, stage, ranks.tp) if rank // ranks.etp % ranks.ep == ep)
    return {"rank": pp * stage + within, "world_size": stage * ranks.pp}


def _require_place(file: RankFile, ranks: Ranks) -> None:
    rank, world = file.args.get("rank"), file.args.get("world_size")
    if type(rank) is not int or type(world) is not int or world <= 0 or world % (ranks.stage_size * ranks.pp):
        return
    tp, pp, ep = rank % ranks.tp, rank // (world // ranks.pp), rank // ranks.etp % ranks.ep
    if _has_another_order(file.args):
        pp, ep = file.pp, file.ep
    if (tp, pp, ep) != (file.tp, file.pp, file.ep):
        raise ReloomError(
            f"{file.file} was written by rank {rank}, whose folder is {ranks.folder(tp, pp, ep)}. "
            "The folders were swapped, or one was copied over another.",
            code="damaged",
        )


def _has_another_order(args: Config) -> bool:
    return bool(args.get("use_tp_pp_dp_mapping") or args.get("encoder_pipeline_model_parallel_size"))


def _require_distinct(files: Sequence[RankFile], remarks: Remarks) -> None:
    seen: dict[bytes, RankFile] = {}
    for file in files:
        samples = _samples(file)
        start = b"".join(next(tensor.blocks(0, min(64, tensor.size))).tobytes() for tensor in samples)
        other = seen.setdefault(start, file)
        if other is file or not any(start) or not all(map(same_bits, samples, _samples(other))):
            continue
        if file.ep == other.ep:
            raise ReloomError(
                f"{file.file} is a copy of {other.file}, and not its own rank's part.", code="damaged"
            )
        remarks.differ(
            MIXED_FILES,
            f"{file.file.parent.name} has the same experts as {other.file.parent.name}. "
            "Unless they were just made from one MLP, it is a copy.",
        )


def _samples(file: RankFile) -> list[Tensor]:
    state = file.chunks[min(file.chunks)]
    experts = [name for name in state if ".experts." in name and name.endswith(_SAMPLED)]
    others = (
        name for name in state if name.endswith((*_SAMPLED, "linear_proj.weight")) and ".experts." not in name
    )
    return [state[name] for name in (*experts[:1], *islice(others, 1)) if state[name].size]
