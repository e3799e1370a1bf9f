"""The vision towers: the settings of each, with transformers' defaults."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reloom.model import vision_tensors
from reloom.model.blocks.base import Slot
from reloom.model.vision_tensors import AUDIO, Sizes

VISION = "vision."  # goes before the roles of a tower


@dataclass(frozen=True)
class VisionTower:
    # The default of a key that lists a value for each layer is a function of their number.
    config: Mapping[str, Any]  # the keys of vision_config that bear on the arithmetic
    links: Mapping[str, Any]  # those of the whole model's config that do
    slots: Callable[[Sizes], Iterator[Slot]]
    model_type: str = ""  # where the whole model's does not imply it
    rope_theta: float = 10000.0
    always_has_audio: bool = False  # The audio tower is built even if the config does not describe it.


def _muse_layer_types(layers: int) -> list[str]:
    return [f"{'window' if (n + 1) % 4 and n + 1 < layers else 'full'}_attention" for n in range(layers)]


def _token_ids(**ids: int) -> dict[str, int]:
    return {f"{name}_token_id": number for name, number in ids.items()}


_VIDEO = {"in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN = _VIDEO | {"num_heads": 16, "out_hidden_size": 3584}
_QWEN3 = _QWEN | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_QWEN_TOKENS = _token_ids(image=151655, video=151656, vision_start=151652, vision_end=151653)
_TANH = {"hidden_act": "gelu_pytorch_tanh"}
_CONFORMER = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "hidden_act": "silu"}
_CONFORMER |= {"subsampling_conv_channels": [128, 32], "conv_kernel_size": 5, "output_proj_dims": 1536}
_CONFORMER |= {"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0}
_CONFORMER |= {"attention_logit_cap": 50.0, "attention_invalid_logits_value": -1e9, "residual_weight": 0.5}
_CONFORMER |= {"use_clipped_linears": True, "rms_norm_eps": 1e-6, "gradient_clipping": 1e10}
_PYRAMID: dict[str, Any] = {"num_hidden_layers": 4, "mlp_ratio": 4.0, "conv_kernel_size": 7}
_PYRAMID |= {"hidden_act": "gelu", "rms_norm_eps": 1e-6, "out_hidden_size": 8192}
_PYRAMID |= {"patch_sizes": lambda layers: [16, 6, 5, 4], "depths": lambda layers: [2, 2, 2, 2]}
_PYRAMID["hidden_sizes"] = lambda layers: [256, 512, 1024, 2048]

TOWERS = {
    "qwen2_5_vl": VisionTower(
        {
            **_QWEN,
            "depth": 32,
            "hidden_size": 3584,
            "intermediate_size": 3420,
            "patch_size": 14,
            "hidden_act": "silu",
        }
        | {"tokens_per_second": 4, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]},
        _QWEN_TOKENS,
        vision_tensors.qwen2_5,
    ),
    "qwen3_vl": VisionTower(
        {**_QWEN3, **_TANH, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]},
        _QWEN_TOKENS,
        vision_tensors.qwen3,
    ),
    **dict.fromkeys(
        ("qwen3_5", "qwen4"),  # The two are alike, but each has a provider of its own.
        VisionTower(
            {**_QWEN3, **_TANH, "num_position_embeddings": 2304},
            _token_ids(image=248056, video=248057, vision_start=248053, vision_end=248054),
            vision_tensors.qwen3,
        ),
    ),
    "glm4v": VisionTower(
        {
            **_VIDEO,
            "depth": 24,
            "hidden_size": 1536,
            "intermediate_size": 13696,
            "num_heads": 12,
            "patch_size": 14,
        }
        | {"image_size": 336, "out_hidden_size": 4096, "hidden_act": "silu", "attention_bias": False}
        | {"rms_norm_eps": 1e-5},
        _token_ids(image=151363, video=151364, image_start=151339, image_end=151340)
        | _token_ids(video_start=151341, video_end=151342),
        vision_tensors.glm4v,
    ),
    "siglip": VisionTower(
        {
            **_TANH,
            "num_hidden_layers": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
        }
        | {
            "num_channels": 3,
            "image_size": 224,
            "patch_size": 16,
            "layer_norm_eps": 1e-6,
            "vision_use_head": True,
        },
        {
            "mm_tokens_per_image": 256,
            "image_token_index": 262144,
            "boi_token_index": 255999,
            "eoi_token_index": 256000,
        },
        vision_tensors.siglip,
        "siglip_vision_model",
    ),
    "pixtral": VisionTower(
        {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        | {"num_channels": 3, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu"},
        {"image_token_index": 10, "projector_hidden_act": "gelu", "vision_feature_layer": -1}
        | {"multimodal_projector_bias": False, "spatial_merge_size": 2},
        vision_tensors.pixtral,
        "pixtral",
    ),
    "gemma4": VisionTower(
        {"num_hidden_layers": 16, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        | {"num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh"}
        | {"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240, "rms_norm_eps": 1e-6}
        | {"use_clipped_linears": False, "standardize": False}
        | {"default_output_length": 280},  # vLLM cannot do without this one.
        {**_token_ids(image=258880, video=258884, audio=258881), AUDIO: _CONFORMER},
        vision_tensors.gemma4,
        "gemma4_vision",
        rope_theta=100.0,
    ),
    "minimax": VisionTower(
        {"num_hidden_layers": 32, "hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 16}
        | {"num_channels": 3, "patch_size": 14, "temporal_patch_size": 2, "spatial_merge_size": 2}
        | {"image_size": 2016, "hidden_act": "gelu", "layer_norm_eps": 1e-5},
        {"image_token_index": 200025, "video_token_index": 200026, "projector_hidden_size": 6144},
        vision_tensors.minimax,
    ),
    "muse": VisionTower(
        {"num_hidden_layers": 50, "hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 16}
        | {"patch_size": 14, "patch_temporal": 2, "merge_size": 2, "pos_emb_height": 32, "pos_emb_width": 32}
        | {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "layer_types": _muse_layer_types},
        {"out_hidden_size": 6144, "projector_hidden_size": 4096, "projector_hidden_act": "gelu"}
        | {**_token_ids(image=200092, video=200091, audio=200038), AUDIO: _PYRAMID},
        vision_tensors.muse,
        "muse_spark_vision",
        always_has_audio=True,
    ),
    "moon": VisionTower(
        {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
        | {"patch_size": 14, "pos_emb_height": 64, "pos_emb_width": 64, "pos_emb_time": 4}
        | {"merge_kernel_size": [2, 2], **_TANH},
        {"projection_hidden_size": 1152, "projection_layer_norm_eps": 1e-5}
        | _token_ids(image=163605, video=163840, vision_start=163602, vision_end=163604),
        vision_tensors.moon,
    ),
    "glm5": VisionTower(
        {
            **_VIDEO,
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_heads": 16,
            "patch_size": 14,
        }
        | {"out_hidden_size": 1536, "projection_intermediate_size": 10240, "hidden_act": "silu"}
        | {"attention_bias": True, "rms_norm_eps": 1e-5, "swiglu_limit": 10.0},
        _token_ids(image=154854, video=154855, image_start=154830, image_end=154831)
        | _token_ids(video_start=154832, video_end=154833),
        vision_tensors.glm5,
    ),
    "inkling": VisionTower(
        {"num_hidden_layers": 23, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        | {"num_channels": 3, "patch_size": 20, "temporal_patch_size": 2, "spatial_merge_size": 2}
        | {"posemb_grid_size": 32, "projection_hidden_dim": 4096, "projector_bias": False}
        | {"hidden_act": "gelu", "layer_norm_eps": 1e-5},
        _token_ids(image=200054),
        vision_tensors.inkling,
        "inkling2_vision",
    ),
}
