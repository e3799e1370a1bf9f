"""Writes a structure as the `model` of an experiment's config, or refuses it with what would be lost."""

import math
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.olmo_core import keys, rope
from reloom.layouts.olmo_core.model_reading import described
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.differences import describe_losses, differences
from reloom.model.structure import Structure

BIAS_RATE = 1e-3  # OLMo-core has a selection bias only with a rate at which training moves it.


def model_config(structure: Structure) -> dict[str, Any]:
    if structure.kind != "decoder" or structure.parts != {"lm_head"} or len(structure.towers) > 1:
        raise ReloomError("OLMo-core's transformer is a text decoder with an LM head, and the source is not.")
    layers, blocks = structure.towers["text"].layers, []
    for layer in layers:
        if [type(block) for block in layer] not in ([Attention, Mlp], [Attention, Experts]):
            kinds = " and ".join(type(block).__name__ for block in layer)
            raise ReloomError(f"reloom writes OLMo-core's layers of plain attention, and none of {kinds}.")
    windows = _windows(structure.each("window"))
    for attention, feed in layers:
        assert isinstance(attention, Attention) and isinstance(feed, Mlp | Experts)
        blocks.append(_block(attention, feed, windows))
    usual = max(blocks, key=blocks.count)
    config = keys.MODEL.written(
        name="moe" if structure.has(Experts) else "default",
        d_model=structure["hidden_size"],
        vocab_size=structure["vocab_size"],
        n_layers=structure["layers"],
        block=usual,
        block_overrides={str(number): block for number, block in enumerate(blocks) if block != usual} or None,
        lm_head=keys.HEAD.written(layer_norm=_norm(structure["norm_eps"]), bias=False),
        embed_scale=math.sqrt(structure["hidden_size"]) if structure["scaled_embedding"] else None,
        tie_word_embeddings=structure.tied or None,
    )
    if losses := differences(structure, described(config, structure["max_positions"]).structure):
        raise ReloomError(f"OLMo-core cannot compute this model:{describe_losses(losses)}")
    return config


def _windows(sizes: list[int]) -> dict[str, Any] | None:
    if not any(sizes):
        return None
    period = next(n for n in range(1, len(sizes) + 1) if sizes[n:] == sizes[: len(sizes) - n])
    return keys.WINDOW.written(
        pattern=[size or -1 for size in sizes[:period]],
        force_full_attention_on_first_layer=False,
        force_full_attention_on_last_layer=False,
    )


def _norm(eps: float) -> dict[str, Any]:
    return keys.NORM.written(name="rms", eps=eps, bias=False)


def _block(attention: Attention, feed: Mlp | Experts, windows: dict[str, Any] | None) -> dict[str, Any]:
    has_experts, norm = isinstance(feed, Experts), _norm(attention.norm.eps)
    names = {kind: name for name, kind in keys.BLOCK_KINDS.items()}
    mixer = keys.ATTENTION.written(
        n_heads=attention.heads,
        n_kv_heads=attention.kv_heads,
        head_dim=attention.head_size,
        bias=attention.qkv_bias,
        rope=rope.written(attention),
        qk_norm=norm if attention.qk_norm else None,
        use_head_qk_norm=not attention.qk_norm_across_heads if attention.qk_norm else None,
        sliding_window=windows,
    )
    return keys.BLOCK.written(
        name=names.get((has_experts, feed.input_norms, feed.output_norms), names[has_experts, True, False]),
        sequence_mixer=mixer,
        layer_norm=norm,
        feed_forward=_mlp(feed) if isinstance(feed, Mlp) else None,
        feed_forward_moe=_experts(feed) if isinstance(feed, Experts) else None,
    )


def _mlp(mlp: Mlp) -> dict[str, Any]:
    activation = next((name for name, kind in keys.ACTIVATIONS.items() if kind == mlp.activation.kind), None)
    return keys.MLP.written(hidden_size=mlp.ffn_size, bias=mlp.mlp_bias, activation=activation)


def _experts(experts: Experts) -> dict[str, Any]:
    router = keys.ROUTER.written(
        top_k=experts.experts_per_token,
        normalize_expert_weights=1.0 if experts.router.normalised else None,
        bias_gamma=BIAS_RATE if experts.router.selection_bias else None,
        gating_function="sigmoid" if experts.router.score == "sigmoid" else "softmax",
    )
    return keys.EXPERTS.written(
        name="dropless", num_experts=experts.experts, hidden_size=experts.expert_size, router=router
    )
