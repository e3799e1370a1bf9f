"""The order of `named_parameters` in transformers 5, as the words of the names.

Among siblings, the one whose word is earlier comes first. `parent.word` gives a word another place under that parent.
"""

_LATENT = "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj"
_ATTENTION = f"sinks q_proj {_LATENT} k_proj v_proj o_proj qkv_proj q_norm k_norm"
_SPARSE = f"{_LATENT} o_proj indexer wq_b wk k_norm weights_proj"
_COMPRESSED = """sinks position_bias q_a_proj q_a_norm q_b_proj kv_proj gate_proj kv_norm o_a_proj o_b_proj
    compressor indexer indexer.q_b_proj scorer weights_proj"""
_DELTA_NET = "dt_bias A_log conv1d norm out_proj in_proj_qkv in_proj_z in_proj_b in_proj_a"
_MAMBA = "dt_bias A_log D conv1d in_proj norm out_proj"
_MLP = "gate_proj up_proj gate_up_proj gate_up_proj_bias down_proj down_proj_bias"
_NORMS = "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm"
_ROUTER_FIRST, _EXPERTS_FIRST = "gate experts shared_experts", "experts gate shared_experts"
_QWEN_EXPERTS = "gate experts shared_expert shared_expert_gate"


def _decoder(experts: str = "", mixer: str = _ATTENTION, rest: str = "norm") -> str:
    return f"model embed_tokens layers self_attn linear_attn {mixer} mlp {experts} {_MLP} {_NORMS} {rest} lm_head score"


def _bert(stem: str, embeddings: str, layer: str) -> str:
    heads = "cls lm_head predictions transform seq_relationship classifier qa_outputs out_proj layer_norm"
    return f"{stem} embeddings encoder pooler layer attention {layer} query key value {embeddings} {heads}"


_EMBEDDINGS = "word_embeddings position_embeddings token_type_embeddings"
_T5 = """shared encoder decoder block final_layer_norm layer SelfAttention EncDecAttention DenseReluDense layer_norm
    q k v o relative_attention_bias wi wi_0 wi_1 wo lm_head"""
_GEMMA_4 = """router scale per_expert_scale proj experts post_feedforward_layernorm_1 post_feedforward_layernorm_2
    pre_feedforward_layernorm_2 per_layer_input_gate per_layer_projection post_per_layer_input_norm
    norm embed_tokens_per_layer per_layer_model_projection per_layer_projection_norm"""

# ernie4_5_moe is left out: whether its selection bias is among Trainer's parameters depends on how it was loaded.
_TYPES_BY_ORDER = {
    _decoder(): """llama mistral qwen2 qwen3 phi3 nemotron smollm3 seed_oss ernie4_5 ministral3 exaone4
        gemma gemma2 gemma3_text qwen2_5_vl_text qwen3_vl_text""",
    _decoder(_QWEN_EXPERTS): "mixtral qwen2_moe",
    _decoder(_ROUTER_FIRST): "hy_v3 olmoe minimax_m2",
    _decoder(
        _EXPERTS_FIRST
    ): """qwen3_moe glm4_moe deepseek_v2 deepseek_v3 glm4_moe_lite exaone_moe mimo_v2_flash
        sarvam_moe sarvam_mla qwen3_vl_moe_text glm4v_moe_text""",
    _decoder(_EXPERTS_FIRST, _SPARSE): "deepseek_v32 glm_moe_dsa",
    _decoder(
        _ROUTER_FIRST, _COMPRESSED, "attn_hc ffn_hc fn base scale norm hc_head hc_fn hc_base hc_scale"
    ): "deepseek_v4",
    _decoder("router experts"): "gpt_oss",
    _decoder(
        _QWEN_EXPERTS, f"{_ATTENTION} dt_bias A_log conv1d in_proj_qkvz in_proj_ba", "norm out_proj"
    ): "qwen3_next",
    _decoder(_QWEN_EXPERTS, f"{_ATTENTION} {_DELTA_NET}"): "qwen3_5_text qwen3_5_moe_text",
    _decoder("", "q_proj q_norm k_norm k_proj v_proj o_proj", _GEMMA_4): "gemma4_text",
    f"""model embeddings layers norm_f {_MAMBA} mixer {_ATTENTION} {_EXPERTS_FIRST} {_MLP}
        fc1_latent_proj fc2_latent_proj lm_head""": "nemotron_h",
    f"""model embed_tokens layers final_layernorm feed_forward mamba self_attn input_layernorm pre_ff_layernorm
        {_MLP} {_MAMBA} {_ATTENTION} lm_head score""": "falcon_h1",
    "transformer wte wpe h ln_1 attn ln_2 mlp c_attn c_fc c_proj ln_f lm_head score": "gpt2",
    """gpt_neox embed_in layers final_layer_norm input_layernorm post_attention_layernorm attention mlp
        query_key_value dense dense_h_to_4h dense_4h_to_h lm_head score""": "gpt_neox",
    _bert(
        "bert ernie", f"{_EMBEDDINGS} dense LayerNorm task_type_embeddings", "ln self intermediate output"
    ): """bert
        ernie megatron-bert""",
    _bert(
        "roberta_prelayernorm",
        "word_embeddings token_type_embeddings LayerNorm position_embeddings dense",
        "self intermediate output",
    ): "roberta-prelayernorm",
    _T5: "t5 mt5",
}
TEXT = {name: order for order, names in _TYPES_BY_ORDER.items() for name in names.split()}

_QWEN_TOWER = """visual embeddings position_embedding patch_embed pos_embed blocks merger deepstack_merger_list
    norm1 norm2 attn ln_q mlp qkv proj post_projection_norm norm linear_fc1 linear_fc2 gate_proj up_proj down_proj
    post_conv_layernorm downsample post_layernorm"""
_SIGLIP = """vision_tower embeddings patch_embedding position_embedding encoder layers layer_norm1 self_attn
    k_proj v_proj q_proj out_proj layer_norm2 mlp fc1 fc2 post_layernorm
    multi_modal_projector mm_input_projection_weight mm_soft_emb_norm"""
_PIXTRAL = """vision_tower patch_conv ln_pre transformer layers attention_norm feed_forward attention ffn_norm
    gate_proj up_proj down_proj k_proj v_proj q_proj o_proj
    multi_modal_projector norm patch_merger merging_layer linear_1 linear_2"""
# A tower's parameters come before those of its language model.
VISION = {
    **dict.fromkeys(
        ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v_moe"), _QWEN_TOWER
    ),
    "gemma3": _SIGLIP,
    "mistral3": _PIXTRAL,
}
