"""Each family's Hugging Face names and config keys."""

from reloom.families import (
    bert,
    deepseek,
    deepseek_v2,
    deepseek_v32,
    ernie,
    ernie4_5,
    glm4_moe_lite,
    gpt2,
    gpt_neox,
    gpt_oss,
    hy_v3,
    kimi_k2,
    llama,
    mixtral,
    nemotron,
    phi3,
    qwen,
    qwen3_5,
    qwen3_next,
    roberta_prelayernorm,
    seed_oss,
    smollm3,
    t5,
)

# A checkpoint of these that does not fit its table is refused.
ALWAYS_BY_ROLE = {
    family.model_type: family
    for family in (
        llama.LLAMA,
        llama.MISTRAL,
        qwen.QWEN2,
        qwen.QWEN3,
        phi3.PHI3,
        gpt2.GPT2,
        mixtral.MIXTRAL,
        qwen.QWEN2_MOE,
        qwen.QWEN3_MOE,
        deepseek.DEEPSEEK_V3,
        deepseek.GLM4_MOE,
        bert.BERT,
        bert.MEGATRON_BERT,
        roberta_prelayernorm.ROBERTA_PRELAYERNORM,
        ernie.ERNIE,
        t5.T5,
        t5.MT5,
    )
}

# A checkpoint of these that does not fit its table keeps its own names, as it does in releases without the table.
_OTHERS = (
    gpt_oss.GPT_OSS,
    qwen3_next.QWEN3_NEXT,
    qwen3_5.QWEN3_5_TEXT,
    qwen3_5.QWEN3_5_MOE_TEXT,
    deepseek_v2.DEEPSEEK_V2,
    deepseek_v32.DEEPSEEK_V32,
    deepseek_v32.GLM_MOE_DSA,
    glm4_moe_lite.GLM4_MOE_LITE,
    kimi_k2.KIMI_K2,
    gpt_neox.GPT_NEOX,
    nemotron.NEMOTRON,
    hy_v3.HY_V3,
    smollm3.SMOLLM3,
    seed_oss.SEED_OSS,
    ernie4_5.ERNIE4_5,
)

# Where several can express a model, the earliest is chosen. So a new family goes last.
FAMILIES = ALWAYS_BY_ROLE | {family.model_type: family for family in _OTHERS}
