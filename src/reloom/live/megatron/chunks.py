"""What one rank's part of a live Megatron-Core GPT model is, and where it stands among the others."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import distributed, nn

from reloom.errors import ReloomError
from reloom.layouts.megatron.gathering import Rank
from reloom.layouts.megatron.sharding import Ranks
from reloom.layouts.megatron.spellings import args_from_config
from reloom.layouts.megatron.tables.positions import LLAMA3

T = TypeVar("T")


def chunks_of(thing: object) -> list[Any]:
    """The virtual stages of a Megatron model, without their DDP and float16 wrappers; none for anything else."""
    if "megatron.core" not in sys.modules:
        return []
    base = import_module("megatron.core.transformer.module").MegatronModule
    chunks: list[Any] = list(thing) if isinstance(thing, list | tuple) else [thing]
    for number in range(len(chunks)):
        while isinstance(getattr(chunks[number], "module", None), nn.Module):
            chunks[number] = chunks[number].module
    return chunks if all(isinstance(chunk, base) for chunk in chunks) else []


def from_every_rank(value: T) -> list[T]:
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


@contextmanager
def on_all_ranks() -> Iterator[None]:
    """A failure in the block on any rank is raised on all, so that none goes on to wait for the others."""
    try:
        yield
    except Exception as failure:
        from_every_rank((str(failure), getattr(failure, "code", "refused")))
        raise
    for rank, failed in enumerate(from_every_rank(None)):
        if failed:
            raise ReloomError(f"On rank {rank}: {failed[0]}", code=failed[1])


@dataclass(frozen=True)
class Part:
    """This rank's part of the model."""

    chunks: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.chunks[0], import_module("megatron.core.models.gpt").GPTModel):
            raise ReloomError(
                f"Of Megatron's live models, reloom knows GPTModel, and not {type(self.chunks[0]).__name__}."
            )

    @property
    def ranks(self) -> Ranks:
        config = self.chunks[0].config
        tp = config.tensor_model_parallel_size
        etp = config.expert_tensor_parallel_size or tp
        return Ranks(tp, config.pipeline_model_parallel_size, config.expert_model_parallel_size, etp)

    @property
    def stage(self) -> int:
        return int(import_module("megatron.core.parallel_state").get_pipeline_model_parallel_rank())

    def parameters(self) -> dict[tuple[Rank, str], torch.Tensor]:
        """By the rank whose part each is, and its name. An expert's tensor-parallel rank is not the others'."""
        state = import_module("megatron.core.parallel_state")
        tp, etp = state.get_tensor_model_parallel_rank(), state.get_expert_tensor_parallel_rank()
        pp, ep = self.stage, state.get_expert_model_parallel_rank()
        found = {}
        for number, chunk in enumerate(self.chunks):
            for name, value in chunk.state_dict(keep_vars=True).items():
                if torch.is_tensor(value) and "_extra_state" not in name:
                    if type(value.data) is not torch.Tensor or value.is_meta:
                        raise ReloomError(
                            f"{name} is a {type(value.data).__name__} on {value.device}, and not plain memory."
                        )
                    found[Rank(etp if ".experts." in name else tp, pp, ep, number), name] = value.data
        return found

    def args(self) -> dict[str, Any]:
        """As a run of this model would record them, with no vocabulary."""
        model, config = self.chunks[0], self.chunks[0].config
        fields = {
            "seq_length": model.max_sequence_length,
            "share_embeddings_and_output_weights": model.share_embeddings_and_output_weights,
            "position_embedding_type": model.position_embedding_type,
            "rotary_base": model.rotary_base,
            "rotary_percent": model.rotary_percent,
            **_stretching(model),
            **vars(config),  # latent attention has its rope here
        }
        fields.pop("vocab_size", None)  # a provider of Megatron-Bridge has one, with or without padding
        return args_from_config(fields, config.activation_func.__name__)


def _stretching(model: Any) -> dict[str, Any]:
    rope = getattr(model, "rotary_pos_emb", None)
    linear = {"seq_len_interpolation_factor": getattr(rope, "seq_len_interpolation_factor", None)}
    if rope is None or not model.rotary_scaling:
        return linear
    # The model keeps no factor for llama3's rope, so it is worked out from what became of the slowest frequency.
    plain = model.rotary_base ** (1 / len(rope.inv_freq) - 1)
    turns = LLAMA3["original_max_position_embeddings"] * plain / math.tau
    low, high = LLAMA3["low_freq_factor"], LLAMA3["high_freq_factor"]
    kept = max(0.0, (turns - low) / (high - low))  # the share of it that is not divided
    factor = (1 - kept) / (float(rope.inv_freq[-1]) / plain - kept) if kept < 1 else None
    return linear | {"rope_scaling": True, "rope_scaling_factor": factor and round(factor, 3)}
