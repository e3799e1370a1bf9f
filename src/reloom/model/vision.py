"""The vision towers: the settings of each, with transformers' defaults, and the shapes of its tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from reloom.model.blocks.base import Slot, linear

Sizes: TypeAlias = Mapping[str, Any]
VISION = "vision."  # goes before the roles of a tower


@dataclass(frozen=True)
class VisionTower:
    config: Mapping[str, Any]  # the keys of vision_config that bear on the arithmetic
    links: Mapping[str, Any]  # those of the whole model's config that do
    slots: Callable[[Sizes], Iterator[Slot]]
    model_type: str = ""  # where the whole model's does not imply it


def _norm(name: str, size: int, bias: bool = False) -> Iterator[Slot]:
    """Every framework stores these alike, so none is marked as a scale that may be stored less one."""
    return (Slot(f"{name}.{kind}", (size,)) for kind in ("weight", "bias")[: 1 + bias])


def _convolution(name: str, *shape: int, bias: bool = True) -> list[Slot]:
    return [Slot(f"{name}.weight", shape), Slot(f"{name}.bias", shape[:1])][: 1 + bias]


def _gated(name: str, size: int, inner: int, bias: bool = False) -> Iterator[Slot]:
    yield from linear(f"{name}.gate_proj", inner, size, bias)
    yield from linear(f"{name}.up_proj", inner, size, bias)
    yield from linear(f"{name}.down_proj", size, inner, bias)


def _repeated(name: str, count: int, *parts: Iterable[Slot]) -> Iterator[Slot]:
    slots = [slot for part in parts for slot in part]
    return (replace(slot, role=f"{name}.{{}}.{slot.role}", depth=n) for n in range(count) for slot in slots)


def _video_patches(sizes: Sizes, bias: bool) -> list[Slot]:
    kernel = (sizes["temporal_patch_size"], sizes["patch_size"], sizes["patch_size"])
    return _convolution("patch_embed.proj", sizes["hidden_size"], sizes["in_channels"], *kernel, bias=bias)


def _qwen2_5(sizes: Sizes) -> Iterator[Slot]:
    size = sizes["hidden_size"]
    merged = size * sizes["spatial_merge_size"] ** 2
    yield from _video_patches(sizes, bias=False)
    yield from _repeated(
        "blocks",
        sizes["depth"],
        _norm("norm1", size),
        linear("attn.qkv", 3 * size, size, bias=True),
        linear("attn.proj", size, size, bias=True),
        _norm("norm2", size),
        _gated("mlp", size, sizes["intermediate_size"], bias=True),
    )
    yield from _norm("merger.ln_q", size)
    yield from linear("merger.mlp.0", merged, merged, bias=True)
    yield from linear("merger.mlp.2", sizes["out_hidden_size"], merged, bias=True)


def _qwen3(sizes: Sizes) -> Iterator[Slot]:
    """Megatron-Bridge rebuilds this one from its own layers, so its queries, keys and values are roles apart."""
    size, inner, heads = sizes["hidden_size"], sizes["intermediate_size"], sizes["num_heads"]
    merged = size * sizes["spatial_merge_size"] ** 2
    merging = [
        *linear("linear_fc1", merged, merged, bias=True),
        *linear("linear_fc2", sizes["out_hidden_size"], merged, bias=True),
    ]
    yield from _video_patches(sizes, bias=True)
    yield from linear("pos_embed", sizes["num_position_embeddings"], size)
    yield from _repeated(
        "blocks",
        sizes["depth"],
        _norm("norm1", size, bias=True),
        *(linear(f"attn.{part}", size, size, bias=True, head=heads) for part in ("query", "key", "value")),
        linear("attn.proj", size, size, bias=True),
        _norm("norm2", size, bias=True),
        linear("mlp.linear_fc1", inner, size, bias=True),
        linear("mlp.linear_fc2", size, inner, bias=True),
    )
    yield from (replace(s, role=f"merger.{s.role}") for s in (*_norm("norm", size, bias=True), *merging))
    taps = len(sizes.get("deepstack_visual_indexes", ()))
    yield from _repeated("deepstack_merger_list", taps, _norm("norm", merged, bias=True), merging)


def _glm4v(sizes: Sizes) -> Iterator[Slot]:
    size, out, merge = sizes["hidden_size"], sizes["out_hidden_size"], sizes["spatial_merge_size"]
    yield from _video_patches(sizes, bias=True)
    yield from _norm("post_conv_layernorm", size)
    yield from linear(
        "embeddings.position_embedding", (sizes["image_size"] // sizes["patch_size"]) ** 2, size
    )
    yield from _repeated(
        "blocks",
        sizes["depth"],
        _norm("norm1", size),
        linear("attn.qkv", 3 * size, size, sizes["attention_bias"]),
        linear("attn.proj", size, size),
        _norm("norm2", size),
        _gated("mlp", size, out),
    )
    yield from _norm("post_layernorm", size)
    yield from _convolution("downsample", out, size, merge, merge)
    yield from linear("merger.proj", out, out)
    yield from _norm("merger.post_projection_norm", out, bias=True)
    yield from _gated("merger", out, sizes["intermediate_size"])


def _siglip(sizes: Sizes) -> Iterator[Slot]:
    size, inner, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    yield from _convolution("tower.embeddings.patch_embedding", size, sizes["num_channels"], patch, patch)
    yield from linear("tower.embeddings.position_embedding", (sizes["image_size"] // patch) ** 2, size)
    yield from _repeated(
        "tower.encoder.layers",
        sizes["num_hidden_layers"],
        _norm("layer_norm1", size, bias=True),
        *(linear(f"self_attn.{part}_proj", size, size, bias=True) for part in ("q", "k", "v", "out")),
        _norm("layer_norm2", size, bias=True),
        linear("mlp.fc1", inner, size, bias=True),
        linear("mlp.fc2", size, inner, bias=True),
    )
    yield from _norm("tower.post_layernorm", size, bias=True)
    yield from _norm("projector.norm", size)
    yield from linear("projector.output", sizes["text_size"], size)


def _pixtral(sizes: Sizes) -> Iterator[Slot]:
    size, text, patch, taps = (
        sizes["hidden_size"],
        sizes["text_size"],
        sizes["patch_size"],
        sizes["vision_feature_layer"],
    )
    yield from _convolution("tower.patch_conv", size, sizes["num_channels"], patch, patch, bias=False)
    yield from _norm("tower.ln_pre", size)
    yield from _repeated(
        "tower.transformer.layers",
        sizes["num_hidden_layers"],
        _norm("attention_norm", size),
        *(linear(f"attention.{part}_proj", size, size) for part in "qkvo"),
        _norm("ffn_norm", size),
        _gated("feed_forward", size, sizes["intermediate_size"]),
    )
    yield from _norm("projector.norm", size)
    yield from linear("projector.patch_merger.merging_layer", size, size * sizes["spatial_merge_size"] ** 2)
    features = size * (len(taps) if isinstance(taps, list) else 1)
    yield from linear("projector.linear_1", text, features, sizes["multimodal_projector_bias"])
    yield from linear("projector.linear_2", text, text, sizes["multimodal_projector_bias"])


def _token_ids(**ids: int) -> dict[str, int]:
    return {f"{name}_token_id": number for name, number in ids.items()}


_VIDEO = {"in_channels": 3, "spatial_merge_size": 2, "temporal_patch_size": 2}
_QWEN = _VIDEO | {"num_heads": 16, "out_hidden_size": 3584}
_QWEN3 = _QWEN | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_QWEN_TOKENS = _token_ids(image=151655, video=151656, vision_start=151652, vision_end=151653)
_TANH = {"hidden_act": "gelu_pytorch_tanh"}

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
        _qwen2_5,
    ),
    "qwen3_vl": VisionTower(
        {**_QWEN3, **_TANH, "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]},
        _QWEN_TOKENS,
        _qwen3,
    ),
    "qwen3_5": VisionTower(
        {**_QWEN3, **_TANH, "num_position_embeddings": 2304},
        _token_ids(image=248056, video=248057, vision_start=248053, vision_end=248054),
        _qwen3,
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
        _glm4v,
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
        _siglip,
        "siglip_vision_model",
    ),
    "pixtral": VisionTower(
        {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
        | {"num_channels": 3, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu"},
        {"image_token_index": 10, "projector_hidden_act": "gelu", "vision_feature_layer": -1}
        | {"multimodal_projector_bias": False, "spatial_merge_size": 2},
        _pixtral,
        "pixtral",
    ),
}
