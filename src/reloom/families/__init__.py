"""Each family's Hugging Face names and config keys."""

from reloom.families import (
    bert,
    deepseek,
    ernie,
    gpt2,
    llama,
    mixtral,
    phi3,
    qwen,
    roberta_prelayernorm,
    t5,
)

# Where several can express a model, the earliest is chosen.
FAMILIES = {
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
