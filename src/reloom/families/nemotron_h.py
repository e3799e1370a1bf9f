"""Nemotron-H, with and without experts. Each of its layers is a single block."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.decoder import MLP, UNUSED, decoder_family, stored_under
from reloom.families.mixtures import grouped_routing
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, only_with, setting
from reloom.model.layering import single_blocks, symbols_of
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

_PATTERN, _LISTED = "hybrid_override_pattern", "layers_block_type"
_SYMBOLS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
_NO_LIMIT = [(0, float("inf")), [0, float("inf")], [0, {"__float__": "Infinity"}]]


def _read_layers(config: Config, fields: Fields) -> Fields:
    listed = config.get(_LISTED) or config.get("layer_types")
    if listed is None:
        return single_blocks(setting(config, _PATTERN, str), _PATTERN)
    if not isinstance(listed, list) or not all(str(kind) in _SYMBOLS for kind in listed):
        raise ReloomError(f"The setting {_LISTED} must list {', '.join(_SYMBOLS)}.")
    return single_blocks("".join(_SYMBOLS[kind] for kind in listed), _LISTED)


def _write_layers(structure: Structure) -> dict[str, Any]:
    """In the spelling that both transformers and NVIDIA's code on the Hub read."""
    pattern = symbols_of(structure.each("mixer"), structure.each("feed"))
    return {_PATTERN: pattern, "num_hidden_layers": len(pattern)}


_EXPERTS: list[Setting] = [
    Key("n_routed_experts", "experts", default=8, also="num_local_experts"),
    Key("num_experts_per_tok", "experts_per_token", default=2),
    Key("moe_intermediate_size", "expert_size", default=7688),
    Key("moe_shared_expert_intermediate_size", "shared_expert_size", default=7688),
    Key("moe_latent_size", "expert_latent_size", default=0, null=0),
    *grouped_routing(groups=1, top_groups=1, scale=1.0),
]

_MIXER = [
    Rule("in_proj", Pack("mamba.gate", "mamba.value", "mamba.write", "mamba.read", "mamba.step")),
    Rule("conv1d", Pack("mamba.value_conv", "mamba.write_conv", "mamba.read_conv")),
    Rule("dt_bias", "mamba.step.bias"),
    Rule("A_log", "mamba.log_decay.weight"),
    Rule("D", "mamba.skip.weight"),
    Rule("norm", "mamba.output_norm"),
    Rule("out_proj", "mamba.output"),
    *(Rule(f"{role[0]}_proj", f"attention.{role}") for role in ("query", "key", "value", "output")),
    *within("", "mlp.", MLP),
    Rule("gate", "moe.router"),
    Rule("gate.e_score_correction_bias", "moe.selection.bias"),
    Rule("fc1_latent_proj", "moe.latent_down"),
    Rule("fc2_latent_proj", "moe.latent_up"),
    *within("experts.{}.", "moe.experts.{}.", MLP),
    *within("shared_experts.", "moe.shared.", MLP),
]

_AS_IN_MEMORY = decoder_family(
    "nemotron_h",
    "NemotronH",
    settings=[
        Derived((_PATTERN, _LISTED, "layer_types", "num_hidden_layers"), _read_layers, _write_layers),
        Key("layer_norm_epsilon", "norm_eps", "mamba_norm_eps", default=1e-5),
        Key("mlp_hidden_act", "activation", default="relu2"),
        Key("mlp_bias", "mlp_bias", default=False),
        Key("mamba_num_heads", "mamba_heads", default=128),
        Key("mamba_head_dim", "mamba_head_size", default=64),
        Key("n_groups", "mamba_groups", default=8, also="mamba_n_groups"),
        Key("ssm_state_size", "mamba_state_size", default=128),
        Key("conv_kernel", "mamba_kernel", default=4, also="mamba_d_conv"),
        only_with(Experts, _EXPERTS),
        Usually("mamba_hidden_act", "silu"),
        Usually("time_step_limit", *_NO_LIMIT),
        Usually("mamba_dt_limit", *_NO_LIMIT),
    ],
    layer=[
        *(Rule("norm", f"{block}.norm") for block in ("mamba", "attention", "mlp", "moe")),
        *within("mixer.", "", _MIXER),
    ],
    outside=[Rule("model.embeddings", "embedding.words"), Rule("model.norm_f", "final_norm")],
    live=[
        Rule(f"mixer.experts.{part}_proj", f"moe.experts.{{}}.{part}.weight", stacked=True)
        for part in ("up", "down")
    ],
    defaults=dict.fromkeys(
        ("num_hidden_layers", "hidden_act", "rms_norm_eps", "rope_theta", "rope_scaling"), UNUSED
    )
    | {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096},
    gated=False,
    positions="none",
    router_score="sigmoid",
    router_selection_bias=True,
)

NEMOTRON_H = stored_under("backbone.", _AS_IN_MEMORY)
