"""The tensors of each vision or audio tower, from its sizes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from reloom.errors import ReloomError
from reloom.model.blocks.base import Slot, linear

Sizes: TypeAlias = Mapping[str, Any]
AUDIO = "audio_config"  # It is among the links of a model that may have an audio tower too.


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


def qwen2_5(sizes: Sizes) -> Iterator[Slot]:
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


def qwen3(sizes: Sizes) -> Iterator[Slot]:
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


def glm4v(sizes: Sizes) -> Iterator[Slot]:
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


def _clip_layers(sizes: Sizes) -> Iterator[Slot]:
    size, inner = sizes["hidden_size"], sizes["intermediate_size"]
    yield from _repeated(
        "tower.encoder.layers",
        sizes["num_hidden_layers"],
        _norm("layer_norm1", size, bias=True),
        *(linear(f"self_attn.{part}_proj", size, size, bias=True) for part in ("q", "k", "v", "out")),
        _norm("layer_norm2", size, bias=True),
        linear("mlp.fc1", inner, size, bias=True),
        linear("mlp.fc2", size, inner, bias=True),
    )


def siglip(sizes: Sizes) -> Iterator[Slot]:
    size, patch = sizes["hidden_size"], sizes["patch_size"]
    yield from _convolution("tower.embeddings.patch_embedding", size, sizes["num_channels"], patch, patch)
    yield from linear("tower.embeddings.position_embedding", (sizes["image_size"] // patch) ** 2, size)
    yield from _clip_layers(sizes)
    yield from _norm("tower.post_layernorm", size, bias=True)
    yield from _norm("projector.norm", size)
    yield from linear("projector.output", sizes["text_size"], size)


def pixtral(sizes: Sizes) -> Iterator[Slot]:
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


def _clipped(name: str, outputs: int, inputs: int, sizes: Sizes) -> Iterator[Slot]:
    yield from linear(f"{name}.linear", outputs, inputs)
    bounds = ("input_min", "input_max", "output_min", "output_max") if sizes["use_clipped_linears"] else ()
    yield from (Slot(f"{name}.{bound}", (), trained=False) for bound in bounds)


def gemma4(sizes: Sizes) -> Iterator[Slot]:
    size, inner, head = sizes["hidden_size"], sizes["intermediate_size"], sizes["head_dim"]
    queries, keys = head * sizes["num_attention_heads"], head * sizes["num_key_value_heads"]
    linears = {"self_attn.q": (queries, size), "self_attn.k": (keys, size), "self_attn.v": (keys, size)}
    linears |= {"self_attn.o": (size, queries), "mlp.down": (size, inner)}
    linears |= {"mlp.gate": (inner, size), "mlp.up": (inner, size)}
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    yield from linear("vision_tower.patch_embedder.input_proj", size, 3 * sizes["patch_size"] ** 2)
    yield Slot(
        "vision_tower.patch_embedder.position_embedding_table", (2, sizes["position_embedding_size"], size)
    )
    yield from _repeated(
        "vision_tower.encoder.layers",
        sizes["num_hidden_layers"],
        *(_clipped(f"{name}_proj", *shape, sizes) for name, shape in linears.items()),
        *(_norm(f"self_attn.{part}_norm", head) for part in "qk"),
        *(_norm(f"{place}_layernorm", size) for place in norms),
    )
    for name in ("std_bias", "std_scale") if sizes["standardize"] else ():
        yield Slot(f"vision_tower.{name}", (size,), trained=False)
    yield from linear("embed_vision.embedding_projection", sizes["text_size"], size)
    if audio := sizes[AUDIO]:
        yield from (replace(slot, role=f"audio_tower.{slot.role}") for slot in _conformer(audio))
        yield from linear("embed_audio.embedding_projection", sizes["text_size"], audio["output_proj_dims"])


def _conformer(sizes: Sizes) -> Iterator[Slot]:
    size, (first, second) = sizes["hidden_size"], sizes["subsampling_conv_channels"]
    head = size // sizes["num_attention_heads"]
    width, feeds = head * sizes["num_attention_heads"], ("feed_forward1", "feed_forward2")
    linears = {f"self_attn.{part}_proj": (width, size) for part in "qkv"} | {"self_attn.post": (size, size)}
    linears |= {"lconv1d.linear_start": (2 * size, size), "lconv1d.linear_end": (size, size)}
    norms = ["lconv1d.pre_layer_norm", "lconv1d.conv_norm", "norm_pre_attn", "norm_post_attn", "norm_out"]
    for feed in feeds:
        linears |= {f"{feed}.ffw_layer_1": (4 * size, size), f"{feed}.ffw_layer_2": (size, 4 * size)}
        norms += [f"{feed}.pre_layer_norm", f"{feed}.post_layer_norm"]
    for name, outputs, inputs in (("layer0", first, 1), ("layer1", second, first)):
        yield from _convolution(f"subsample_conv_projection.{name}.conv", outputs, inputs, 3, 3, bias=False)
        yield from _norm(f"subsample_conv_projection.{name}.norm", outputs)
    yield from linear("subsample_conv_projection.input_proj_linear", size, first // 4 * second)
    yield from _repeated(
        "layers",
        sizes["num_hidden_layers"],
        *(_clipped(name, *shape, sizes) for name, shape in linears.items()),
        linear("self_attn.relative_k_proj", width, size),
        [Slot("self_attn.per_dim_scale", (head,))],
        _convolution("lconv1d.depthwise_conv1d", size, 1, sizes["conv_kernel_size"], bias=False),
        *(_norm(name, size) for name in norms),
    )
    yield from linear("output_proj", sizes["output_proj_dims"], size, bias=True)


def minimax(sizes: Sizes) -> Iterator[Slot]:
    size, text, middle = sizes["hidden_size"], sizes["text_size"], sizes["projector_hidden_size"]
    kernel = (sizes["temporal_patch_size"], sizes["patch_size"], sizes["patch_size"])
    yield from _convolution(
        "tower.embeddings.patch_embedding", size, sizes["num_channels"], *kernel, bias=False
    )
    yield from _norm("tower.pre_layrnorm", size, bias=True)
    yield from _clip_layers(sizes)
    for name, inputs in (("projector", size), ("merger", text * sizes["spatial_merge_size"] ** 2)):
        yield from linear(f"{name}.linear_1", middle, inputs, bias=True)
        yield from linear(f"{name}.linear_2", text, middle, bias=True)


def muse(sizes: Sizes) -> Iterator[Slot]:
    size, inner, middle = sizes["hidden_size"], sizes["intermediate_size"], sizes["projector_hidden_size"]
    patch = 3 * sizes["patch_temporal"] * sizes["patch_size"] ** 2
    places = sizes["pos_emb_height"] * sizes["pos_emb_width"]
    yield from linear("vision_tower.patch_embedder.patch_embedding", size, patch)
    yield from linear("vision_tower.patch_embedder.position_embedding_table", places, size)
    yield from _norm("vision_tower.ln_pre", size, bias=True)
    yield from _repeated(
        "vision_tower.layers",
        sizes["num_hidden_layers"],
        *(_norm(name, size, bias=True) for name in ("norm1", "norm2")),
        *(linear(f"attn.{part}proj", size, size, bias=True) for part in ("q_", "k_", "v_", "")),
        linear("mlp.fc1", inner, size, bias=True),
        linear("mlp.fc2", size, inner, bias=True),
    )
    yield from _norm("vision_tower.ln_post", size, bias=True)
    yield from linear("vision_adapter.fc1", middle, sizes["out_hidden_size"])
    yield from linear("vision_adapter.fc2", middle, middle)
    yield from linear("vision_projection", sizes["text_size"], middle)
    yield from (replace(slot, role=f"audio_tower.{slot.role}") for slot in _pyramid(sizes[AUDIO]))


def _pyramid(sizes: Sizes) -> Iterator[Slot]:
    """Each layer joins several steps of the one before, beginning with the samples of a waveform."""
    inputs = 1
    layers = zip(sizes["hidden_sizes"], sizes["patch_sizes"], sizes["depths"], strict=True)
    for number, (size, patch, depth) in enumerate(layers):
        layer, inner = f"layers.{number}", int(size * sizes["mlp_ratio"])
        yield from linear(f"{layer}.patch_embedder.proj", size, inputs * patch, bias=True)
        yield from _norm(f"{layer}.patch_embedder.norm", size)
        yield from _repeated(
            f"{layer}.conv_blocks",
            depth,
            _convolution("conv", size, 1, sizes["conv_kernel_size"]),
            _norm("norm", size),
            linear("mlp.fc1", inner, size, bias=True),
            linear("mlp.fc2", size, inner, bias=True),
        )
        inputs = size
    yield from _norm("norm", inputs)
    yield from linear("proj", sizes["out_hidden_size"], inputs, bias=True)
    yield from _norm("post_proj_norm", sizes["out_hidden_size"])


def moon(sizes: Sizes) -> Iterator[Slot]:
    size, inner, patch = sizes["hidden_size"], sizes["intermediate_size"], sizes["patch_size"]
    merged, heads = size * math.prod(sizes["merge_kernel_size"]), sizes["num_attention_heads"]
    if size % (2 * heads):
        raise ReloomError(f"A tower of size {size} has no {heads} heads whose rows can be rotated in pairs.")
    yield from _convolution("vision_tower.patch_embed.proj", size, 3, patch, patch)
    yield Slot(
        "vision_tower.patch_embed.pos_emb.weight", (sizes["pos_emb_height"], sizes["pos_emb_width"], size)
    )
    yield from _repeated(
        "vision_tower.layers",
        sizes["num_hidden_layers"],
        *(_norm(name, size, bias=True) for name in ("norm1", "norm2")),
        *(linear(f"attn.{part}proj", size, size, bias=True, head=heads) for part in ("q_", "k_", "v_", "")),
        linear("mlp.fc1", inner, size, bias=True),
        linear("mlp.fc2", size, inner, bias=True),
    )
    yield from _norm("vision_tower.final_layernorm", size, bias=True)
    yield from _norm("mm_projector.pre_norm", sizes["projection_hidden_size"], bias=True)
    yield from linear("mm_projector.in_proj", merged, merged, bias=True)
    yield from linear("mm_projector.out_proj", sizes["text_size"], merged, bias=True)


def glm5(sizes: Sizes) -> Iterator[Slot]:
    size, out, merge = sizes["hidden_size"], sizes["out_hidden_size"], sizes["spatial_merge_size"]
    bias = sizes["attention_bias"]
    yield from _video_patches(sizes, bias=True)
    yield from _repeated(
        "blocks",
        sizes["depth"],
        *(_norm(name, size) for name in ("norm1", "norm2")),
        linear("attn.qkv", 3 * size, size, bias),
        linear("attn.proj", size, size, bias),
        *(_norm(f"attn.{part}_norm", size // sizes["num_heads"]) for part in "qk"),
        _gated("mlp", size, sizes["intermediate_size"], bias),
    )
    yield from _norm("post_layernorm", size)
    yield from _convolution("downsample", out, size, merge, merge)
    yield from linear("merger.proj", out, out)
    yield from _norm("merger.post_projection_norm", out, bias=True)
    yield from _gated("merger", out, sizes["projection_intermediate_size"])


def inkling(sizes: Sizes) -> Iterator[Slot]:
    size, inner, middle = sizes["hidden_size"], sizes["intermediate_size"], sizes["projection_hidden_dim"]
    yield from linear(
        "backbone.embeddings.patch_embedding", size, sizes["num_channels"] * sizes["patch_size"] ** 2
    )
    yield Slot("backbone.embeddings.position_embedding", (sizes["posemb_grid_size"] ** 2, size))
    yield from (Slot(f"backbone.embeddings.{name}_embedding", (size,)) for name in ("class", "cls_position"))
    yield from _norm("backbone.ln_pre", size, bias=True)
    yield from _repeated(
        "backbone.layers",
        sizes["num_hidden_layers"],
        *(_norm(f"ln_{number}", size, bias=True) for number in "12"),
        *(linear(f"self_attn.{part}_proj", size, size, bias=True) for part in ("q", "k", "v", "out")),
        linear("mlp.c_fc", inner, size, bias=True),
        linear("mlp.c_proj", size, inner, bias=True),
        [Slot(f"ls_{number}.gamma", (size,)) for number in "12"],
    )
    yield from linear("proj_in", middle, size * sizes["spatial_merge_size"] ** 2, sizes["projector_bias"])
    yield from linear("proj_out", sizes["text_size"], middle, sizes["projector_bias"])
