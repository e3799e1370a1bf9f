"""The providers of text models other than Gemma."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers.base import Provider
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields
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


def _read_softmax(args: Config, fields: Fields) -> Fields:
    if fields.get("router_score") != "sigmoid":
        raise ReloomError(
            "The run's router takes a softmax of log-odds, which reloom has no counterpart for."
        )
    return {"router_score": "softmax"}


def _write_softmax(structure: Structure) -> dict[str, Any]:
    return {
        "moe_router_score_function": "sigmoid",
        "moe_router_pre_softmax": False,
        "moe_router_dtype": "fp32",
        "moe_router_enable_expert_bias": structure["router_selection_bias"],
    }


# Megatron adds a selection bias only to a sigmoid. This router gives the sigmoid the log-odds of a softmax.
BIASED_SOFTMAX = Provider(
    specs=["ernie.ernie_router.ernie45_decoder_block_spec"],
    settings=[Derived((), _read_softmax, _write_softmax)],
)
