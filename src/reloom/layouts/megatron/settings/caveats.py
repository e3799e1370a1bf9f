"""Where Megatron and transformers do not quite compute the same, and the user is told so in both directions."""

from reloom.families.tables.latent import NORM_EPS
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.layer_inputs import ClosingExperts, ClosingMlp
from reloom.model.structure import Structure


def caveats(structure: Structure) -> list[str]:
    warnings = []
    scaling = structure["rope_scaling"] or {"rope_type": None}
    if scaling["rope_type"] == "llama3" and scaling["factor"] != 8:
        warnings.append(
            f"The llama3 rope factor {scaling['factor']:g} is kept, but the stock GPT builder of Megatron-LM 0.19 "
            "and earlier ignores --rope-scaling-factor and uses 8. It holds in 0.21 and in Megatron-Bridge."
        )
    if scaling["rope_type"] == "linear" and not structure["scaled_embedding"]:
        warnings.append(
            f"The linear rope factor {scaling['factor']:g} is kept, but Megatron-LM's stock GPT builder ignores "
            "--rotary-seq-len-interpolation-factor in 0.9 to 0.16. It holds in 0.19 and in Megatron-Bridge."
        )
    if structure.has(LatentAttention) and structure["norm_eps"] != NORM_EPS:
        warnings.append(
            f"Megatron norms the attention's latents with the model's epsilon, {structure['norm_eps']:g}. "
            f"transformers uses {NORM_EPS:g} there whatever the config says, so the two differ slightly."
        )
    if structure["output_norms"] and structure["norm_eps"] != 1e-5 and not structure.has(ClosingMlp):
        blocks = "attention" if structure.has(ClosingExperts) else "attention and MLP"
        warnings.append(
            f"Megatron-Bridge norms the output of {blocks} with an epsilon of 1e-05 whatever the config says. "
            f"transformers uses the model's, {structure['norm_eps']:g}, so the two differ slightly."
        )
    if (
        structure["vision"] == "siglip"
        and 0 < max(structure.each("window")) < structure["vision_links"]["mm_tokens_per_image"]
    ):
        warnings.append(
            "An image is longer than the window, which Megatron-Bridge applies within it and transformers does not."
        )
    if structure.kind == "encoder" and structure["activation"] != "gelu":
        warnings.append(
            f"Megatron's BERT has the exact GELU in its LM head, and {structure['activation']} in its layers. "
            "transformers has one hidden_act for both, so the LM head's logits differ slightly between the two."
        )
    return warnings


def writing_caveats(structure: Structure, is_local: bool) -> list[str]:
    """What some or all releases of Megatron-LM do not build as the flags describe it."""
    warnings = []
    if structure.has(LatentAttention) and is_local:
        warnings.append(
            "No release of Megatron builds latent attention with --transformer-impl local as it is shipped."
        )
    if structure.has(LatentAttention) and not structure["query_rank"]:
        warnings.append(
            "Where latent attention has no query rank, the stock builder of Megatron-LM 0.21 norms the query's input "
            "a second time, and so computes another model. Load this one with 0.16, or with a spec without that norm."
        )
    return warnings
