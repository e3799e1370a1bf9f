"""Kimi K2.5's provider, which builds the tower from the code beside the published weights."""

from typing import Any

from reloom.families.tables import moon_vit
from reloom.layouts.megatron.providers.base import Provider, expert_layers
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL, Renaming
from reloom.layouts.megatron.providers.text import LATENT_YARN
from reloom.layouts.megatron.providers.vision import config_class
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields
from reloom.model.schema import within
from reloom.model.structure import Structure
from reloom.model.vision import VISION
from reloom.model.vision_settings import section, vision_settings

_IMAGE = "media_placeholder_token_id"
_FIXED_IN_CODE = {"hidden_act": None, "rope_parameters": None, "rope_theta": None}
_KEYS = f"""vision_config image_token_id {_IMAGE} hf_model_path trust_remote_code generation_config ignore_index
    freeze_language_model freeze_vision_model freeze_vision_projection"""


def _read_tower(args: Config, fields: Fields) -> Fields:
    tower = {**section(args, "vision_config"), **_FIXED_IN_CODE}
    ids = {key: value for key, value in tower.items() if key.startswith(("video_token", "vision_"))}
    return vision_settings(
        "moon", moon_vit.in_both_spellings({**ids, _IMAGE: args.get(_IMAGE), "vision_config": tower})
    )


def _write_tower(structure: Structure) -> dict[str, Any]:
    """The provider has no fields for the ids that only transformers reads, so its tower's config keeps them."""
    links = structure["vision_links"]
    config = moon_vit.as_published(
        links | {"vision_config": structure["vision_config"]}, structure["hidden_size"]
    )
    ids = {key: value for key, value in links.items() if key.startswith(("video_token", "vision_"))}
    tower = config_class("kimi_k25", "Kimi_K25VisionConfig") | config["vision_config"] | ids
    return {"vision_config": tower, "image_token_id": config[_IMAGE], _IMAGE: config[_IMAGE]}


KIMI_K25 = Provider(
    classes=[
        "kimi_vl.kimi_k25_vl_provider.KimiK25VLModelProvider",
        "kimi_vl.kimi_k25_vl_config.KimiK25VLModelConfig",
    ],
    has_plain_layers=True,
    fixed={"vision": "moon", "mixer": LatentAttention},
    settings=[
        *LATENT_YARN.settings,
        Derived(tuple(_KEYS.split()), _read_tower, _write_tower),
        expert_layers(are_alike=False),
    ],
    tower=within("", VISION, moon_vit.NAMES),
    renaming=Renaming(prefix=LANGUAGE_MODEL),
    loading="Bridge builds the tower from the model's own code, so override hf_model_path with the published "
    "model's folder, and trust_remote_code with True.",
)
