"""Each family's Hugging Face names and config keys."""

from pkgutil import resolve_name

from reloom.model.family import Family

# Each is a file of `models/` and a name in it. Of several that can express a model, the earliest is chosen, so a
# new family goes last.
_TABLES = """
    llama:LLAMA llama:MISTRAL qwen:QWEN2 qwen:QWEN3 phi3:PHI3 gpt2:GPT2 mixtral:MIXTRAL qwen:QWEN2_MOE
    qwen:QWEN3_MOE deepseek:DEEPSEEK_V3 deepseek:GLM4_MOE bert:BERT bert:MEGATRON_BERT
    roberta_prelayernorm:ROBERTA_PRELAYERNORM ernie:ERNIE t5:T5 t5:MT5 gpt_oss:GPT_OSS qwen3_next:QWEN3_NEXT
    qwen3_5:QWEN3_5_TEXT qwen3_5:QWEN3_5_MOE_TEXT deepseek_v2:DEEPSEEK_V2 deepseek_v32:DEEPSEEK_V32
    deepseek_v32:GLM_MOE_DSA glm4_moe_lite:GLM4_MOE_LITE kimi_k2:KIMI_K2 nemotron_h:NEMOTRON_H
    gpt_neox:GPT_NEOX nemotron:NEMOTRON hy_v3:HY_V3 smollm3:SMOLLM3 seed_oss:SEED_OSS ernie4_5:ERNIE4_5
    olmoe:OLMOE minimax_m2:MINIMAX_M2 gemma:GEMMA gemma:GEMMA2 gemma3:GEMMA3_TEXT gemma3:GEMMA3
    qwen_vl:QWEN2_5_VL qwen_vl:QWEN3_VL qwen_vl:QWEN3_VL_MOE qwen_vl:QWEN3_5 qwen_vl:QWEN3_5_MOE
    glm4v_moe:GLM4V_MOE mistral3:MISTRAL3 ministral3:MINISTRAL3 exaone4:EXAONE4 exaone_moe:EXAONE_MOE
    mimo:MIMO mimo_v2_flash:MIMO_V2_FLASH ernie4_5_moe:ERNIE4_5_MOE sarvam:SARVAM_MOE sarvam:SARVAM_MLA
    bailing:BAILING_MOE_V2 bailing:BAILING_MOE falcon_h1:FALCON_H1 gemma4:GEMMA4_TEXT
    deepseek_v4:DEEPSEEK_V4 gemma4_towers:GEMMA4 minimax_m3:MINIMAX_M3 beam:BEAM
    granite:GRANITE muse_spark:MUSE_SPARK qwen4_exp:QWEN4_EXP_TEXT qwen4_exp:QWEN4_EXP
    olmo:OLMO2 olmo:OLMO3 olmo:FLEX_OLMO kimi_k25:KIMI_K25 glm5_next:GLM5_NEXT inkling2:INKLING2
"""

# All are imported at once, since their blocks declare the settings that every model is read by.
FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (resolve_name(f"{__name__}.models.{name}") for name in _TABLES.split())
}
