"""The model as the ranks of the run held it, which is how their optimizers' buffers hold it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from reloom.errors import ReloomError
from reloom.layouts.megatron.placement.gathering import Rank
from reloom.layouts.megatron.placement.parameters import Placement
from reloom.layouts.megatron.placement.sharding import Ranks, Sharding, recorded_sharding
from reloom.layouts.megatron.tables.mamba2 import PATTERN, pattern_in
from reloom.model.config import Config, setting
from reloom.model.model import Model
from reloom.model.roles import VOCABULARY_ROLES, WORDS
from reloom.model.structure import MAX_LAYERS
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count

States = dict[Rank, dict[str, dict[str, Tensor]]]  # each parameter's master and moments

# The words of Megatron's names. Among siblings, the one whose word is earlier is registered first.
_WORDS = """weight bias embedding word_embeddings position_embeddings decoder layers input_layernorm self_attention
    linear_proj linear_qkv linear_q_proj linear_q_down_proj linear_q_up_proj linear_kv_down_proj linear_kv_up_proj
    q_layernorm k_layernorm kv_layernorm pre_mlp_layernorm mlp router experts shared_experts local_experts linear_fc1
    linear_fc2 final_layernorm output_layer"""
_RANK_OF_WORD = {word: rank for rank, word in enumerate(_WORDS.split())}
_RANK_OF_WORD |= {"layer_norm_weight": -2, "layer_norm_bias": -1}


def in_order(names: list[str]) -> tuple[list[str], bool]:
    """Orders them as `named_parameters` does, and tells whether that is known for all of them."""
    keys = {name: re.sub(r"(weight|bias)(?=[0-9])", r"\1.", name).split(".") for name in names}
    is_known = all(word in _RANK_OF_WORD or word.isdecimal() for words in keys.values() for word in words)
    ranks = {
        n: [int(w) if w.isdecimal() else _RANK_OF_WORD.get(w, 99) for w in words] for n, words in keys.items()
    }
    return sorted(names, key=ranks.__getitem__), is_known


def placement_of(model: Model, stored: Mapping[str, Tensor], ranks: Ranks, is_local: bool) -> Placement:
    structure = model.described("megatron")
    rows = stored[model.origins[WORDS][0]].shape[0]
    return Placement(structure.changed(vocab_size=rows), ranks, is_local)


def parameters_by_rank(
    model: Model, stored: Mapping[str, Tensor], args: Config, elsewhere: Collection[str]
) -> tuple[Placement, dict[Rank, dict[str, Tensor]]]:
    """The run's checkpoint must have whole tensors. The rows that pad the vocabulary have their stored values.

    The roles whose state is `elsewhere` are left out.
    """
    structure = model.described("megatron")
    is_local = args.get("transformer_impl") == "local"
    placement = placement_of(model, stored, _sharding(args, structure["layers"]), is_local)
    is_grouped = bool(args.get("moe_grouped_gemm")) and not is_local
    padded = {role: stored[model.origins[role][0]] for role in VOCABULARY_ROLES if role in model.weights}
    placement = replace(placement, is_grouped=is_grouped)
    places = (place for place in placement.places if place.binding.roles[0] not in elsewhere)
    trained = {place.name for place in places if place.binding.slots[0].trained}
    states = placement.cut({**model.weights, **padded})
    return placement, {r: {n: t for n, t in held.items() if n in trained} for r, held in states.items()}


def _sharding(args: Config, layers: int) -> Sharding:
    sizes = recorded_sharding(args)
    tp, pp, vpp, ep = (sizes.get(axis) or 1 for axis in ("tp", "pp", "vpp", "ep"))
    etp = sizes.get("etp") or tp
    counts = _stage_layers(args, layers, pp * vpp) if 0 < tp * pp * vpp * ep * etp <= 1 << 20 else []
    if not counts or len(counts) % pp or sum(counts) != layers or min(*counts, tp, pp, ep, etp) < 0:
        raise ReloomError("The run's args do not tell which layers each pipeline stage had.")
    return Sharding(tp, pp, ep, etp, len(counts) // pp, tuple(counts))


def _stage_layers(args: Config, layers: int, stages: int) -> list[int]:
    if layout := setting(args, "pipeline_model_parallel_layout", str, ""):
        for repeated in (r"\(([^()]{0,99})\)\*([0-9]{1,4})", r"(.)\*([0-9]{1,4})"):
            layout = re.sub(repeated, lambda found: found[1] * int(found[2]), layout[: 4 * MAX_LAYERS])
        return [stage.count("t") for stage in layout.split("|")]
    if (
        "|" in (pattern := setting(args, PATTERN, str, ""))
        and len(pattern_in(args).partition("/")[0]) == layers
    ):
        return [len(stage) for stage in pattern.partition("/")[0].split("|")]
    first, last = (args.get(f"decoder_{end}_pipeline_num_layers") for end in ("first", "last"))
    fixed = {stage: count for stage, count in ((0, first), (stages - 1, last)) if is_count(count)}
    # The embedding and the loss may each count as a layer.
    ends = [bool(args.get(f"account_for_{end}_in_pipeline_split")) for end in ("embedding", "loss")]
    each = (layers + sum(ends) - sum(fixed.values())) // max(1, stages - len(fixed))
    counts = [fixed.get(stage, each) for stage in range(stages)]
    counts[0] -= ends[0]
    counts[-1] -= ends[1]
    return counts


def by_role(model: Model, placement: Placement, states: States) -> dict[str, dict[str, Tensor]]:
    """A role that no rank has state for was frozen."""
    slots, found = model.described("megatron").slots, {}
    for kind in {kind: None for held in states.values() for of in held.values() for kind in of}:
        joined = placement.join({r: {n: of[kind] for n, of in held.items()} for r, held in states.items()})
        found[kind] = {r: joined[r].narrow(0, 0, slot.shape[0]) for r, slot in slots.items() if r in joined}
    return found
