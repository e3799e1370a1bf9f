"""The vision towers, which llama.cpp keeps in a second file of the architecture `clip`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from reloom.layouts.gguf.architecture import Table
from reloom.layouts.gguf.forms import Form, Split, joined
from reloom.model.config import Config, setting
from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import MAX_LAYERS, Structure
from reloom.model.vision import VISION
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor

_IMAGE, _PATCH, _DEPTH, _EPS = "image_size", "patch_size", "block_count", "attention.layer_norm_epsilon"
_POOLED, _PERIOD, _TAPS = "projector.scale_factor", "n_wa_pattern", "is_deepstack_layers"
_HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@dataclass(frozen=True, kw_only=True)
class Projector(Table):
    """Its keys are those under `clip.vision.`. Its settings are a tower's `vision_config` and `vision_links` as one."""

    name: str
    towers: Mapping[str, str]  # by the architecture of the language model
    activation: str  # as in the key `clip.use_gelu`
    sizes: Mapping[str, str]  # the key of each setting that has one of its own
    read: Callable[[Config], dict[str, Any]]  # It gives the other settings, as llama.cpp has them.
    write: Callable[[Config], dict[str, Any]]
    processor: Callable[[Config], dict[str, Any]]  # transformers' usual preprocessor_config.json
    may_be_swapped: bool = True  # Early files have the names of the MLP's matrices the wrong way round.


def _schema(layers: str, layer: Sequence[Rule], outside: Sequence[Rule]) -> Schema:
    return Schema(*within("v.blk.{}.", f"{VISION}{layers}.{{}}.", layer), *within("", VISION, outside))


def _read_siglip(keys: Config) -> dict[str, Any]:
    side = (
        setting(keys, _IMAGE, int)
        // setting(keys, _PATCH, int)
        // setting({_POOLED: 4, **keys}, _POOLED, int)
    )
    return {"layer_norm_eps": keys.get(_EPS), "mm_tokens_per_image": side**2, "vision_use_head": False}


def _write_siglip(own: Config) -> dict[str, Any]:
    pooled = own[_IMAGE] // own[_PATCH] // math.isqrt(own["mm_tokens_per_image"])
    return {_EPS: own["layer_norm_eps"], _POOLED: max(pooled, 1)}


_SIZES = {"hidden_size": "embedding_length", "intermediate_size": "feed_forward_length", _PATCH: _PATCH}
_PLUS_ONE = Form(
    lambda tensor, structure: affine(tensor, "", shift=1.0, dtype=FLOAT32),
    lambda tensor, shape, structure: affine(tensor, "", shift=-1.0, dtype=FLOAT32),
)

GEMMA3 = Projector(
    name="gemma3",
    towers={"gemma3": "siglip"},
    activation="gelu",
    sizes=_SIZES
    | {"num_hidden_layers": _DEPTH, "num_attention_heads": "attention.head_count", _IMAGE: _IMAGE},
    read=_read_siglip,
    write=_write_siglip,
    processor=lambda own: (
        {"image_processor_type": "Gemma3ImageProcessor", **_HALF}
        | {"size": dict.fromkeys(("height", "width"), own[_IMAGE])}
    ),
    schema=_schema(
        "tower.encoder.layers",
        [
            Rule("ln1", "layer_norm1"),
            *(Rule(f"attn_{part}", f"self_attn.{part}_proj") for part in ("q", "k", "v", "out")),
            Rule("ln2", "layer_norm2"),
            Rule("ffn_up", "mlp.fc1"),
            Rule("ffn_down", "mlp.fc2"),
        ],
        [
            Rule("v.patch_embd", "tower.embeddings.patch_embedding"),
            Rule("v.position_embd", "tower.embeddings.position_embedding"),
            Rule("v.post_ln", "tower.post_layernorm"),
            Rule("mm.soft_emb_norm", "projector.norm"),
            Rule("mm.input_projection", "projector.output", transposed=True),
        ],
    ),
    forms={"mm.soft_emb_norm": [_PLUS_ONE]},
)


def _frames(kernel: Tensor, structure: Structure) -> list[Tensor]:
    return [frame.reshape((*kernel.shape[:2], *kernel.shape[3:])) for frame in kernel.chunk(2, axis=2)]


def _kernel(frames: Sequence[Tensor]) -> Tensor:
    return joined([frame.reshape((*frame.shape[:2], 1, *frame.shape[2:])) for frame in frames], axis=2)


def _qwen_processor(colours: Config) -> Callable[[Config], dict[str, Any]]:
    return lambda own: {"image_processor_type": "Qwen2VLImageProcessor", _PATCH: own[_PATCH], **colours}


def _read_qwen2_5(keys: Config) -> dict[str, Any]:
    period = setting(keys, _PERIOD, int)
    full = [
        layer for layer in range(min(setting(keys, _DEPTH, int), MAX_LAYERS)) if (layer + 1) % period == 0
    ]
    return {"fullatt_block_indexes": full, "tokens_per_second": 2}


def _write_qwen2_5(own: Config) -> dict[str, Any]:
    return {_IMAGE: 560, _EPS: 1e-6, _PERIOD: min(own["fullatt_block_indexes"], default=own["depth"]) + 1}


_QWEN_SIZES = _SIZES | {
    "depth": _DEPTH,
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
}
_QWEN_LAYER = [Rule("ln1", "norm1"), Rule("attn_out", "attn.proj"), Rule("ln2", "norm2")]
_QWEN_PATCHES = Rule("v.patch_embd", "patch_embed.proj")
_FRAMES = {"v.patch_embd.weight": Split(("v.patch_embd.weight", "v.patch_embd.weight.1"), _frames, _kernel)}
_THIRDS = Split(("attn_q", "attn_k", "attn_v"), lambda tensor, structure: tensor.chunk(3), joined)

QWEN2_5 = Projector(
    name="qwen2.5vl_merger",
    towers={"qwen2vl": "qwen2_5_vl"},
    activation="silu",
    sizes=_QWEN_SIZES,
    read=_read_qwen2_5,
    write=_write_qwen2_5,
    processor=_qwen_processor(
        {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
    ),
    schema=_schema(
        "blocks",
        [
            *_QWEN_LAYER,
            Rule("attn_qkv", "attn.qkv"),
            *(Rule(f"ffn_{part}", f"mlp.{part}_proj") for part in ("gate", "up", "down")),
        ],
        [
            _QWEN_PATCHES,
            Rule("v.post_ln", "merger.ln_q"),
            Rule("mm.0", "merger.mlp.0"),
            Rule("mm.2", "merger.mlp.2"),
        ],
    ),
    splits={**_FRAMES, "attn_qkv": _THIRDS},
)


def _read_qwen3(keys: Config) -> dict[str, Any]:
    side, taps = setting(keys, _IMAGE, int) // setting(keys, _PATCH, int), keys.get(_TAPS)
    layers = [layer for layer, is_tap in enumerate(taps if isinstance(taps, list) else ()) if is_tap]
    return {"num_position_embeddings": side**2, "deepstack_visual_indexes": layers}


def _write_qwen3(own: Config) -> dict[str, Any]:
    taps = np.isin(np.arange(own["depth"]), own.get("deepstack_visual_indexes", []))
    size = math.isqrt(own["num_position_embeddings"]) * own[_PATCH]
    return {_IMAGE: size, _EPS: 1e-6, "spatial_merge_size": 2, _TAPS: taps}


_MERGER = [Rule("norm", "norm"), Rule("fc1", "linear_fc1"), Rule("fc2", "linear_fc2")]

QWEN3 = replace(
    QWEN2_5,
    name="qwen3vl_merger",
    towers={"qwen3vl": "qwen3_vl", "qwen3vlmoe": "qwen3_vl", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5"},
    activation="gelu",
    read=_read_qwen3,
    write=_write_qwen3,
    processor=_qwen_processor(_HALF),
    schema=_schema(
        "blocks",
        [
            *_QWEN_LAYER,
            Rule("attn_qkv", Pack("attn.query", "attn.key", "attn.value")),
            Rule("ffn_up", "mlp.linear_fc1"),
            Rule("ffn_down", "mlp.linear_fc2"),
        ],
        [
            _QWEN_PATCHES,
            Rule("v.position_embd", "pos_embed"),
            Rule("v.post_ln", "merger.norm"),
            Rule("mm.0", "merger.linear_fc1"),
            Rule("mm.2", "merger.linear_fc2"),
            *within("v.deepstack.{}.", "deepstack_merger_list.{}.", _MERGER),
        ],
    ),
    splits=_FRAMES,
    may_be_swapped=False,
)

PROJECTORS = {each.name: each for each in (GEMMA3, QWEN2_5, QWEN3)}
