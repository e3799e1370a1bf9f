"""The recipes of tests/models.py, at sizes that the engines' kernels take."""

import torch

from tests.frameworks.engines.judge import log_probabilities
from tests.models import AS_ANOTHER, MORE_RECIPES, RECIPES, build, loaded

TOKENS = torch.randint(3, 90, (24,), generator=torch.Generator().manual_seed(5)).tolist()

_WIDER = {"hidden_size": 128, "n_embd": 128, "intermediate_size": 192, "n_inner": 192, "head_dim": 32}
_WIDER |= {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 160, "global_head_dim": 64}
_WIDER |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
_WIDER |= {"q_lora_rank": 96, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
_WIDER |= {"v_head_dim": 128, "index_head_dim": 128}


def _widened(settings):
    own = {key: _WIDER[key] if key in _WIDER and value else value for key, value in settings.items()}
    if "mrope_section" in own.get("rope_scaling", ()):  # They add up to half of what is rotated.
        sections = [3, 3, 2] if "partial_rotary_factor" in own or "n_group" in own else [4, 6, 6]
        own["rope_scaling"] = own["rope_scaling"] | {"mrope_section": sections}
    return own | {key: max(own[key], 128) for key in own.keys() & {"max_position_embeddings", "n_positions"}}


def wide(recipe, **more):
    """Its matrices are scaled down for their width, or rounding would grow from layer to layer."""
    settings = (RECIPES | MORE_RECIPES)[AS_ANOTHER.get(recipe, [recipe])[0]][1]
    if "text_config" in settings:
        tower = {
            key: 128 if key == "out_hidden_size" else size for key, size in settings["vision_config"].items()
        }
        model = build(recipe, text_config=_widened(settings["text_config"]) | more, vision_config=tower)
    else:
        model = build(recipe, **_widened(settings) | more)
    for parameter in model.parameters():
        parameter.data *= 0.3 if parameter.ndim > 1 else 1
    for module in model.modules():
        if (
            type(module).__name__ == "Qwen3NextRMSNorm"
        ):  # It adds one, and a scale near two magnifies rounding.
            module.weight.data -= 1
    model.set_attn_implementation("eager")  # No other caps attention's scores.
    return model


def in_transformers(folder):
    return log_probabilities(loaded(folder), TOKENS)
