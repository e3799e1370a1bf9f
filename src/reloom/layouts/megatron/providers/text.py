"""The providers of text models other than Gemma."""

from typing import Any

from reloom.layouts.megatron.providers.base import Provider
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Derived
from reloom.model.structure import Structure


def _write_betas(structure: Structure) -> dict[str, Any]:
    scaling = (structure.has(LatentAttention) and structure["rope_scaling"]) or {}
    return {name: float(scaling[name]) for name in ("beta_fast", "beta_slow") if scaling.get(name)}


# The tables read these two fields of latent attention's config, which no flag sets. Kimi K2 needs them.
LATENT_YARN = Provider(settings=[Derived((), lambda args, fields: {}, _write_betas)])

# Both specs compute the same from the same keys, and only MiniMax's runs with tensor parallelism.
NORMS_ACROSS_HEADS = Provider(
    specs=["minimax_m2.minimax_m2_provider.minimax_m2_layer_spec", "olmoe.olmoe_provider.olmoe_layer_spec"],
    fixed={"qk_norm": True, "qk_norm_across_heads": True},
)
