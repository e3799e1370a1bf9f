"""Finds and opens the per-rank files of one iteration, and refuses a set that lacks a rank."""

from dataclasses import dataclass
from typing import Any

from reloom.containers.torch_file import TorchFile, flatten, read_torch_file
from reloom.errors import ReloomError, some
from reloom.layouts.megatron.formats.folders import RANK_FOLDER
from reloom.layouts.megatron.formats.precore import is_precore
from reloom.layouts.megatron.formats.rank_identity import RankFile, require_one_run
from reloom.layouts.megatron.placement.sharding import Ranks
from reloom.layouts.megatron.reading import args_in, drop_training_state
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

RANK_FILE = "model_optim_rng.pt"


@dataclass(frozen=True)
class RankFiles:
    args: dict[str, Any]
    version: float
    ranks: Ranks
    files: list[RankFile]


def open_rank_files(folder: Location, ledger: Ledger) -> RankFiles:
    found = [match for match in map(RANK_FOLDER.fullmatch, folder.names()) if match]
    numbers = {match[0]: [int(number) for number in match.groups() if number] for match in found}
    if not found:
        raise ReloomError(
            f"{folder} is not one of Megatron's mp_rank_* folders, and holds none. Only they tell a file's rank. "
            f"The file of a run on one rank belongs at mp_rank_00/{RANK_FILE}."
        )
    _, first = _open(folder / found[0][0])
    args = args_in(first.content)
    ranks = _recorded_ranks(args) if "tensor_model_parallel_size" in args else _evident_ranks(folder, numbers)
    _require_all(folder, ranks, numbers)
    files = []
    for name, (tp, *rest) in numbers.items():
        file, saved = _open(folder / name)
        if _iteration(saved) != _iteration(first):
            raise ReloomError(f"{file} is from another iteration than {found[0][0]}.")
        chunks = _chunks(file, saved.content)
        drop_training_state(saved.content, ledger)
        if (folder / name / "distrib_optim.pt").is_file():
            ledger.drop("distrib_optim.pt", "training state, not read")
        ledger.thorough_checks += saved.checksums([t for chunk in chunks.values() for t in chunk.values()])
        pp, ep = rest[0] if ranks.pp > 1 else 0, rest[-1] if ranks.ep > 1 else 0
        files.append(RankFile(file, tp, pp, ep, chunks, args_in(saved.content)))
    require_one_run(files, ranks, ledger.remarks)
    if args and any(is_precore(chunk) for chunk in files[0].chunks.values()):
        args = args | {"use_legacy_models": True}
    return RankFiles(args, setting(first.content, "checkpoint_version", float, 0.0), ranks, files)


def _open(rank_folder: Location) -> tuple[Location, TorchFile]:
    older = rank_folder / "model_rng.pt"
    file = older if older.is_file() and not (rank_folder / RANK_FILE).is_file() else rank_folder / RANK_FILE
    saved = read_torch_file(file)
    if not isinstance(saved.content, dict):
        raise ReloomError(f"{file} is not a Megatron checkpoint: it does not hold a dict.")
    return file, saved


def _iteration(saved: TorchFile) -> int | None:
    iteration = saved.content.get("iteration")
    return iteration if isinstance(iteration, int) else None


def _chunks(file: Location, saved: dict[Any, Any]) -> dict[int, dict[str, Tensor]]:
    chunks: dict[int, dict[str, Tensor]] = {}
    by_key: dict[str, dict[str, Tensor]] = {}
    for key in saved:
        if isinstance(key, str) and key.startswith("model"):
            number = key.removeprefix("model") or "0"
            if not (number.isascii() and number.isdigit() and len(number) < 6) or int(number) in chunks:
                raise ReloomError(f"{file} has the entry {key}, which reloom does not know.")
            chunks[int(number)] = by_key[key] = {}
    if not chunks:
        raise ReloomError(f"{file} has no `model` entry.")
    # In one walk, so that one state dict cannot stand for thousands of stages.
    states = {key: saved[key] for key in by_key}
    for name, tensor in flatten(states, file, skip=lambda name: "_extra_state" in name).items():
        key, _, inner = name.partition(".")
        by_key[key][inner] = tensor
    return chunks


def _recorded_ranks(args: Config) -> Ranks:
    tp = setting(args, "tensor_model_parallel_size", int)
    return Ranks(
        tp=tp,
        pp=setting(args, "pipeline_model_parallel_size", int, 1) or 1,
        ep=setting(args, "expert_model_parallel_size", int, 1) or 1,
        etp=(args.get("num_experts") and setting(args, "expert_tensor_parallel_size", int, tp)) or tp,
    )


def _evident_ranks(folder: Location, numbers: dict[str, list[int]]) -> Ranks:
    """The folders' names must tell, where there are no args to ask."""
    tp, *rest = (max(column) + 1 for column in zip(*numbers.values(), strict=False))
    if len(rest) != 1:
        pp, ep = rest or (1, 1)
        return Ranks(tp, pp, ep, tp)
    # One number may be a stage or an expert rank. Only expert ranks each have both ends of the model.
    file, saved = _open(folder / next(iter(numbers)))
    has_end = any("final_" in name for chunk in _chunks(file, saved.content).values() for name in chunk)
    return Ranks(tp, 1, rest[0], tp) if has_end else Ranks(tp, rest[0], 1, tp)


def _require_all(folder: Location, ranks: Ranks, numbers: dict[str, list[int]]) -> None:
    sizes = f"TP {ranks.tp}, PP {ranks.pp}, EP {ranks.ep}"
    if ranks.tp % ranks.etp:
        raise ReloomError(
            f"{folder}: expert TP {ranks.etp} does not divide TP {ranks.tp}, so ranks overwrote each other's files."
        )
    if ranks.tp * ranks.pp * ranks.ep > 1 << 16:
        raise ReloomError(f"{folder}: {sizes} is past the limit of 2^16 ranks.")
    wanted = [ranks.folder(tp, pp, ep) for pp in range(ranks.pp) for tp, ep in ranks.within_stage()]
    if missing := [name for name in wanted if name not in numbers]:
        raise ReloomError(f"{folder} was saved with {sizes}, but lacks {some(missing)}.")
    if stray := sorted(numbers.keys() - wanted):
        raise ReloomError(f"{folder} was saved with {sizes}, so {some(stray)} must be from another run.")
