"""Scaled dot-product attention for the decoders that transformers still runs step by step.

Each one keeps its module's arguments, results and cache protocol.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import EncoderDecoderCache

from reloom.fusion.override import Override, argument_names, is_stock
from reloom.kernels.choice import pinned
from reloom.kernels.private import is_being_transformed


class _SdpaForward(Override):
    description = "SDPA"
    # The stock signature that `fast` was written for.
    names: ClassVar[tuple[str, ...]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            is_being_transformed()
            or pinned() == "stock"
            or any(each.training for each in self.module.modules())
        ):
            return self.stock(*args, **kwargs)
        given = dict(zip(self.names, args, strict=False), **kwargs)
        tensors = (each for each in given.values() if isinstance(each, Tensor))
        if (
            given.get("output_attentions")
            or given.get("past_key_values") is not None
            or getattr(self.module, "slow_but_exact", False)
            or (
                torch.is_grad_enabled()
                and any(each.requires_grad for each in (*tensors, *self.module.parameters()))
            )
        ):
            return self.stock(*args, **kwargs)
        extra = {name: value for name, value in kwargs.items() if name not in self.names}
        return self.fast(*map(given.get, self.names), extra), None

    def fast(self, *arguments: Any) -> Tensor:
        raise NotImplementedError


class _GptNeo(_SdpaForward):
    names = ("hidden_states", "attention_mask", "layer_past", "use_cache", "output_attentions")

    def fast(self, *arguments: Any) -> Tensor:
        hidden, mask, cache, *_ = arguments
        own = self.module
        query, key, value = (
            _split(each(hidden), own.head_dim) for each in (own.q_proj, own.k_proj, own.v_proj)
        )
        if cache is not None:
            key, value = cache.update(key, value, own.layer_id)
        # Scores are unscaled, and large enough to need float32.
        dtype, query, key, value = value.dtype, query.float(), key.float(), value.float()
        mixed = _attend(query, key, value, _windowed(own.bias, mask, query, key), scale=1.0)
        output: Tensor = own.out_proj(mixed.to(dtype))
        return output


class _Bark(_SdpaForward):
    names = ("hidden_states", "attention_mask", "cache", "use_cache", "output_attentions")

    def fast(self, *arguments: Any) -> Tensor:
        hidden, mask, cache, _, _, extra = arguments
        own = self.module
        query, key, value = _split(own.att_proj(hidden), own.head_dim).chunk(3, dim=1)
        if cache is not None:
            key, value = cache.update(key, value, own.layer_idx, kwargs=extra)
        if own.is_causal:
            mask = _windowed(own.bias, mask, query, key)
        output: Tensor = own.out_proj(_attend(query, key, value, mask))
        return output


class _Bloom(_SdpaForward):
    names = (
        *("hidden_states", "residual", "alibi", "attention_mask"),
        *("layer_past", "use_cache", "output_attentions"),
    )

    def fast(self, *arguments: Any) -> Tensor:
        hidden, residual, alibi, mask, cache, *_ = arguments
        own = self.module
        query, key, value = _split(own.query_key_value(hidden), 3 * own.head_dim).chunk(3, dim=-1)
        if cache is not None:
            key, value = cache.update(key, value, own.layer_idx)
        scores = own.beta * alibi.view(len(hidden), own.num_heads, 1, -1)
        mixed = _attend(query, key, value, scores if mask is None else scores + mask, own.inv_norm_factor)
        output: Tensor = own.dense(mixed) + residual
        return output


class _Fsmt(_SdpaForward):
    names = ("query", "key", "key_padding_mask", "layer_state", "attn_mask", "output_attentions")

    def fast(self, *arguments: Any) -> Tensor:
        hidden, source, padding, cache, mask, _, extra = arguments
        own, cross = self.module, self.module.encoder_decoder_attention
        hidden = hidden.transpose(0, 1)
        source = source.transpose(0, 1) if cross else hidden
        key, value = _keys_and_values(own, own.k_proj, own.v_proj, source, cache, cross, extra)
        query = _split(own.q_proj(hidden), own.head_dim)
        if padding is not None and padding.dim():
            scores = query.new_zeros(()) if mask is None else mask
            mask = torch.where(padding[:, None, None], torch.finfo(scores.dtype).min, scores)
        output: Tensor = own.out_proj(_attend(query, key, value, mask, own.scaling).transpose(0, 1))
        return output


class _ProphetNet(_SdpaForward):
    names = ("hidden_states", "key_value_states", "attention_mask", "cache", "output_attentions")

    def fast(self, *arguments: Any) -> Tensor:
        hidden, source, mask, cache, _, extra = arguments
        own, cross = self.module, source is not None
        source = source if cross else hidden
        key, value = _keys_and_values(own, own.key_proj, own.value_proj, source, cache, cross, extra)
        query = _split(own.query_proj(hidden), own.head_dim)
        output: Tensor = own.out_proj(_attend(query, key, value, mask))
        return output


SDPA_FORWARDS: dict[str, type[_SdpaForward]] = {
    "bark.modeling_bark.BarkSelfAttention": _Bark,
    "bloom.modeling_bloom.BloomAttention": _Bloom,
    "fsmt.modeling_fsmt.Attention": _Fsmt,
    "gpt_neo.modeling_gpt_neo.GPTNeoSelfAttention": _GptNeo,
    "prophetnet.modeling_prophetnet.ProphetNetAttention": _ProphetNet,
}


def sdpa_attention(module: nn.Module) -> Override | None:
    kind = type(module)
    forward = SDPA_FORWARDS.get(f"{kind.__module__}.{kind.__name__}".removeprefix("transformers.models."))
    return (
        forward(module) if forward and is_stock(module) and argument_names(module) == forward.names else None
    )


def _split(x: Tensor, head_size: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, head_size)).transpose(1, 2)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scores: Tensor | None, scale: float | None = None
) -> Tensor:
    scores = None if scores is None else scores.to(query.dtype)
    return scaled_dot_product_attention(query, key, value, scores, scale=scale).transpose(1, 2).flatten(2)


def _windowed(visible: Tensor, mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor:
    """Gives `mask`, with everything outside the module's own table of visible positions shut as well."""
    keys = key.shape[2]
    window = visible[:, :, keys - query.shape[2] : keys, :keys].bool()
    scores = torch.where(window, query.new_zeros(()), torch.finfo(query.dtype).min)
    return scores if mask is None else scores + mask


def _keys_and_values(
    own: Any,
    keys: nn.Module,
    values: nn.Module,
    source: Tensor,
    cache: Any,
    cross: bool,
    extra: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    index, store = own.layer_idx, cache
    if isinstance(cache, EncoderDecoderCache):
        store = cache.cross_attention_cache if cross else cache.self_attention_cache
        if cross and cache.is_updated.get(index):
            return store.layers[index].keys, store.layers[index].values
    key, value = _split(keys(source), own.head_dim), _split(values(source), own.head_dim)
    if store is not None:
        key, value = store.update(key, value, index, kwargs=extra)
    if cross and store is not cache:
        cache.is_updated[index] = True
    return key, value
