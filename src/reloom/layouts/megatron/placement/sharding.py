"""How a model is spread over ranks: tensor, pipeline and expert parallelism."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.base import Options
from reloom.layouts.megatron.settings.args import tables_for
from reloom.layouts.megatron.tables.mamba2 import PATTERN, pattern_for
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.blocks.sparse_attention import SparseAttention
from reloom.model.config import Config
from reloom.model.structure import Structure

_SIZE_ARGS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


@dataclass(frozen=True)
class Ranks:
    tp: int
    pp: int
    ep: int
    etp: int

    @property
    def stage_size(self) -> int:
        """Gives the fewest ranks that a stage can have."""
        return math.lcm(self.tp, self.etp * self.ep)

    def within_stage(self) -> list[tuple[int, int]]:
        """Gives the TP and EP rank of each file of a stage. Its experts are cut as for rank `tp % etp`."""
        return sorted({(rank % self.tp, rank // self.etp % self.ep) for rank in range(self.stage_size)})

    def folder(self, tp: int, pp: int, ep: int) -> str:
        return f"mp_rank_{tp:02d}" + f"_{pp:03d}" * (self.pp > 1) + f"_{ep:03d}" * (self.ep > 1)


@dataclass(frozen=True)
class Sharding(Ranks):
    vpp: int
    stage_layers: tuple[int, ...]  # in the model's order: chunk 0 of every stage, then chunk 1

    @property
    def first_layers(self) -> list[int]:
        return [0, *accumulate(self.stage_layers[:-1])]

    def args(self, structure: Structure) -> dict[str, Any]:
        args: dict[str, Any] = {_SIZE_ARGS["tp"]: self.tp, _SIZE_ARGS["pp"]: self.pp}
        if structure.has(Experts):
            args |= {_SIZE_ARGS["ep"]: self.ep, _SIZE_ARGS["etp"]: self.etp}
        if self.tp > 1 and structure.has(SparseAttention):  # Megatron builds it in no other way
            args["sequence_parallel"] = True
        counts = self.stage_layers
        if structure.has(Mamba2):  # a hybrid's pattern marks its stages, virtual ones too
            return args | {PATTERN: pattern_for(structure, self.first_layers)}
        if len(set(counts)) == 1:
            return args | {_SIZE_ARGS["vpp"]: self.vpp if self.vpp > 1 else None}
        if self.vpp == 1 and all(counts) and len(set(counts[1:-1])) <= 1:
            return args | {
                "decoder_first_pipeline_num_layers": counts[0],
                "decoder_last_pipeline_num_layers": counts[-1],
            }
        stages = "|".join(f"t*{count}" if count > 1 else "t" * count for count in counts)
        return args | {"pipeline_model_parallel_layout": f"E{stages}{'m' * structure['prediction_layers']}L"}


def recorded_sharding(args: Config) -> dict[str, int]:
    shown = {
        axis: args.get(name)
        for axis, name in _SIZE_ARGS.items()
        if args.get("num_experts") or "e" not in axis
    }
    return {axis: size for axis, size in shown.items() if type(size) is int}


def sharding_for(structure: Structure, options: Options) -> Sharding:
    """Gives what the options ask for, if Megatron can run the model that way."""
    tp, vpp, ep = options.tp or 1, options.vpp or 1, options.ep or 1
    has_biased_experts = structure.has(Experts) and structure["mlp_bias"]
    etp = options.etp or (1 if has_biased_experts else tp)
    pp = options.pp or max(1, len(options.stage_layers or ()) // vpp)
    for name, things in (count for table in tables_for(structure) for count in table.cut_by):
        _require_divisible(structure[name], things, tp, "--tp")
    if (groups := structure["kv_heads"]) % tp and tp % groups:
        raise ReloomError(f"--tp {tp} is neither a divisor nor a multiple of the {groups} key/value heads.")
    if has_biased_experts and etp > 1:
        raise ReloomError(f"Megatron cannot cut experts that have biases, so --etp must be 1, not {etp}.")
    if structure.has(Experts):
        _require_divisible(structure["experts"], "experts", ep, "--ep")
    elif ep > 1 or etp != tp or options.grouped_gemm:
        raise ReloomError(
            "--ep, --etp and --grouped-gemm apply to a model with experts, and this one has none."
        )
    if vpp > 1 and pp == 1:
        raise ReloomError(f"--vpp {vpp} needs --pp of 2 or more.")
    return Sharding(tp, pp, ep, etp, vpp, _stage_layers(structure["layers"], pp, vpp, options.stage_layers))


def _require_divisible(count: int, things: str, ranks: int, flag: str) -> None:
    if count % ranks:
        raise ReloomError(f"{flag} {ranks} does not divide the model's {count} {things}.")


def _stage_layers(layers: int, pp: int, vpp: int, given: tuple[int, ...] | None) -> tuple[int, ...]:
    stages, asked = pp * vpp, f"--pp {pp}" + (f" --vpp {vpp}" if vpp > 1 else "")
    if given is not None:
        if len(given) != stages or sum(given) != layers:
            raise ReloomError(
                f"--stage-layers has {len(given)} stages and {sum(given)} layers; "
                f"{asked} makes {stages} stages, and the model has {layers} layers."
            )
        return given
    if stages > layers:
        raise ReloomError(f"{asked} makes {stages} stages, but the model has only {layers} layers.")
    each, spare = divmod(layers, stages)
    if spare:
        # The two ends also hold the embedding and the head, so the middle gets the spare layers.
        example = ",".join(str(each + (0 < stage <= spare)) for stage in range(stages))
        raise ReloomError(
            f"{asked} does not divide the model's {layers} layers. Say how to split them, "
            f"for example with --stage-layers {example}."
        )
    return (each,) * stages
