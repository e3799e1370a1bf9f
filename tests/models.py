"""Tiny transformers models whose sizes all differ and whose norms and biases are random."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load, save_file

DECODER = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-4,
    "rope_theta": 5000.0,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {
    "vocab_size": 101,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 48,
}
_HEADS = DECODER | {"head_dim": 8}
_QWEN_MOE = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "mlp_only_layers": [1]}
_GROUPED_MOE = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 4,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 20,
    "n_shared_experts": 3,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
_LATENT = DECODER | _GROUPED_MOE | {"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "kv_lora_rank": 14}
_LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
DELTA_NET = {"linear_num_key_heads": 2, "linear_key_head_dim": 7, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_value_head_dim": 5, "linear_conv_kernel_dim": 3, "full_attention_interval": 2}
_T5 = {"vocab_size": 101, "d_model": 24, "d_kv": 5, "d_ff": 40, "num_layers": 3, "num_heads": 4}
_T5 |= {"relative_attention_num_buckets": 12, "layer_norm_epsilon": 1e-4, "decoder_start_token_id": 0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
KIMI_YARN = YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}

RECIPES = {
    "llama": ("LlamaForCausalLM", _HEADS | {"num_hidden_layers": 12}),
    "llama-tied": ("LlamaForCausalLM", _HEADS | {"tie_word_embeddings": True}),
    "llama-square": ("LlamaForCausalLM", DECODER | {"intermediate_size": 24, "num_key_value_heads": 4}),
    "llama-bias": ("LlamaForCausalLM", _HEADS | {"attention_bias": True, "mlp_bias": True}),
    "llama-linear": ("LlamaForCausalLM", _HEADS | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama3": ("LlamaForCausalLM", _HEADS | {"rope_scaling": LLAMA3, "max_position_embeddings": 65536}),
    "mistral": ("MistralForCausalLM", _HEADS | {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "qwen2-window": (
        "Qwen2ForCausalLM",
        DECODER | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3ForCausalLM", _HEADS),
    "phi3": ("Phi3ForCausalLM", _HEADS | {"partial_rotary_factor": 0.5}),
    "gpt2": (
        "GPT2LMHeadModel",
        {
            "vocab_size": 101,
            "n_embd": 24,
            "n_layer": 4,
            "n_head": 4,
            "n_positions": 48,
            "n_inner": 40,
            "pad_token_id": 0,
        },
    ),
    "mixtral": ("MixtralForCausalLM", _HEADS | {"num_local_experts": 12, "num_experts_per_tok": 3}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", DECODER | _QWEN_MOE | {"shared_expert_intermediate_size": 28}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _HEADS | _QWEN_MOE | {"norm_topk_prob": True}),
    "glm4_moe": ("Glm4MoeForCausalLM", _HEADS | _GROUPED_MOE | {"attention_bias": True, "use_qk_norm": True}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _LATENT | {"q_lora_rank": 18, "rope_scaling": YARN | {"mscale": 0.8, "mscale_all_dim": 0.6}},
    ),
    "deepseek_v3-direct": ("DeepseekV3ForCausalLM", _LATENT | {"q_lora_rank": None}),
    "gpt_oss": (
        "GptOssForCausalLM",
        _HEADS
        | {"num_local_experts": 12, "num_experts_per_tok": 3, "sliding_window": 5, "swiglu_limit": 0.9},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _HEADS
        | _QWEN_MOE
        | DELTA_NET
        | {"shared_expert_intermediate_size": 28, "partial_rotary_factor": 0.5},
    ),
    "megatron-bert": ("MegatronBertForPreTraining", ENCODER),
    "bert": ("BertForPreTraining", ENCODER),
    "ernie": ("ErnieForPreTraining", ENCODER | {"use_task_id": True, "task_type_vocab_size": 5}),
    "roberta-prelayernorm": ("RobertaPreLayerNormForMaskedLM", ENCODER),
    "t5": ("T5ForConditionalGeneration", _T5),
    "mt5": ("MT5ForConditionalGeneration", _T5),
}


_SPARSE = _LATENT | {"q_lora_rank": 18, "index_n_heads": 20, "index_head_dim": 16, "index_topk": 5}
_QWEN3_5 = _HEADS | DELTA_NET | {"partial_rotary_factor": 0.5}
_QWEN3_5_MOE = _QWEN3_5 | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_QWEN3_5_MOE |= {"shared_expert_intermediate_size": 28}
_HYBRID = {
    key: _HEADS[key] for key in _HEADS if key not in ("num_hidden_layers", "rms_norm_eps", "rope_theta")
}
_HYBRID |= {"mamba_num_heads": 12, "mamba_head_dim": 3, "n_groups": 4, "ssm_state_size": 5, "chunk_size": 4}
_HYBRID_MOE = (
    _HYBRID | _GROUPED_MOE | {"moe_shared_expert_intermediate_size": 28, "hybrid_override_pattern": "ME*E"}
)
_NEOX = ENCODER | {"rotary_pct": 1 / 3, "rotary_emb_base": 5000.0, "layer_norm_eps": 1e-4}
# Whatever the config says, Megatron-Bridge gives an epsilon of 1e-5 to the norms after Gemma's attention and MLP.
_GEMMA = _HEADS | {"sliding_window": 5, "query_pre_attn_scalar": 11, "rms_norm_eps": 1e-5}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 3, "rope_local_base_freq": 300.0}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
_FEW_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}

IMAGE, VIDEO, IMAGE_START, IMAGE_END, SOUND = 100, 99, 98, 97, 96
_IMAGE_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN_TOKENS = _IMAGE_TOKENS | {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END}
_TOWER = {"hidden_size": 16, "intermediate_size": 28, "patch_size": 2}
_VIDEO_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 24}
_IMAGE_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
_QWEN3_TOWER = _VIDEO_TOWER | {"num_position_embeddings": 9}


def _vision(stem, text, tower, sections=(), **top):
    rope = {"rope_scaling": {"rope_type": "default", "mrope_section": [*sections]}} if sections else {}
    return f"{stem}ForConditionalGeneration", {"text_config": text | rope, "vision_config": tower, **top}


_MINISTRAL = _HEADS | {"model_type": "ministral3", "max_position_embeddings": 32}
_MINISTRAL |= {"rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}}
_EXAONE = _HEADS | {"sliding_window": 5, "sliding_window_pattern": 3}
_MIMO = {key: _HEADS[key] for key in _HEADS if key != "rope_theta"} | {"v_head_dim": 6, "sliding_window": 5}
_MIMO |= {
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "num_attention_heads": 8,
}
_MIMO["layer_types"] = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
_MIMO["rope_parameters"] = {
    kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.5}
    for kind, theta in (("full_attention", 5000.0), ("sliding_attention", 300.0))
}
# Megatron's Mamba has an epsilon of 1e-5.
_FALCON = _HEADS | {"rms_norm_eps": 1e-5, "mamba_d_ssm": 36, "mamba_n_heads": 12, "mamba_n_groups": 2}
_FALCON |= {"mamba_d_state": 5, "mamba_chunk_size": 4, "mlp_multipliers": [0.7, 1.2]}
_FALCON |= {
    "ssm_multipliers": [0.5, 0.6, 1.3, 1.4, 0.8],
    "embedding_multiplier": 1.7,
    "lm_head_multiplier": 0.9,
}
_FALCON |= {"key_multiplier": 0.4, "attention_in_multiplier": 1.1, "attention_out_multiplier": 0.75}
_FALCON |= {"ssm_in_multiplier": 0.85, "ssm_out_multiplier": 0.65}
_T5_1_1 = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 2}
_T5_1_1 |= {"relative_attention_num_buckets": 32, "dropout_rate": 0.0}
_GEMMA4 = {key: _HEADS[key] for key in _HEADS if key != "rope_theta"} | {
    "num_hidden_layers": 6,
    "sliding_window": 5,
}
_GEMMA4 |= {
    "num_key_value_heads": 4,
    "global_head_dim": 12,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
}
_GEMMA4 |= {
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "final_logit_softcapping": 3.0,
}
_GEMMA4["rope_parameters"] = {
    "full_attention": {"rope_type": "proportional", "rope_theta": 5000.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
_V4 = {key: DECODER[key] for key in DECODER if key not in ("intermediate_size", "num_key_value_heads")}
_V4 |= {
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 18,
    "o_groups": 2,
    "o_lora_rank": 7,
    "sliding_window": 5,
}
_V4 |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20, "num_hash_layers": 1}
_V4 |= {"index_n_heads": 20, "index_head_dim": 8, "index_topk": 2, "hc_mult": 3, "hc_sinkhorn_iters": 5}
_V4 |= {
    "compress_ratios": [0, 4, 128, 4],
    "compress_rope_theta": 300.0,
    "rope_scaling": YARN,
    "swiglu_limit": 0.9,
}
_V4 |= {"num_nextn_predict_layers": 0, "rms_norm_eps": 1e-6}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_WIDE = {"head_dim": 24}
_GEMMA4_DENSE = _GEMMA4 | {"hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 102}
_GEMMA4_DENSE |= {"rms_norm_eps": 1e-6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_EXPERTS = _GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
_GEMMA4_EXPERTS |= {"moe_intermediate_size": 20, "hidden_size_per_layer_input": 0, "rms_norm_eps": 1e-5}
_GEMMA4_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_GEMMA4_TOWER |= {"head_dim": 12, "pooling_kernel_size": 2, "position_embedding_size": 7}
_BOTH_WAYS = {"use_bidirectional_attention": "vision"}
_CONFORMER = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 10}
_CONFORMER |= {"subsampling_conv_channels": [8, 3], "conv_kernel_size": 3, "attention_chunk_size": 2}
_BEAM = {key: _HEADS[key] for key in _HEADS if key != "rope_theta"} | {"sliding_window": 5, "n_group": 3}
_BEAM |= {"num_experts": 12, "num_experts_per_tok": 4, "topk_group": 2, "moe_intermediate_size": 20}
_BEAM |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 3.0}
_BEAM["mlp_layer_types"] = ["dense", "sparse", "sparse", "dense"]
_BEAM["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    "full_attention": None,
}
_M3 = _HEADS | {"dense_intermediate_size": 44, "shared_intermediate_size": 28, "swiglu_limit": 0.9}
_M3 |= {"num_local_experts": 6, "num_experts_per_tok": 2, "moe_layer_freq": [0, 1, 1, 1]}
_M3 |= {"partial_rotary_factor": 0.5, "index_n_heads": 2, "index_head_dim": 6, "index_block_size": 8}
_M3["layer_types"] = ["full_attention", "indexed_attention"] * 2
_MUSE = _HEADS | {"num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_MUSE |= {"moe_hidden_size": 14, "routed_scaling_factor": 1.5, "sliding_window": 5, "qk_scale_factor": 1.3}
_MUSE |= {"output_multiplier": 0.7, "post_norm_eps": 1e-2, "residual_gate_temperature": 0.4}
_MUSE |= {"final_logit_softcapping": 3.0, "layer_rope_theta": [5000.0, 0, 0, 5000.0]}
_MUSE["rope_parameters"] = {"rope_type": "default", "rope_theta": _MUSE.pop("rope_theta")}
_MUSE_TOWER = _TOWER | {
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "pos_emb_height": 3,
    "pos_emb_width": 3,
}
_MUSE_TOWER["layer_types"] = ["full_attention", "window_attention", "window_attention"]
_MUSE_TOWER["rope_parameters"] = {"rope_type": "axial", "rope_theta": 70.0}
_PYRAMID = {"num_hidden_layers": 2, "patch_sizes": [3, 2], "hidden_sizes": [6, 10], "depths": [2, 1]}
_PYRAMID |= {"mlp_ratio": 1.5, "conv_kernel_size": 3, "out_hidden_size": 24}
QWEN4_INDEX = {"indexer_n_heads": 5, "indexer_kv_heads": 1, "indexer_head_dim": 14}
QWEN4_INDEX |= {"indexer_budget": 6, "indexer_compress_ratio": 2}
_QWEN4 = _QWEN3_5_MOE | QWEN4_INDEX | {"hc_count": 3, "hc_lowrank": 7, "output_gate_type": "sigmoid"}
_QWEN4 |= {"layer_types": ["linear_attention", "indexed_attention"] * 2, "eos_token_id": [40, 2]}
_QWEN4 |= {"ple_layer_ids": [1, 3], "ple_embed_dim": 20, "ple_conv_kernel_size": 2, "heads_per_ngram": 2}
_QWEN4 |= {"ngram_vocab_size_base": 30, "make_ngram_vocab_size_divisible_by": 4, "split_ngram_parts": 11}
_GLM5 = {key: _SPARSE[key] for key in _SPARSE if key not in ("rope_theta", "first_k_dense_replace")}
_GLM5 |= {"qk_rope_head_dim": 0, "index_topk": 6, "index_kpool": 3, "swiglu_limit": 0.9, "rms_norm_eps": 1e-4}
_GLM5 |= {"hc_mult": 3, "hc_sinkhorn_iters": 5, "layer_types": ["linear_attention", "indexed_attention"] * 2}
_GLM5 |= {"mlp_layer_types": ["dense", "sparse", "sparse", "dense"], "scoring_func": "sigmoid"}
_GLM5["linear_attn_config"] = {
    "num_heads": 6,
    "head_dim": 7,
    "short_conv_kernel_size": 3,
    "gate_lower_bound": -2.0,
}
_INKLING = {key: _HEADS[key] for key in _HEADS if key not in ("rope_theta", "intermediate_size")}
_INKLING |= {
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 8,
    "num_hidden_layers": 5,
}
_INKLING |= {
    "layer_types": ["hybrid_sliding", "hybrid"] * 2 + ["hybrid_sliding"],
    "n_layers_per_attn_res_block": 2,
}
_INKLING |= {
    "vocab_size": 104,
    "unpadded_vocab_size": 101,
    "sliding_window_size": 5,
    "d_rel": 3,
    "rel_extent": 7,
}
_INKLING |= {"log_scaling_n_floor": 4, "log_scaling_alpha": 0.3, "conv_kernel_size": 3, "route_scale": 1.5}
_INKLING |= {"moe_intermediate_size": 20, "n_routed_experts": 6, "num_experts_per_tok": 2}
_INKLING |= {"qk_l2_clip_threshold": 2.0, "rel_l2_clip_threshold": 0.9, "final_logit_softcapping": 3.0}
_INKLING |= {"mlp_gate_softcap": 0.8, "mlp_up_softcap": 1.3}
_INKLING_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "posemb_grid_size": 3}
_INKLING_TOWER |= {"projection_hidden_dim": 22, "text_hidden_size": 24}

# Megatron-Bridge builds these, and Megatron-LM cannot.
BRIDGE_RECIPES = {
    "olmoe": ("OlmoeForCausalLM", DECODER | _FEW_EXPERTS | {"num_key_value_heads": 4}),
    "minimax_m2": (
        "MiniMaxM2ForCausalLM",
        _HEADS | {"num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 4},
    ),
    "exaone4": ("Exaone4ForCausalLM", _EXAONE | {"rms_norm_eps": 1e-5}),  # as with Gemma's norms
    "ernie4_5_moe": (
        "Ernie4_5_MoeForCausalLM",
        _HEADS
        | {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 20, "moe_num_shared_experts": 3}
        | {"moe_layer_start_index": 2, "rope_theta": 5e5},  # Bridge's import fixes the latter
    ),
    "mimo_v2_flash": ("MiMoV2FlashForCausalLM", _MIMO),
    "falcon_h1": ("FalconH1ForCausalLM", _FALCON | {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
    "falcon_h1-unnormed": ("FalconH1ForCausalLM", _FALCON | {"tie_word_embeddings": True, "mamba_d_conv": 3}),
    "t5-untied": ("T5ForConditionalGeneration", _T5_1_1),
    "mt5-deeper": ("MT5ForConditionalGeneration", _T5_1_1 | {"num_decoder_layers": 4}),
    "gemma4_text": ("Gemma4ForCausalLM", _GEMMA4_DENSE),
    "gemma4_text-experts": ("Gemma4ForCausalLM", _GEMMA4_EXPERTS),
    "gemma4": _vision(
        "Gemma4",
        _GEMMA4_DENSE | _BOTH_WAYS | {"pad_token_id": 3},
        _GEMMA4_TOWER | {"use_clipped_linears": True},
        audio_config=_CONFORMER,
        audio_token_id=SOUND,
        **_IMAGE_TOKENS,
    ),
    "gemma4-experts": _vision(
        "Gemma4", _GEMMA4_EXPERTS | _BOTH_WAYS, _GEMMA4_TOWER | {"standardize": True}, **_IMAGE_TOKENS
    ),
    "minimax_m3_vl": _vision(
        "MiniMaxM3Sparse",
        _M3,
        _IMAGE_TOWER,
        image_token_index=IMAGE,
        video_token_index=VIDEO,
        projector_hidden_size=22,
    ),
    "beam": ("BeamForCausalLM", _BEAM),
    "muse_spark": _vision(
        "MuseSpark",
        _MUSE,
        _MUSE_TOWER,
        audio_config=_PYRAMID,
        audio_token_id=SOUND,
        out_hidden_size=64,
        projector_hidden_size=22,
        **_IMAGE_TOKENS,
    ),
    "deepseek_v4": ("DeepseekV4ForCausalLM", _V4),
    "gemma": ("GemmaForCausalLM", _HEADS),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA3),
    "gemma3": _vision(
        "Gemma3",
        _GEMMA3,
        _IMAGE_TOWER | {"vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=IMAGE_START,
        eoi_token_index=IMAGE_END,
    ),
    "qwen2_5_vl": _vision(
        "Qwen2_5_VL",
        DECODER | {"hidden_size": 48},
        _VIDEO_TOWER | {"out_hidden_size": 48, "window_size": 4, "fullatt_block_indexes": [1]},
        (1, 2, 3),
        **_QWEN_TOKENS,
    ),
    "qwen3_vl": _vision("Qwen3VL", DECODER | _WIDE, _DEEPSTACK, (7, 3, 2), **_QWEN_TOKENS),
    "qwen3_vl_moe": _vision(
        "Qwen3VLMoe",
        DECODER | _WIDE | _FEW_EXPERTS | {"tie_word_embeddings": False},
        _DEEPSTACK,
        (7, 3, 2),
        **_QWEN_TOKENS,
    ),
    "qwen3_5": _vision("Qwen3_5", _QWEN3_5 | _WIDE, _QWEN3_TOWER, (3, 2, 1), **_QWEN_TOKENS),
    "qwen3_5_moe": _vision("Qwen3_5Moe", _QWEN3_5_MOE | _WIDE, _QWEN3_TOWER, (3, 2, 1), **_QWEN_TOKENS),
    "qwen4_exp_text": ("Qwen4ExpForCausalLM", _QWEN4),
    "qwen4_exp": _vision(
        "Qwen4Exp",
        _QWEN4 | _WIDE | {"output_gate_type": None},
        _QWEN3_TOWER,
        (3, 2, 1),
        tie_word_embeddings=True,
        **_QWEN_TOKENS,
    ),
    "glm4v_moe": _vision(
        "Glm4vMoe",
        DECODER | _WIDE | _GROUPED_MOE,
        _VIDEO_TOWER | {"image_size": 8},
        (1, 2, 3),
        **_IMAGE_TOKENS,
        image_start_token_id=IMAGE_START,
        image_end_token_id=IMAGE_END,
    ),
    "kimi_k25": _vision(
        "Kimi_K25",
        _LATENT | {"q_lora_rank": 18, "rope_scaling": KIMI_YARN},
        _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "pos_emb_height": 3, "pos_emb_width": 3},
        projection_hidden_size=16,
        projection_layer_norm_eps=1e-3,
        tie_word_embeddings=False,
        **_QWEN_TOKENS,
    ),
    "glm5_next": _vision(
        "Glm5Next",
        _GLM5,
        _VIDEO_TOWER | {"projection_intermediate_size": 22, "swiglu_limit": 0.8},
        **_IMAGE_TOKENS,
        image_start_token_id=IMAGE_START,
        image_end_token_id=IMAGE_END,
    ),
    "inkling2": _vision("Inkling2", _INKLING, _INKLING_TOWER, image_token_id=IMAGE),
    "mistral3": _vision("Mistral3", _MINISTRAL, _IMAGE_TOWER, image_token_index=IMAGE),
    "mistral3-mistral": _vision(
        "Mistral3",
        _HEADS | {"model_type": "mistral", "sliding_window": None},
        _IMAGE_TOWER,
        image_token_index=IMAGE,
        tie_word_embeddings=False,
    ),
}
_CENTRED_NORM = re.compile(
    r"(Qwen3_5(Moe)?|Gemma[23]?|MiniMaxM3VL|Qwen4ExpText|MuseSparkText\w+)RMSNorm|NemotronLayerNorm1P"
)

# These have tests of their own, in tests/hf/test_families.py and tests/megatron/test_families.py.
MEGATRON_RECIPES = {
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _QWEN3_5),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _QWEN3_5_MOE),
    "deepseek_v2": (
        "DeepseekV2ForCausalLM",
        _LATENT
        | {"q_lora_rank": 18, "topk_method": "group_limited_greedy", "num_experts_per_tok": 3}
        | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "deepseek_v32": (
        "DeepseekV32ForCausalLM",
        _SPARSE | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", _SPARSE | {"index_topk_pattern": "FSFS"}),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", _LATENT | {"q_lora_rank": 18}),
    "nemotron_h": ("NemotronHForCausalLM", _HYBRID | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h-experts": ("NemotronHForCausalLM", _HYBRID_MOE),
    "nemotron_h-latent": ("NemotronHForCausalLM", _HYBRID_MOE | {"moe_latent_size": 14}),
    "nemotron": ("NemotronForCausalLM", _HEADS | {"norm_eps": 1e-4}),
    "hy_v3": (
        "HYV3ForCausalLM",
        _HEADS
        | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "num_shared_experts": 3},
    ),
    "smollm3": ("SmolLM3ForCausalLM", DECODER | {"no_rope_layer_interval": 3}),
    "seed_oss": ("SeedOssForCausalLM", _HEADS),
    "ernie4_5": ("Ernie4_5ForCausalLM", _HEADS),
    "gpt_neox": ("GPTNeoXForCausalLM", _NEOX | {"use_parallel_residual": False}),
    "ministral3": (
        "Ministral3ForCausalLM",
        _HEADS | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.0}},
    ),
    "exaone_moe": (
        "ExaoneMoeForCausalLM",
        _EXAONE
        | _FEW_EXPERTS
        | {"num_experts": 12, "num_experts_per_tok": 4, "n_group": 3, "topk_group": 2}
        | {"num_shared_experts": 3},
    ),
    "sarvam_moe": (
        "Glm4MoeForCausalLM",
        _HEADS | _GROUPED_MOE | {"model_type": "sarvam_moe", "partial_rotary_factor": 0.5},
    ),
    "sarvam_mla": ("DeepseekV3ForCausalLM", _LATENT | {"model_type": "sarvam_mla", "q_lora_rank": 18}),
}
MORE_RECIPES = MEGATRON_RECIPES | BRIDGE_RECIPES

_OLMO3 = {key: _HEADS[key] for key in _HEADS if key != "rope_theta"} | {"sliding_window": 5}
OLMO_YARN = YARN | {"original_max_position_embeddings": 16}
# OLMo-core builds these, and no Megatron does.
OLMO_RECIPES = {
    "olmo2": ("Olmo2ForCausalLM", _HEADS),
    "olmo3": ("Olmo3ForCausalLM", _OLMO3 | {"num_hidden_layers": 11, "rope_scaling": OLMO_YARN}),
    "olmo3-bases": (
        "Olmo3ForCausalLM",
        _OLMO3
        | {"attention_bias": True, "tie_word_embeddings": True}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 5000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            }
        },
    ),
    "flex_olmo": ("FlexOlmoForCausalLM", _HEADS | {"num_experts": 6, "num_experts_per_tok": 2}),
}
# transformers lacks these. Each has the recipe that has its names and computes the same, and its own class.
AS_ANOTHER = {
    "mimo": ("qwen2", "MiMoForCausalLM"),
    "bailing_moe_v2": ("sarvam_moe", "BailingMoeV2ForCausalLM"),
    "bailing_moe": ("sarvam_moe", "BailingMoeV2ForCausalLM"),
}


def build(recipe, class_name=None, **settings):
    """The model of a recipe, as another class or with other settings if they are given."""
    default_class, defaults = (RECIPES | MORE_RECIPES | OLMO_RECIPES)[recipe]
    model = randomised(class_name or default_class, **(defaults | settings))
    if recipe == "t5-untied":  # transformers 5 unties a T5 only as it loads one
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.flip(0, 1))
    if recipe in (
        "gemma4",
        "gemma4-experts",
    ):  # Its scores are not scaled, and sharp ones would magnify rounding.
        for name, parameter in model.named_parameters():
            parameter.data *= 0.3 if name.endswith("q_norm.weight") else 1
    for module in model.modules() if recipe in MORE_RECIPES else ():
        if _CENTRED_NORM.fullmatch(
            type(module).__name__
        ):  # or its scale would be near two, and magnify rounding
            module.weight.data -= 1
    return model


def randomised(class_name, model_type=None, **settings):
    """`model_type` names a family that transformers runs with the classes of another."""
    model_class = getattr(transformers, class_name)
    config_class = transformers.CONFIG_MAPPING[model_type] if model_type else model_class.config_class
    config = config_class(**copy.deepcopy(settings))
    config._experts_implementation = "eager"
    model = model_class(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith(("put_min", "put_max")):  # These bounds clip some of a tower's values.
            tensor.copy_((1 + torch.rand((), generator=generator)) * (1 if name.endswith("max") else -1))
        elif tensor.is_floating_point():
            is_scale = tensor.ndim == 1 and name.endswith(
                ("weight", "layer_scalar", "router.scale", "expert_scale")
            )
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.2 + is_scale)
        elif name.endswith("tid2eid"):  # different experts for each token
            order = torch.rand(len(tensor), config.n_routed_experts, generator=generator).argsort()
            tensor.copy_(order[:, : tensor.shape[1]])
    return model


def saved(folder, recipe, class_name=None, **settings):
    if recipe == "kimi_k2":
        return as_kimi(saved(folder, "deepseek_v3", class_name, rope_scaling=KIMI_YARN, **settings))
    if recipe in AS_ANOTHER:
        return _as_another(saved(folder, AS_ANOTHER[recipe][0], class_name, **settings), recipe)
    build(recipe, class_name, **settings).save_pretrained(folder)
    return _as_published_k25(folder) if recipe == "kimi_k25" else folder


def _as_published_k25(folder):
    """transformers 5.27 saves some of its tensors under other names."""
    published = {
        ".model.blocks.": ".model.layers.",
        ".encoder.patch_embed.": ".patch_embed.",
        "model.mm_": "mm_",
    }
    tensors = {
        re.sub("|".join(map(re.escape, published)), lambda found: published[found[0]], name): tensor
        for name, tensor in load((folder / "model.safetensors").read_bytes()).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def as_kimi(folder):
    """Makes a saved DeepSeek-V3 a Kimi K2, whose code transformers does not have."""
    (folder / "modeling_deepseek.py").write_text("raise SystemExit('never run')\n")
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "kimi_k2",
        "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _as_another(folder, model_type):
    config = json.loads((folder / "config.json").read_text())
    for key, own in (("n_routed_experts", "num_experts"), ("n_shared_experts", "num_shared_experts")):
        config |= {own: config.pop(key)} if key in config else {}
    config |= {"model_type": model_type, "architectures": [AS_ANOTHER[model_type][1]]}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def loaded(folder):
    """The class that config.json names, which must find every tensor and no other."""
    config = transformers.AutoConfig.from_pretrained(folder)
    name = config.architectures[0].replace("KimiK25", "Kimi_K25")  # which was published under another
    model, info = getattr(transformers, name).from_pretrained(
        folder, config=config, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    # In a mapped file they lie at any offset, which changes the rounding.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model.eval()


def token_ids(vocab_size=101):
    return torch.randint(3, vocab_size, (2, 12), generator=torch.Generator().manual_seed(1))


def inputs_for(config):
    """For a vision model, each row has an image of four tokens."""
    if not hasattr(config, "vision_config"):
        return {"input_ids": token_ids()}
    tokens, generator = token_ids(IMAGE_END), torch.Generator().manual_seed(2)
    tokens[:, 2:8] = torch.tensor([IMAGE_START, *[IMAGE] * 4, IMAGE_END])
    is_image, pixels = (tokens == IMAGE).long(), torch.randn(2, 3, 8, 8, generator=generator)
    if config.model_type == "gemma3":
        return {"input_ids": tokens, "pixel_values": pixels, "token_type_ids": is_image}
    if config.model_type == "mistral3":
        return {"input_ids": tokens, "pixel_values": pixels, "image_sizes": torch.tensor([[8, 8]] * 2)}
    if config.model_type == "gemma4":
        return _inputs_for_gemma4(config, tokens, generator)
    patches, grid = torch.randn(32, 24, generator=generator), torch.tensor([[1, 4, 4]] * 2)
    if config.model_type == "inkling2":  # Its patches are as large as its tokens.
        return {
            "input_ids": tokens,
            "pixel_values": pixels.view(8, 4, 4, 3),
            "image_grid_thw": grid // torch.tensor([1, 2, 2]),
        }
    if config.model_type == "kimi_k25":
        return {
            "input_ids": tokens,
            "pixel_values": patches[:, :12].reshape(32, 3, 2, 2),
            "image_grid_thw": grid,
        }
    if config.model_type == "muse_spark":  # Each row also has a sound of two tokens.
        tokens[tokens == SOUND] -= 1
        tokens[:, 9:11] = SOUND
        sounds = torch.randn(2, 12, generator=generator)
        return {"input_ids": tokens, "pixel_values": patches, "image_grid_thw": grid, "input_values": sounds}
    return {
        "input_ids": tokens,
        "pixel_values": patches,
        "image_grid_thw": grid,
        "mm_token_type_ids": is_image,
    }


def _inputs_for_gemma4(config, tokens, generator):
    """With an audio tower, each row also has a sound of two tokens."""
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
    inputs = {"pixel_values": torch.rand(2, 16, 12, generator=generator), "image_position_ids": places}
    if config.audio_config:
        tokens[tokens == SOUND] -= 1
        tokens[:, 9:11] = SOUND
        inputs["input_features"] = torch.randn(2, 8, 8, generator=generator)
        inputs["input_features_mask"] = torch.ones(2, 8, dtype=torch.bool)
    return inputs | {"input_ids": tokens, "mm_token_type_ids": (tokens == IMAGE).long()}


@torch.no_grad()
def first_output(model):
    """The logits, or for a bare model the hidden states, on fixed tokens."""
    answer = {"decoder_input_ids": token_ids()[:, :7]} if model.config.is_encoder_decoder else {}
    return model(**inputs_for(model.config), **answer)[0]
