"""What MaxText computes with given flags, and the flags that come nearest to a model."""

from typing import Any

from reloom.errors import ReloomError, some
from reloom.layouts.maxtext import BLOCKS, rope
from reloom.layouts.maxtext.flags import DEFAULTS, USUAL, Flags, spelt
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Fields, setting
from reloom.model.differences import Differences, differences
from reloom.model.layering import per_layer
from reloom.model.structure import MAX_LAYERS, Structure

GEMMAS = ("gemma2", "gemma3")
PERIODS = {"gemma2": 2, "gemma3": 6, "gpt_oss": 2}  # The last layer of each period has no window.

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu_new", "relu": "relu"}
_DEEPSEEK_ROUTING = ("deepseek3", "kimi-k2")
_GEMMAS_EPSILON = 1e-6  # The norms of a layer have it, whatever the flag says.
_SIZES = {
    "hidden_size": "base_emb_dim",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "vocab_size": "vocab_size",
}


def block_of(model_type: object) -> str:
    if not isinstance(model_type, str) or model_type not in BLOCKS:
        raise ReloomError(f"reloom knows MaxText's names for {', '.join(BLOCKS)}, not for {model_type}.")
    return BLOCKS[model_type]


def model_type_of(flags: Flags) -> str:
    for model_type, block in BLOCKS.items():
        if block == flags["decoder_block"]:
            return model_type
    raise ReloomError(
        f"reloom has no table for decoder_block={flags['decoder_block']:.40}. It has: {', '.join(BLOCKS.values())}."
    )


def structure_of(flags: Flags) -> Structure:
    if unusual := [f"{name}={spelt(flags[name])}" for name in USUAL if flags[name] != USUAL[name]]:
        raise ReloomError(f"The run has {some(unusual)}, which reloom has no counterpart for.")
    block, is_tied = flags["decoder_block"], flags["logits_via_embedding"]
    layers = setting(flags, "base_num_decoder_layers", int) * (2 if block == "gemma2" else 1)
    if layers > MAX_LAYERS:
        raise ReloomError(f"The run has {layers:,} layers; the limit is {MAX_LAYERS:,}.")
    fields: Fields = {name: setting(flags, flag, int) for name, flag in _SIZES.items()}
    fields |= {"kind": "decoder", "parts": frozenset({"lm_head"}), "positions": "rotary", "layers": layers}
    fields |= {"norm": "rms", "norm_eps": flags["normalization_layer_epsilon"], "other": {}}
    fields |= {"tied": is_tied, "logit_cap": flags["final_logits_soft_cap"] if is_tied else 0.0}
    period = PERIODS.get(block, 1)
    windows = [flags["sliding_window_size"] if (n + 1) % period else 0 for n in range(layers)]
    fields |= {"window": per_layer(windows), **rope.settings_of(flags, windows)}
    fields |= _latent_attention(flags, fields) if block == "deepseek" else _attention(flags, fields)
    return Structure.of(fields | _feed(flags, fields))


def _attention(flags: Flags, fields: Fields) -> Fields:
    block = flags["decoder_block"]
    if flags["attention_type"] != "global":
        fields["other"]["attention_type"] = flags["attention_type"]
    found = {
        "mixer": Attention,
        "head_size": setting(flags, "head_dim", int),
        "qkv_bias": flags["attention_bias"] and block in ("qwen2", "gpt_oss"),
        "attention_output_bias": flags["attention_bias"] and block == "gpt_oss",
        "attention_sinks": flags["attention_sink"],
        "qk_norm": block == "gemma3" or (flags["use_qk_norm"] and block.startswith("qwen")),
        "attention_cap": flags["attn_logits_soft_cap"] if block in ("llama2", *GEMMAS) else 0.0,
    }
    if block not in GEMMAS:
        return found
    if fields["norm_eps"] != _GEMMAS_EPSILON:
        fields["other"]["normalization_layer_epsilon"] = fields["norm_eps"]
    if flags["model_name"] == "gemma3-27b":
        found["attention_scale_size"] = fields["hidden_size"] // fields["heads"]
    is_normed = flags["use_post_attn_norm"] and flags["use_post_ffw_norm"]
    return found | {"norm_eps": _GEMMAS_EPSILON, "scaled_embedding": True, "output_norms": is_normed}


def _latent_attention(flags: Flags, fields: Fields) -> Fields:
    if not rope.is_interleaved(flags):
        fields["other"]["rope_interleave"] = False
    if flags["mtp_num_layers"] and not flags["mtp_norm_main_hidden_state"]:
        fields["other"]["mtp_norm_main_hidden_state"] = False
    rotated = setting(flags, "qk_rope_head_dim", int)
    return {
        "mixer": LatentAttention,
        "head_size": setting(flags, "qk_nope_head_dim", int) + rotated,
        "rotated_head_size": rotated,
        "value_head_size": setting(flags, "v_head_dim", int),
        "query_rank": setting(flags, "q_lora_rank", int, 0),
        "kv_rank": setting(flags, "kv_lora_rank", int),
        "attention_cap": flags["attn_logits_soft_cap"],
        "prediction_layers": setting(flags, "mtp_num_layers", int, 0),
    }


def _feed(flags: Flags, fields: Fields) -> Fields:
    block, (gate, *rest) = flags["decoder_block"], flags["mlp_activations"] or [""]
    activation = "quick_gelu" if (block, gate) == ("gpt_oss", "sigmoid") else _ACTIVATIONS.get(gate)
    if rest != ["linear"] or not activation or (block == "gpt_oss") != (activation == "quick_gelu"):
        raise ReloomError(
            f"reloom has no counterpart for mlp_activations={spelt(flags['mlp_activations']):.80}."
        )
    size = setting(flags, "base_mlp_dim", int)
    found: Fields = {"feed": Mlp, "gated": True, "activation": activation, "ffn_size": size}
    if block not in ("mixtral", "qwen3_moe", "deepseek", "gpt_oss"):
        return found
    if block in ("qwen3_moe", "deepseek"):
        size = setting(flags, "base_moe_mlp_dim", int)
    found |= {"feed": Experts, "expert_size": size, "router_normalised": True, "mlp_bias": flags["mlp_bias"]}
    found |= {"experts": flags["num_experts"], "experts_per_token": flags["num_experts_per_tok"]}
    if block == "deepseek":
        return found | _deepseeks_experts(flags, fields, size)
    if flags["routed_score_func"]:
        fields["other"]["routed_score_func"] = flags["routed_score_func"]
    if block == "gpt_oss":
        found |= {"activation_limit": flags["mlp_activations_limit"], "activation_offset": 1.0}
    return found


def _deepseeks_experts(flags: Flags, fields: Fields, size: int) -> Fields:
    if not flags["model_name"].startswith(_DEEPSEEK_ROUTING) or flags["routed_score_func"] != "sigmoid":
        raise ReloomError(
            "Of decoder_block=deepseek, reloom reads the routing of DeepSeek-V3, which MaxText has with "
            "routed_score_func=sigmoid and a model_name that begins deepseek3 or kimi-k2."
        )
    groups, chosen = flags["n_routing_groups"], flags["topk_routing_group"]
    limit = {"router_groups": groups, "router_top_groups": chosen, "router_group_score_experts": 2}
    dense = flags["first_num_dense_layers"]
    return {
        "feed": per_layer(Mlp if layer < dense else Experts for layer in range(fields["layers"])),
        "router_score": "sigmoid",
        "router_scale": flags["routed_scaling_factor"],
        "router_selection_bias": flags["routed_bias"],
        "shared_expert_size": size * setting(flags, "shared_experts", int),
        "activation_limit": max(0.0, flags["mlp_activations_limit"]),
        **(limit if 0 < chosen < groups else {}),
    }


def losses(structure: Structure, flags: Flags) -> Differences:
    """Gives the settings in which MaxText, with these flags, computes another model than `structure`."""
    # Any scale of the scores can be folded into a weight, and no flag bounds the length.
    free = {name: structure[name] for name in ("attention_scale_size", "max_positions")}
    return differences(structure, structure_of(flags).changed(**free))


def flags_for(structure: Structure, model_type: object) -> dict[str, Any]:
    """Gives every flag that the block reads, since a model's name brings values of its own."""
    block = block_of(model_type)
    activation = next((name for name, own in _ACTIVATIONS.items() if own == structure["activation"]), "silu")
    flags: dict[str, Any] = {"decoder_block": block}
    flags |= {"base_num_decoder_layers": max(1, structure["layers"] // (2 if block == "gemma2" else 1))}
    flags |= {flag: structure[name] for name, flag in _SIZES.items()}
    flags |= {} if block == "deepseek" else {"head_dim": structure["head_size"]}
    flags |= {
        "base_mlp_dim": structure["ffn_size" if structure.has(Mlp) else "expert_size"],
        "mlp_activations": ["sigmoid" if block == "gpt_oss" else activation, "linear"],
        "normalization_layer_epsilon": _GEMMAS_EPSILON if block in GEMMAS else structure["norm_eps"],
        "logits_via_embedding": structure.tied,
        **({"normalize_embedding_logits": block in GEMMAS} if structure.tied else {}),
        **rope.flags_for(structure, block),
        **({"sliding_window_size": max(1, *structure.each("window"))} if block in PERIODS else {}),
    }
    optional = {
        "use_qk_norm": structure["qk_norm"] and block != "gemma3",
        "attention_bias": structure["qkv_bias"],
        "attention_sink": structure["attention_sinks"],
        "attn_logits_soft_cap": structure["attention_cap"],
        "final_logits_soft_cap": structure["logit_cap"],
        **dict.fromkeys(("use_post_attn_norm", "use_post_ffw_norm"), structure["output_norms"]),
    }
    flags |= {name: value for name, value in optional.items() if value != DEFAULTS[name]}
    if block in ("mixtral", "qwen3_moe", "deepseek", "gpt_oss"):
        flags |= {"num_experts": structure["experts"], "num_experts_per_tok": structure["experts_per_token"]}
        flags |= {"base_moe_mlp_dim": structure["expert_size"]}
    return flags | _particular_flags(structure, block)


def _particular_flags(structure: Structure, block: str) -> dict[str, Any]:
    if block == "gpt_oss":
        limit = {"mlp_activations_limit": structure["activation_limit"]}
        return limit | {"mlp_bias": True, "routed_bias": True, "inhomogeneous_layer_cycle_interval": 2}
    if block == "gemma3":
        scale = structure["attention_scale_size"] or structure["head_size"]
        is_largest = structure["head_size"] != scale == structure["hidden_size"] // structure["heads"]
        return {"model_name": "gemma3-27b" if is_largest else "gemma3-4b", "override_model_config": True}
    if block != "deepseek":
        return {}
    is_limited, rotated = (
        structure["router_top_groups"] < structure["router_groups"],
        structure["rotated_head_size"],
    )
    predictions = {"mtp_num_layers": structure["prediction_layers"], "mtp_norm_main_hidden_state": True}
    return {
        "model_name": "deepseek3-671b",
        "override_model_config": True,
        "attention_type": "mla",
        "q_lora_rank": structure["query_rank"],
        "kv_lora_rank": structure["kv_rank"],
        "qk_nope_head_dim": structure["head_size"] - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": structure["value_head_size"],
        "first_num_dense_layers": structure.each("feed").count(Mlp),
        "shared_experts": max(1, structure["shared_expert_size"] // max(1, structure["expert_size"])),
        "routed_score_func": "sigmoid",
        "routed_scaling_factor": structure["router_scale"],
        "routed_bias": structure["router_selection_bias"],
        "n_routing_groups": structure["router_groups"] if is_limited else -1,
        "topk_routing_group": structure["router_top_groups"] if is_limited else -1,
        **(predictions if structure["prediction_layers"] else {}),
    }
