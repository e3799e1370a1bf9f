"""The models that only Megatron-Bridge builds. `args` name theirs under PROVIDER, and have its fields too."""

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers import (
    beam,
    deepseek_v4,
    exaone,
    falcon,
    gemma,
    gemma4,
    glm5_next,
    inkling2,
    kimi,
    mimo,
    minimax,
    muse_spark,
    qwen4_exp,
    t5,
    text,
    vision,
)
from reloom.layouts.megatron.providers.base import Provider
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.model.config import Config, setting
from reloom.model.structure import Structure

PROVIDER = "bridge_provider"

# The first that computes a model is written. Checkpoints hold these names, so they stay.
PROVIDERS = {
    "": Provider(),  # Megatron-LM's own model
    "latent_yarn": text.LATENT_YARN,
    "norms_across_heads": text.NORMS_ACROSS_HEADS,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma3": vision.GEMMA3,
    "qwen2_5_vl": vision.QWEN2_5_VL,
    "qwen3_vl": vision.QWEN3_VL,
    "qwen3_5": vision.QWEN3_5,
    "glm4v": vision.GLM4V,
    "mistral3": vision.MISTRAL3,
    "exaone4": exaone.EXAONE4,
    "exaone_moe": exaone.EXAONE_MOE,
    "mimo_v2_flash": mimo.MIMO_V2_FLASH,
    "biased_softmax": text.BIASED_SOFTMAX,
    "falcon_h1": falcon.FALCON_H1,
    "t5": t5.T5,
    "gemma4_dense": gemma4.DENSE,
    "gemma4_experts": gemma4.SPARSE,
    "deepseek_v4": deepseek_v4.DEEPSEEK_V4,
    "gemma4_dense_towers": gemma4.DENSE_WITH_TOWERS,
    "gemma4_experts_towers": gemma4.SPARSE_WITH_TOWERS,
    "minimax_m3": minimax.MINIMAX_M3,
    "beam": beam.BEAM,
    "muse_spark": muse_spark.MUSE_SPARK,
    "qwen4_exp_text": qwen4_exp.TEXT,
    "qwen4_exp": qwen4_exp.WITH_TOWER,
    "kimi_k25": kimi.KIMI_K25,
    "glm5_next": glm5_next.GLM5_NEXT,
    "inkling2": inkling2.INKLING2,
}


def namer_of(structure: Structure) -> Provider:
    """Gives the provider whose names the model has. Those that share a tower or a mixer share their names."""
    for provider in PROVIDERS.values():
        is_candidate = provider.renaming != Renaming() and provider.has_towers_of(structure)
        if is_candidate and ("mixer" not in provider.fixed or structure.has(provider.fixed["mixer"])):
            return provider
    return PROVIDERS[""]


def provider_of(args: Config) -> Provider:
    if (name := setting(args, PROVIDER, str, "")) not in PROVIDERS:
        raise ReloomError(
            f"The run's {PROVIDER} is {name!r:.80}, which this release of reloom does not know."
        )
    return PROVIDERS[name]


def plain_args(args: Config) -> Config:
    """Leaves out the provider's own, which the tables are not to see."""
    provider = provider_of(args)
    own = {PROVIDER, *(key for row in provider.settings for key in row.keys)}
    return {**{name: value for name, value in args.items() if name not in own}, **provider.assumed}
