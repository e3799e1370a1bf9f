"""One rank's part of a live Megatron-Core model, and where it stands among the others."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import distributed, nn

from reloom.errors import ReloomError
from reloom.families.request import Request
from reloom.layouts.megatron.placement.gathering import Rank, gather
from reloom.layouts.megatron.placement.sharding import Ranks
from reloom.layouts.megatron.reading import model_from
from reloom.layouts.megatron.settings.args import structure_of
from reloom.layouts.megatron.settings.plain_form import in_plain_form
from reloom.live.megatron.adapters import Scales, adapters_in, merged
from reloom.live.megatron.arguments import live_args
from reloom.live.megatron.wide_norms import with_whole_norms
from reloom.live.placeholders import Live, Parameter, plain
from reloom.live.world import World
from reloom.model.differences import describe_losses, differences
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.roles import Kind
from reloom.model.structure import Structure
from reloom.tensor.lazy import Tensor

# The groups of Megatron's in which the ranks hold one whole copy of the experts, and of all else.
_EXPERTS_GROUP, _DENSE_GROUP = "tp_ep_pp", "mp"


def _stages(thing: object) -> list[Any]:
    return list(thing) if isinstance(thing, list | tuple) else [thing]


def _layers_of(wrapped: Any) -> Iterator[Any]:
    """Its DDP and float16 wrappers, and last the model."""
    yield wrapped
    if isinstance(inner := getattr(wrapped, "module", None), nn.Module):
        yield from _layers_of(inner)


def is_megatron(thing: object) -> bool:
    if "megatron.core" not in sys.modules or not _stages(thing):
        return False
    base = import_module("megatron.core.transformer.module").MegatronModule
    return all(isinstance([*_layers_of(stage)][-1], base) for stage in _stages(thing))


class MegatronPart(Live):
    def __init__(self, model: object) -> None:
        stages = [list(_layers_of(stage)) for stage in _stages(model)]
        self._wrappers = [wrapper for layers in stages for wrapper in layers[:-1]]
        self.chunks = [layers[-1] for layers in stages]
        self.module, self.world = self.chunks[0], World.of_the_job()
        # A vision model holds its language model.
        self.texts = [getattr(chunk, "language_model", chunk) for chunk in self.chunks]
        self.kind: Kind = "decoder" if hasattr(self.texts[0], "decoder") else "encoder"

    def _require_known(self) -> None:
        if not all(hasattr(getattr(text, self.kind, None), "layers") for text in self.texts):
            raise ReloomError(
                f"Of Megatron's live models, reloom knows GPT, BERT and hybrids, and not {type(self.module).__name__}."
            )
        stages = self.texts[0].config.virtual_pipeline_model_parallel_size or 1
        if [getattr(text, "vp_stage", None) or 0 for text in self.texts] != list(range(stages)):
            raise ReloomError(
                f"The model has {stages} virtual stages. Give the list of all of them, in order."
            )

    @property
    def ranks(self) -> Ranks:
        config = self.texts[0].config
        tp = config.tensor_model_parallel_size
        etp = config.expert_tensor_parallel_size or tp
        return Ranks(tp, config.pipeline_model_parallel_size, config.expert_model_parallel_size, etp)

    @property
    def stage(self) -> int:
        return self._rank_in("pp")

    def _rank_in(self, kind: str) -> int:
        group = getattr(self.texts[0].pg_collection, kind, None)
        return 0 if group is None else int(group.rank())

    def groups(self) -> Mapping[str, distributed.ProcessGroup]:
        found = {
            kind: getattr(self.texts[0].pg_collection, kind, None) for kind in (_DENSE_GROUP, _EXPERTS_GROUP)
        }
        return {kind: group for kind, group in found.items() if group is not None}

    def settle(self) -> None:
        """With `--overlap-param-gather`, a step's new weights are otherwise gathered by the next forward pass."""
        for wrapper in self._wrappers:
            if getattr(getattr(wrapper, "ddp_config", None), "overlap_param_gather", False):
                wrapper.start_param_sync(force_sync=True)

    def parameters(self) -> tuple[dict[Hashable, Parameter], Scales]:
        """They are keyed by the rank whose part each is, and its name. An expert's tensor-parallel rank is not the
        others'."""
        self._require_known()
        tp, etp, pp, ep = map(self._rank_in, ("tp", "expt_tp", "pp", "ep"))
        found: dict[Hashable, Parameter] = {}
        scales: Scales = {}
        for number, chunk in enumerate(self.chunks):
            dense, expert = Rank(tp, pp, 0, number), Rank(etp, pp, ep, number)
            for name, value in chunk.state_dict(keep_vars=True).items():
                if torch.is_tensor(value) and "_extra_state" not in name:
                    rank, group = (expert, _EXPERTS_GROUP) if ".experts." in name else (dense, _DENSE_GROUP)
                    found[rank, name] = Parameter(name, plain(name, value), group)
            scales |= {(expert if ".experts." in name else dense, name): s for name, s in adapters_in(chunk)}
        return found, scales

    def args(self) -> dict[str, Any]:
        """Gives them as a run of this model would record them, with no vocabulary."""
        return live_args(self.module, self.texts[0])

    def model(
        self, tensors: Mapping[Any, Tensor], notes: Sequence[Scales], request: Request, ledger: Ledger
    ) -> Model:
        if not request.given:
            raise ReloomError(
                "A live model does not know its vocabulary. Name its Hugging Face config with config=."
            )
        states: dict[Rank, dict[str, Tensor]] = {}
        for (rank, name), tensor in tensors.items():
            states.setdefault(rank, {})[name] = tensor
        args, scales = self.args(), {key: scale for each in notes for key, scale in each.items()}
        # It is then only the length of the run's samples.
        if args["position_embedding_type"] != "learned_absolute":
            args["max_position_embeddings"] = (
                request.stated("max_position_embeddings") or args["max_position_embeddings"]
            )
        whole = with_whole_norms(merged(states, scales, ledger), args, self.ranks.tp)
        ledger.add(gather(whole, self.ranks, args.get("num_experts") or 0).tensors)
        model = model_from(args, request, ledger, self.ranks)
        self._require_same(model.described("a live Megatron model"))
        return model

    def structure(self, vocab_size: int) -> Structure:
        """Gives what the model's own settings say, which is all but its heads."""
        return structure_of(in_plain_form(self.args()), self.kind, vocab_size)

    def _require_same(self, read: Structure) -> None:
        """A stream compares no values, so nothing else would show that a config ties two different matrices."""
        told_by_tensors = {
            name: read[name] for name in ("parts", "labels", "token_types", "prediction_layers")
        }
        if losses := differences(self.structure(read["vocab_size"]).changed(**told_by_tensors), read):
            raise ReloomError(
                f"config= describes another model than the live one:{describe_losses(losses)}\n"
                "Give the live model's own values with set=."
            )
