"""Reads per-rank files."""

from reloom.families.request import Request
from reloom.layouts.megatron.formats.folders import iteration_folder
from reloom.layouts.megatron.formats.precore import core_name, in_head_order, is_precore
from reloom.layouts.megatron.formats.rank_files import RankFiles, open_rank_files
from reloom.layouts.megatron.optimizer.reading import with_rank_state
from reloom.layouts.megatron.placement.gathering import Rank, gather
from reloom.layouts.megatron.placement.sharding import recorded_sharding
from reloom.layouts.megatron.reading import describes_model, given_model, model_from
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    folder = iteration_folder(path)
    run = open_rank_files(folder, ledger)
    heads, experts = _counts(run.args, request)
    files = {Rank(file.tp, file.pp, file.ep, chunk): file for file in run.files for chunk in file.chunks}
    states = {rank: file.chunks[rank.chunk] for rank, file in files.items()}
    is_bert = any(name.startswith("lm_head.") for state in states.values() for name in state)
    states = {
        rank: _from_precore(s, run, heads, is_bert) if is_precore(s) else s for rank, s in states.items()
    }
    gathered = gather(states, run.ranks, experts, lambda rank: files[rank].file)
    ledger.add(gathered.tensors)
    ledger.thorough_checks += gathered.replicas
    ledger.remarks.facts |= {"iteration": folder.name, **recorded_sharding(run.args)}
    ledger.remarks.facts["names"] = "local" if gathered.is_local else "transformer_engine"
    model = model_from(run.args, request, ledger, run.ranks)
    return (
        with_rank_state(model, run, gathered.tensors, gathered.is_local, ledger)
        if request.optimizer
        else model
    )


def _counts(args: Config, request: Request) -> tuple[int, int]:
    if not describes_model(args):
        structure, _, _ = given_model(request, Ledger())
        return structure["heads"], structure["experts"]
    return setting(args, "num_attention_heads", int, 1), setting(args, "num_experts", int, 0)


def _from_precore(state: dict[str, Tensor], run: RankFiles, heads: int, is_bert: bool) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in state.items():
        new = core_name(name, "encoder" if is_bert else "decoder")
        is_qkv = "query_key_value" in name
        # Of two names for one tensor, the second keeps its own, for which no rule has a place.
        renamed[name if new in renamed else new] = (
            in_head_order(name, tensor, run.version, heads // run.ranks.tp) if is_qkv else tensor
        )
    return renamed
