"""Reads the `model` of an experiment's config as a structure."""

import math
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.layouts.olmo_core import keys, rope
from reloom.layouts.olmo_core.sections import Section
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Fields
from reloom.model.layering import per_layer
from reloom.model.structure import MAX_LAYERS, Structure

_RMS_NORMS = dict.fromkeys(("rms", "qwen_rms", "nemotron_rms", "cute_rms", "fused_rms"))
_FIXED = {"kind": "decoder", "norm": "rms", "gated": True, "positions": "rotary", "mixer": Attention}
_HAS_CAPACITY = "has_capacity"  # It is read with a layer's settings, and is none.


@dataclass(frozen=True)
class Described:
    structure: Structure
    has_capacity: bool  # Its experts drop the tokens that they have no room for, and lie [in, out].


def described(content: Any, max_positions: int) -> Described:
    model = Section(content, "model").held_to(keys.MODEL)
    width, count = model.get("d_model", int), model.get("n_layers", int)
    if count > MAX_LAYERS:
        raise ReloomError(f"The setting model.n_layers is {count:,}; the limit is {MAX_LAYERS:,} layers.")
    # Its class for experts is never given the scale.
    takes_scale = model.choice("name", {"default": True, "moe": False}, "default")
    scale = model.get("embed_scale", float, 1.0) if takes_scale else 1.0
    if scale != 1 and not math.isclose(scale, math.sqrt(width), rel_tol=1e-7):
        raise model.refusal("embed_scale")
    head = model.inner("lm_head").held_to(keys.HEAD)
    head.require_false("bias")
    if "layer_norm" not in head:
        raise head.refusal("layer_norm")
    eps = _eps_of(head.inner("layer_norm"))
    layers = [_layer(block, number, count, width, eps) for number, block in enumerate(_blocks(model, count))]
    if len(capacities := {layer.pop(_HAS_CAPACITY) for layer in layers if _HAS_CAPACITY in layer}) > 1:
        raise Unmapped("In OLMo-core's config, some layers' experts are dropless and others' are not.")
    names = dict.fromkeys(name for layer in layers for name in layer)
    # A layer without a rope still has the others' settings for one, as in every family.
    stated = {name: next(layer[name] for layer in layers if name in layer) for name in names}
    settings = {name: per_layer(layer.get(name, stated[name]) for layer in layers) for name in names}
    settings |= {
        "layers": count,
        "hidden_size": width,
        "vocab_size": model.get("vocab_size", int),
        "max_positions": max_positions,
        "norm_eps": eps,
        "scaled_embedding": scale != 1,
        "tied": model.get("tie_word_embeddings", bool, False),
        "parts": frozenset({"lm_head"}),
    }
    idle = {"ffn_size": stated.get("expert_size"), "rope_theta": 10000.0}  # Every family's config has these.
    return Described(Structure.of(_FIXED | idle | settings), any(capacities))


def _blocks(model: Section, count: int) -> list[Section]:
    block = model.inner("block")
    if "block_pattern" in model:
        pattern = model.values["block_pattern"]
        if not isinstance(pattern, list) or not pattern or "block_overrides" in model:
            raise model.refusal("block_pattern")
        return [block.inner(str(pattern[number % len(pattern)])) for number in range(count)]
    if "block_overrides" not in model:
        return [block] * count
    overrides = model.inner("block_overrides")
    if stray := overrides.values.keys() - map(str, range(count)):
        raise ReloomError(f"{overrides.path} names the layer {min(stray):.20}, but there are {count} layers.")
    return [overrides.inner(str(number)) if str(number) in overrides else block for number in range(count)]


def _layer(block: Section, number: int, count: int, width: int, eps: float) -> Fields:
    has_experts, input_norms, output_norms = block.choice("name", keys.BLOCK_KINDS, "default")
    block.held_to(keys.BLOCK)
    _require_eps(block.inner("layer_norm"), eps)
    if (unused := "feed_forward" if has_experts else "feed_forward_moe") in block:
        raise block.refusal(unused)
    # Up to release 2.4, the mixer was always attention and was named so.
    attention = block.inner("attention" if "attention" in block else "sequence_mixer").held_to(keys.ATTENTION)
    feed = _experts(block.inner("feed_forward_moe")) if has_experts else _mlp(block.inner("feed_forward"))
    norms = {"input_norms": input_norms, "output_norms": output_norms}
    return norms | _attention(attention, _window(attention, number, count), width, eps) | feed


def _eps_of(norm: Section) -> float:
    norm.held_to(keys.NORM).choice("name", _RMS_NORMS, "default")
    norm.require_false("bias")
    return norm.get("eps", float, 1e-5)


def _require_eps(norm: Section, eps: float) -> None:
    if (own := _eps_of(norm)) != eps:
        raise Unmapped(
            f"{norm.path}.eps is {own:g} and the final norm's {eps:g}, but a family has one for all."
        )


def _attention(attention: Section, window: int, width: int, eps: float) -> Fields:
    heads, bias = attention.positive("n_heads", int, 16), attention.get("bias", bool, True)
    size = attention.positive("head_dim", int, width // heads)
    if is_normed := "qk_norm" in attention:
        _require_eps(attention.inner("qk_norm"), eps)
    return rope.read(attention, size, bool(window)) | {
        "heads": heads,
        "kv_heads": attention.get("n_kv_heads", int, 0) or heads,
        "head_size": size,
        "qkv_bias": bias,
        "attention_output_bias": bias,
        "qk_norm": is_normed,
        "qk_norm_across_heads": is_normed and not attention.get("use_head_qk_norm", bool, False),
        "window": window,
    }


def _window(attention: Section, number: int, count: int) -> int:
    if "sliding_window" not in attention:
        return 0
    window = attention.inner("sliding_window").held_to(keys.WINDOW)
    sizes = window.values.get("pattern")
    if (
        not isinstance(sizes, list)
        or not sizes
        or not all(type(n) is int and (n > 0 or n == -1) for n in sizes)
    ):
        raise ReloomError(f"The setting {window.path}.pattern must list sizes, with -1 for no window.")
    spares_first = window.get("force_full_attention_on_first_layer", bool, True)
    spares_last = window.get("force_full_attention_on_last_layer", bool, True)
    if (spares_first and number == 0) or (spares_last and number == count - 1):
        return 0
    # The pattern then begins at the second layer.
    return max(0, int(sizes[(number - spares_first) % len(sizes)]))


def _mlp(mlp: Section) -> Fields:
    return {
        "feed": Mlp,
        "ffn_size": mlp.held_to(keys.MLP).get("hidden_size", int),
        "mlp_bias": mlp.get("bias", bool, True),
        "activation": mlp.choice("activation", keys.ACTIVATIONS, "silu"),
    }


def _experts(experts: Section) -> Fields:
    experts.held_to(keys.EXPERTS)
    router = Section(experts.values.get("router", {}), f"{experts.path}.router").held_to(keys.ROUTER)
    return {
        _HAS_CAPACITY: experts.choice("name", {"default": True, "dropless": False}, "default"),
        "feed": Experts,
        "experts": experts.positive("num_experts", int, 1),
        "expert_size": experts.positive("hidden_size", int, 256),
        "experts_per_token": router.positive("top_k", int, 1),
        "router_score": router.choice(
            "gating_function", {"softmax": "softmax", "sigmoid": "sigmoid"}, "softmax"
        ),
        "router_normalised": "normalize_expert_weights" in router,
        "router_selection_bias": "bias_gamma" in router,
        "mlp_bias": False,
        "activation": "silu",
    }
