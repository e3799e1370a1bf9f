"""Each family's Hugging Face names and config keys."""

from reloom.families import (
    bert,
    deepseek,
    ernie,
    gpt2,
    gpt_oss,
    llama,
    mixtral,
    phi3,
    qwen,
    qwen3_next,
    roberta_prelayernorm,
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
)

# Where several can express a model, the earliest is chosen. So a new family goes last.
FAMILIES = ALWAYS_BY_ROLE | {family.model_type: family for family in _OTHERS}
