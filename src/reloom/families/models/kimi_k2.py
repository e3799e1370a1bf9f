"""Kimi K2, whose code lives beside its weights and is DeepSeek-V3's."""

from dataclasses import replace

from reloom.families.tables import latent

_AS_DEEPSEEK = latent.latent_family(
    "kimi_k2",
    "DeepseekV3",
    settings=latent.experts(dense_layers=3, groups=8, top_groups=4, scale=2.5),
    defaults={"num_key_value_heads": 128, "max_position_embeddings": 4096},
    **latent.BIASED_SIGMOID,
)

KIMI_K2 = replace(_AS_DEEPSEEK, classes={**_AS_DEEPSEEK.classes, "KimiK2ForCausalLM": {"lm_head"}})
