"""The providers of vision models. All but Qwen3's wrap transformers' own tower, which every rank has whole."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers import gemma
from reloom.layouts.megatron.providers.base import (
    MODELS,
    UNSTRETCHED,
    Provider,
    expert_layers,
    require_unstretched,
)
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL, Renaming
from reloom.layouts.megatron.tables.base import Cut
from reloom.model.config import Config, Derived, Fields, Setting, setting
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure
from reloom.model.vision import TOWERS, VISION
from reloom.model.vision_settings import section, vision_settings

_WITHIN = Renaming(prefix=LANGUAGE_MODEL)

# Fields that only choose what is trained and where, or that repeat vision_config and are not read.
_IDLE = tuple(
    """freeze_language_model freeze_vision_model freeze_vision_projection add_encoder add_decoder patch_size
    temporal_patch_size spatial_merge_size in_channels num_position_embeddings head_dim out_hidden_size
    deepstack_visual_indexes hf_text_config decoder_sparse_step mlp_only_layers return_dict vision_dp_when_cp
    apply_rotary_pos_emb_in_fp32 pretrained_model_name""".split()  # noqa: SIM905
)


def config_class(module: str, name: str) -> dict[str, str]:
    return {"_target_": f"transformers.models.{module}.configuration_{module}.{name}"}


def tower_row(tower: str, module: str, name: str, spelt: Mapping[str, str] = {}, **fixed: Any) -> Setting:
    """`spelt` has Bridge's names for the links, where they differ. `fixed` keys of the tower are fixed in its code."""
    links = {key: spelt.get(key, key) for key in TOWERS[tower].links}

    def read(args: Config, fields: Fields) -> Fields:
        inner = {**section(args, "vision_config"), **fixed}
        return vision_settings(
            tower, {"vision_config": inner, **{key: args.get(links[key]) for key in links}}
        )

    def write(structure: Structure) -> dict[str, Any]:
        own = {links[key]: value for key, value in structure["vision_links"].items()}
        return own | {"vision_config": config_class(module, name) | structure["vision_config"]}

    return Derived(("vision_config", *links.values(), *_IDLE), read, write)


def _read_sections(args: Config, fields: Fields) -> Fields:
    require_unstretched(fields)
    sections = args.get("mrope_section")
    if args.get("position_embedding_type") != "mrope" or not isinstance(sections, list | tuple):
        raise ReloomError(
            "The run's provider rotates by sections, but the run has no mrope with an mrope_section."
        )
    return {
        "position_sections": tuple(setting({"mrope_section": n}, "mrope_section", int, 0) for n in sections)
    }


def _write_sections(structure: Structure) -> dict[str, Any]:
    sections = list(structure["position_sections"])
    return UNSTRETCHED | {"position_embedding_type": "mrope", "mrope_section": sections}


def _sectioned(kind: str, *settings: Setting, renaming: Renaming = _WITHIN, **more: Any) -> Provider:
    sections = Derived(("position_embedding_type", "mrope_section"), _read_sections, _write_sections)
    assumed = {"position_embedding_type": "rope"}
    return Provider(
        fixed={"vision": kind}, settings=[sections, *settings], assumed=assumed, renaming=renaming, **more
    )


_WRAPPED = [Rule("visual.", VISION)]
_MERGER = [
    Rule("patch_norm", "norm", cut=Cut.WHOLE),
    Rule("linear_fc1", "linear_fc1", cut=Cut.ROWS),
    Rule("linear_fc2", "linear_fc2", cut=Cut.COLUMNS),
]
_LAYER = [
    Rule("self_attention.linear_qkv.layer_norm_", "norm1", suffixes=("weight", "bias")),
    Rule("self_attention.linear_qkv", Pack("attn.query", "attn.key", "attn.value", per="head"), cut=Cut.ROWS),
    Rule("self_attention.linear_proj", "attn.proj", cut=Cut.COLUMNS),
    Rule("mlp.linear_fc1.layer_norm_", "norm2", suffixes=("weight", "bias")),
    *within("mlp.", "mlp.", _MERGER[1:]),
]
_REBUILT = [
    Rule("vision_model.", VISION),
    *within("vision_model.decoder.layers.{}.", VISION + "blocks.{}.", _LAYER),
    *within("vision_model.merger.", VISION + "merger.", _MERGER),
    *within("vision_model.decoder.deepstack_merger_list.{}.", VISION + "deepstack_merger_list.{}.", _MERGER),
]
FIXED_WHEN_REBUILT: dict[str, Any] = {"hidden_act": None, "rope_parameters": None, "rope_theta": None}

QWEN2_5_VL = _sectioned(
    "qwen2_5_vl",
    tower_row("qwen2_5_vl", "qwen2_5_vl", "Qwen2_5_VLVisionConfig"),
    classes=["qwen_vl.qwen25_vl_provider.Qwen25VLModelProvider"],
    tower=_WRAPPED,
)

QWEN3_VL = _sectioned(
    "qwen3_vl",
    tower_row("qwen3_vl", "qwen3_vl", "Qwen3VLVisionConfig", **FIXED_WHEN_REBUILT),
    expert_layers(are_alike=True),
    classes=["qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider"],
    with_experts="qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider",
    tower=_REBUILT,
    numbers_layers=True,
)

QWEN3_5 = _sectioned(
    "qwen3_5",
    tower_row("qwen3_5", "qwen3_5", "Qwen3_5VisionConfig", **FIXED_WHEN_REBUILT),
    expert_layers(are_alike=True),
    classes=[
        "qwen_vl.qwen35_vl_provider.Qwen35VLModelProvider",
        "qwen_vl.qwen35_vl_config.Qwen35VLModelConfig",
    ],
    with_experts="qwen_vl.qwen35_vl_provider.Qwen35VLMoEModelProvider",
    specs=["qwen_vl.modeling_qwen35.hybrid_model.qwen35_vl_hybrid_stack_spec"],
    tower=_REBUILT,
    renaming=replace(_WITHIN, layers_for_each=2),
    numbers_layers=True,
)

GLM4V = _sectioned(
    "glm4v",
    tower_row("glm4v", "glm4v", "Glm4vVisionConfig"),
    expert_layers(are_alike=False),
    classes=["glm_vl.glm_45v_provider.GLM45VModelProvider"],
    tower=_WRAPPED,
)


def _read_projector(args: Config, fields: Fields) -> Fields:
    own, tower = section(args, "vision_projector_config"), fields["vision_config"]
    side = setting(own, "image_size", int) // setting(own, "patch_dim", int)
    if (
        side != tower["image_size"] // tower["patch_size"]
        or own.get("layernorm_epsilon") != tower["layer_norm_eps"]
    ):
        raise ReloomError(
            "The run's vision_projector_config has other patches or another epsilon than its tower."
        )
    return {
        "vision_links": fields["vision_links"]
        | {"mm_tokens_per_image": setting(own, "tokens_per_image", int)}
    }


def _write_projector(structure: Structure) -> dict[str, Any]:
    tower = structure["vision_config"]
    projector = {
        "_target_": f"{MODELS}.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig",
        "input_size": tower["hidden_size"],
        "hidden_size": structure["hidden_size"],
        "image_size": tower["image_size"],
        "patch_dim": tower["patch_size"],
        "tokens_per_image": structure["vision_links"]["mm_tokens_per_image"],
        "layernorm_epsilon": tower["layer_norm_eps"],
    }
    return {"vision_projector_config": projector}


_GEMMA_TOKENS = {"image_token_index": "image_token_id", "boi_token_index": "vision_start_token_id"}
_GEMMA_TOKENS |= {"eoi_token_index": "vision_end_token_id"}

GEMMA3 = replace(
    gemma.GEMMA3,
    classes=["gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider"],
    fixed={**gemma.GEMMA3.fixed, "vision": "siglip"},
    renaming=_WITHIN,
    settings=[
        *gemma.GEMMA3.settings,
        tower_row("siglip", "siglip", "SiglipVisionConfig", _GEMMA_TOKENS),
        Derived(("vision_projector_config",), _read_projector, _write_projector),
    ],
    tower=[
        Rule("vision_tower.", VISION + "tower.", also=("vision_tower.vision_model.",)),
        Rule("multi_modal_projector.mm_soft_embed_norm", VISION + "projector.norm", cut=Cut.WHOLE),
        Rule("multi_modal_projector.proj", VISION + "projector.output", cut=Cut.ROWS),
    ],
)

_BETA, _SPAN = "llama_4_scaling_beta", "original_max_position_embeddings"


def _read_mistral3(args: Config, fields: Fields) -> Fields:
    config = section(args, "hf_config")
    rope = section(section(config, "text_config"), "rope_parameters")
    growth = setting(rope, _BETA, float, 0.0)
    tower = vision_settings("pixtral", {**config, "image_token_index": args.get("image_token_id")})
    return tower | {"query_growth": growth, "query_growth_span": setting(rope, _SPAN, int) if growth else 0}


def _write_mistral3(structure: Structure) -> dict[str, Any]:
    """Its hf_config is read for the tower, the projector and the queries' growth alone."""
    rope = {
        "rope_type": "default",
        _BETA: structure["query_growth"],
        _SPAN: structure["query_growth_span"] or 1,
    }
    text = {"model_type": "ministral3", "rope_parameters": rope}
    text |= {"hidden_size": structure["hidden_size"], "rms_norm_eps": structure["norm_eps"]}
    config = {**config_class("mistral3", "Mistral3Config"), **structure["vision_links"], "text_config": text}
    config["vision_config"] = {"model_type": "pixtral", **structure["vision_config"]}
    return {"hf_config": config, "image_token_id": config["image_token_index"]}


MISTRAL3 = Provider(
    classes=["ministral3.ministral3_provider.Ministral3ModelProvider"],
    specs=["ministral3.ministral3_provider.ministral_layer_spec"],
    fixed={"vision": "pixtral"},
    renaming=_WITHIN,
    settings=[Derived(("hf_config", "image_token_id", *_IDLE), _read_mistral3, _write_mistral3)],
    tower=[Rule("vision_tower.", VISION + "tower."), Rule("multi_modal_projector.", VISION + "projector.")],
)
