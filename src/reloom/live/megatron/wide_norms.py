"""Norms across all heads of queries or keys. Checkpoints hold them whole, but a live rank has only its own heads'."""

from reloom.layouts.megatron.placement.gathering import Rank, States
from reloom.layouts.megatron.providers import provider_of
from reloom.model.config import Config
from reloom.tensor.lazy import Tensor, concat

_NAMES = (".q_layernorm.weight", ".k_layernorm.weight")


def _are_cut(args: Config) -> bool:
    return bool(provider_of(args).fixed.get("qk_norm_across_heads"))


def with_whole_norms(states: States, args: Config, tp: int) -> States:
    def whole(rank: Rank, name: str) -> Tensor:
        return concat([states[rank._replace(tp=other)][name] for other in range(tp)])

    return {
        rank: {
            **state,
            **{name: whole(rank, name) for name in state if name.endswith(_NAMES) and _are_cut(args)},
        }
        for rank, state in states.items()
    }


def with_cut_norms(states: States, args: Config, tp: int) -> States:
    return {
        rank: {
            **state,
            **{n: t.chunk(tp)[rank.tp] for n, t in state.items() if n.endswith(_NAMES) and _are_cut(args)},
        }
        for rank, state in states.items()
    }
