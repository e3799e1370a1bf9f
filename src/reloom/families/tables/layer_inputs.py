"""The names and keys of Gemma 4's feed-forward blocks, and of the inputs that they take in."""

from typing import Any

from reloom.errors import Unmapped
from reloom.families.tables.decoder import MLP
from reloom.model.blocks.layer_inputs import ClosingExperts, ClosingMlp
from reloom.model.config import Config, Derived, Fields, Key, Setting, only_with, setting
from reloom.model.layering import PerLayer
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

OUTSIDE = [
    Rule("model.embed_tokens_per_layer", "layer_inputs.words"),
    Rule("model.per_layer_model_projection", "layer_inputs.projection"),
    Rule("model.per_layer_projection_norm", "layer_inputs.norm"),
]
_CLOSING = [
    Rule("post_feedforward_layernorm", "output_norm"),
    Rule("per_layer_input_gate", "input_gate"),
    Rule("per_layer_projection", "input_up"),
    Rule("post_per_layer_input_norm", "input_norm"),
    Rule("layer_scalar", "layer_scale.weight"),
]
_EXPERTS = [
    Rule("router.proj", "router"),
    Rule("router.scale", "router_input_scale.weight"),
    Rule("router.per_expert_scale", "expert_scales.weight"),
    Rule("pre_feedforward_layernorm_2", "norm"),
    Rule("experts.gate_up_proj", Pack("experts.{}.gate.weight", "experts.{}.up.weight"), stacked=True),
    Rule("experts.down_proj", "experts.{}.down.weight", stacked=True),
    Rule("post_feedforward_layernorm_2", "experts_output_norm"),
    Rule("pre_feedforward_layernorm", "shared_norm"),
    *within("mlp.", "shared.", MLP),
    Rule("post_feedforward_layernorm_1", "shared_output_norm"),
]
LAYER = [
    *within("", "mlp.", [Rule("pre_feedforward_layernorm", "norm"), *_CLOSING]),
    *within("", "moe.", [*_EXPERTS, *_CLOSING]),
]


def _read_feed(config: Config, fields: Fields) -> Fields:
    if not setting(config, "enable_moe_block", bool, False):
        return {"feed": ClosingMlp}
    if isinstance(fields["ffn_size"], PerLayer):
        raise Unmapped("reloom has no table for use_double_wide_mlp together with enable_moe_block.")
    return {"feed": ClosingExperts, "shared_expert_size": fields["ffn_size"], "router_normalised": True}


def _write_feed(structure: Structure) -> dict[str, Any]:
    size = structure["shared_expert_size"]
    return {"enable_moe_block": size > 0} | ({"intermediate_size": size} if size else {})


SETTINGS: list[Setting] = [
    Key("hidden_size_per_layer_input", "layer_input_size", default=256),
    Key("vocab_size_per_layer_input", "layer_input_tokens", default=262144),
    Derived(("enable_moe_block",), _read_feed, _write_feed),
    only_with(
        ClosingExperts,
        [
            Key("num_experts", "experts"),
            Key("top_k_experts", "experts_per_token"),
            Key("moe_intermediate_size", "expert_size"),
        ],
    ),
]

_BOTH_WAYS = "use_bidirectional_attention"


def _read_beside_towers(config: Config, fields: Fields) -> Fields:
    filler = setting(config, "pad_token_id", int, 0) if fields.get("layer_input_size") else 0
    return {"vision_both_ways": config.get(_BOTH_WAYS) == "vision", "vision_filler": filler}


def _write_beside_towers(structure: Structure) -> dict[str, Any]:
    filler = {"pad_token_id": structure["vision_filler"]} if structure["layer_input_size"] else {}
    return filler | ({_BOTH_WAYS: "vision"} if structure["vision_both_ways"] else {})


# These keys of the language model's config act only on what a tower gives it.
BESIDE_TOWERS = Derived((), _read_beside_towers, _write_beside_towers)
