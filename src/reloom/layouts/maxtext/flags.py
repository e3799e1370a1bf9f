"""The flags of MaxText that bear on a model or on its next step, and how they are spelt."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from reloom.errors import ReloomError
from reloom.model.config import MAX_SETTING

Flags: TypeAlias = Mapping[str, Any]

# The values are those of MaxText 0.2.7's base.yml.
OF_MODEL: dict[str, Any] = {
    "model_name": "default",
    "decoder_block": "llama2",
    "base_num_decoder_layers": 16,
    "base_emb_dim": 2048,
    "base_num_query_heads": 16,
    "base_num_kv_heads": 16,
    "head_dim": 128,
    "base_mlp_dim": 7168,
    "vocab_size": 32_000,
    "max_target_length": 2048,
    "param_scan_axis": 1,
    "normalization_layer_epsilon": 1e-5,
    "mlp_activations": ["silu", "linear"],
    "mlp_activations_limit": -1.0,
    "mlp_bias": False,
    "logits_via_embedding": False,
    "normalize_embedding_logits": True,
    "final_logits_soft_cap": 0.0,
    "attention_type": "global",
    "attention_bias": False,
    "attention_sink": False,
    "attn_logits_soft_cap": 0.0,
    "sliding_window_size": 0,
    "use_qk_norm": False,
    "use_post_attn_norm": False,
    "use_post_ffw_norm": False,
    "rope_type": "default",
    "rope_use_scale": True,
    "rope_max_timescale": 10_000,
    "local_rope_max_timescale": -1,
    "rope_linear_scaling_factor": 1.0,
    "max_position_embeddings": 163_840,
    "original_max_position_embeddings": 4096,
    "rope_factor": 40,
    "beta_fast": 32,
    "beta_slow": 1,
    "mscale": 1.0,
    "rope_interleave": True,
    "rope_truncate": True,
    "rope_attention_scaling": False,
    "q_lora_rank": 0,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_experts": 1,
    "num_experts_per_tok": 1,
    "base_moe_mlp_dim": -1,
    "first_num_dense_layers": 0,
    "shared_experts": 0,
    "routed_score_func": "",
    "routed_scaling_factor": 1.0,
    "routed_bias": False,
    "n_routing_groups": -1,
    "topk_routing_group": -1,
    "mtp_num_layers": 0,
    "mtp_norm_main_hidden_state": False,
}
# With any other value, the model computes what no family does, or is stored in a way that reloom does not read.
USUAL: dict[str, Any] = {
    "rope_min_timescale": 1,
    "use_mrope": False,
    "use_untrainable_positional_embedding": False,
    "use_random_routing": False,
    "moba": False,
    "use_indexer": False,
    "mhc_expansion_rate": 1,
    "fused_qkv": False,
    "fused_mlp": False,
    "prefuse_moe_weights": False,
    "moe_flat_fsdp_weights": False,
    "checkpoint_is_quantized": False,
}
OF_TRAINING: dict[str, Any] = {
    "learning_rate": 3e-5,
    "lr_schedule_type": "cosine",
    "learning_rate_schedule_steps": -1,
    "learning_rate_final_fraction": 0.1,
    "warmup_steps_fraction": 0.1,
    "wsd_decay_steps_fraction": 0.1,
    "wsd_decay_style": "linear",
    "steps": 150_001,
    "adam_b1": 0.9,
    "adam_b2": 0.95,
    "adam_eps": 1e-8,
    "adam_eps_root": 0.0,
    "adam_weight_decay": 0.1,
    "adamw_mask": [],
    "muon_type": "optax_muon",
    "muon_beta": 0.95,
    "muon_weight_decay": 0.0,
    "muon_consistent_rms": 0.0,
    "muon_per_head_qkv": False,
    "global_batch_size_to_train_on": 0,
    "enable_rampup_batch_size": False,
}
DEFAULTS = OF_MODEL | USUAL | OF_TRAINING

_ENUM = re.compile(r"[A-Z][A-Za-z]+\.([A-Z][A-Z0-9_]*)")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LONGEST_TEXT = 10_000


def known_flags(stated: Mapping[str, Any], where: object) -> dict[str, Any]:
    """Gives those of `stated` that reloom has a use for, each in the type of its default."""
    # A log has the sizes after global_parameter_scale too, under the names without `base_`.
    scaled = {name: stated.get(name.removeprefix("base_")) for name in DEFAULTS if name.startswith("base_")}
    found = {**stated, **{name: value for name, value in scaled.items() if value is not None}}
    typed = {name: _typed(name, found[name], where) for name in DEFAULTS if name in found}
    return {name: value for name, value in typed.items() if value is not None}


def _typed(name: str, value: Any, where: object) -> Any:
    kind = type(DEFAULTS[name])
    if isinstance(value, str) and kind is str:
        return (member[1] if (member := _ENUM.fullmatch(value)) else value).lower()
    if isinstance(value, str) and len(value) < _LONGEST_TEXT:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = _WORDS[value.lower()] if value.lower() in _WORDS else ast.literal_eval(value)
    if kind is list and isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
        return list(value)
    is_number = type(value) in (int, float) and abs(value) <= MAX_SETTING and math.isfinite(value)
    if is_number and (kind is float or (kind is int and value == int(value))):
        return kind(value)
    if value is None or (kind is bool and type(value) is bool):
        return value
    raise ReloomError(f"{where}: {name} should be like {spelt(DEFAULTS[name])}, not {value!r:.80}.")


def spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def arguments(flags: Flags) -> list[str]:
    return [f"{name}={spelt(value)}" for name, value in flags.items()]
