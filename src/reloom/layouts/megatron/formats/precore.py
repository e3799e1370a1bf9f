"""Checkpoints from before megatron-core: other names and, in the oldest, another order of the QKV rows."""

import re
from collections.abc import Mapping

from reloom.errors import ReloomError
from reloom.tensor.lazy import Tensor, concat

_LAYER = re.compile(r"language_model\.(?:encoder|transformer)\.(layers\.\d+\.)?(.*)(weight|bias)", re.DOTALL)
_IN_STACK = {
    "input_norm": "input_layernorm",
    "input_layernorm": "input_layernorm",
    "self_attention.query_key_value": "self_attention.linear_qkv",
    "attention.query_key_value": "self_attention.linear_qkv",
    "self_attention.dense": "self_attention.linear_proj",
    "attention.dense": "self_attention.linear_proj",
    "post_attention_norm": "pre_mlp_layernorm",
    "post_attention_layernorm": "pre_mlp_layernorm",
    "mlp.dense_h_to_4h": "mlp.linear_fc1",
    "mlp.dense_4h_to_h": "mlp.linear_fc2",
    "final_norm": "final_layernorm",
    "final_layernorm": "final_layernorm",
}
# Transformer Engine's whole layer, whose names run on into `weight` and `bias`.
_IN_ENGINE_LAYER = {
    "self_attention.layernorm_qkv.layer_norm_": "input_layernorm.",
    "self_attention.layernorm_qkv.": "self_attention.linear_qkv.",
    "self_attention.proj.": "self_attention.linear_proj.",
    "layernorm_mlp.layer_norm_": "pre_mlp_layernorm.",
    "layernorm_mlp.fc1_": "mlp.linear_fc1.",
    "layernorm_mlp.fc2_": "mlp.linear_fc2.",
}
_MODULES = {f"{old}.": f"{new}." for old, new in _IN_STACK.items()} | _IN_ENGINE_LAYER
_OUTSIDE_STACK = {
    "language_model.embedding.word_embeddings": "embedding.word_embeddings",
    "language_model.embedding.position_embeddings": "embedding.position_embeddings",
    "language_model.embedding.tokentype_embeddings": "embedding.tokentype_embeddings",
    "language_model.output_layer": "output_layer",
    "word_embeddings_for_head": "output_layer",
    "language_model.pooler.dense": "pooler.dense",
    "lm_head": "output_layer",
    "lm_head.norm": "lm_head.layer_norm",
    "lm_head.layernorm": "lm_head.layer_norm",
}


def is_precore(state: Mapping[str, Tensor]) -> bool:
    return any(name.startswith("language_model.") for name in state)


def core_name(name: str, stack: str) -> str:
    """Gives what megatron-core calls the tensor; `name` itself if that is unknown."""
    if (layer := _LAYER.fullmatch(name)) and layer[2] in _MODULES:
        return f"{stack}.{layer[1] or ''}{_MODULES[layer[2]]}{layer[3]}"
    module, _, kind = name.rpartition(".")
    return f"{_OUTSIDE_STACK[module]}.{kind}" if module in _OUTSIDE_STACK else name


def in_head_order(name: str, shard: Tensor, version: float, heads: int) -> Tensor:
    """Gives one rank's QKV rows as [heads, 3, head size], which is their order from version 2 on."""
    if version >= 2:
        return shard
    if version not in (0, 1):
        raise ReloomError(f"The checkpoint_version {version} is not one that Megatron ever wrote.")
    if not shard.shape or not 0 < 3 * heads <= shard.shape[0] or shard.shape[0] % (3 * heads):
        raise ReloomError(f"{name} has the shape {list(shard.shape)}, which is not QKV for {heads} heads.")
    if version == 0:  # [3, heads, head size]
        pieces = shard.chunk(3 * heads)
        return concat([pieces[part * heads + head] for head in range(heads) for part in range(3)])
    rows, rest = shard.shape[0] // (3 * heads), shard.shape[1:]  # [heads, head size, 3]
    by_head = shard.reshape((heads, rows, 3, *rest)).unstack()
    return concat([part.reshape((rows, *rest)) for head in by_head for part in head.chunk(3, axis=1)])
