import torch

from ..base import Module


class DotProductAttention(Module):
    """Takes [sequence, batch, heads, size], and returns [sequence, batch, heads x value size]."""

    def __init__(
        self,
        num_attention_heads,
        kv_channels,
        num_gqa_groups=None,
        attention_dropout=0.0,
        attn_mask_type="causal",
        window_size=None,
        softmax_scale=None,
        softmax_type="vanilla",
        softcap=0.0,
        attention_type="self",
        layer_number=None,
        tp_size=1,
        tp_group=None,
        sequence_parallel=False,
        get_rng_state_tracker=None,
    ):
        super().__init__()
        self.head_sizes = (kv_channels,) * 2 if isinstance(kv_channels, int) else tuple(kv_channels)
        self.scale = self.head_sizes[0] ** -0.5 if softmax_scale is None else softmax_scale
        self.attn_mask_type, self.window_size, self.softcap = attn_mask_type, window_size, softcap
        self.attention_dropout, self.attention_type = attention_dropout, attention_type
        sinks = torch.zeros(num_attention_heads // (tp_size if tp_group is None else tp_group.size()))
        offsets = {"vanilla": None, "off-by-one": sinks, "learnable": torch.nn.Parameter(sinks)}
        self.softmax_offset = offsets[softmax_type]

    def forward(
        self,
        query,
        key,
        value,
        attention_mask=None,
        attn_mask_type=None,
        core_attention_bias_type="no_bias",
        core_attention_bias=None,
        qkv_format="sbhd",
        **packing,
    ):
        assert (key.shape[-1], value.shape[-1]) == self.head_sizes, "the heads are not of the declared sizes"
        mask_type = (attn_mask_type or self.attn_mask_type).replace(",", "_")
        if qkv_format != "thd":
            return self._attend(query, key, value, mask_type, attention_mask, core_attention_bias)
        lengths = [packing[f"cu_seqlens_{side}"].diff().tolist() for side in ("q", "kv", "kv")]
        pieces = [x[:, None].split(sizes) for x, sizes in zip((query, key, value), lengths, strict=True)]
        return torch.cat(
            [self._attend(*qkv, mask_type, None, None)[:, 0] for qkv in zip(*pieces, strict=True)]
        )

    def _attend(self, query, key, value, mask_type, mask, bias):
        sharing = query.shape[2] // key.shape[2]
        key, value = (x.float().repeat_interleave(sharing, 2) for x in (key, value))
        scores = torch.einsum("qbhd,kbhd->bhqk", query.float(), key) * self.scale
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if bias is not None:
            scores = scores + bias
        scores = scores.masked_fill(self._forbidden(len(query), len(key), mask_type, mask), -torch.inf)
        if self.softmax_offset is not None:  # one more key, which has no value
            sinks = self.softmax_offset.float()[:, None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(-1)[..., : len(key)].nan_to_num()
        weights = torch.nn.functional.dropout(weights, self.attention_dropout, self.training)
        return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2).to(query.dtype)

    def _forbidden(self, queries, keys, mask_type, mask):
        """A plain `causal` or `no_mask` ignores the mask that it is given."""
        ahead = torch.arange(keys) - torch.arange(queries)[:, None]
        if "bottom_right" in mask_type:
            ahead -= keys - queries
        left, right = self.window_size or (-1, -1)
        right = 0 if "causal" in mask_type else right
        forbidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        if mask is not None and "padding" in mask_type:
            return forbidden | mask | mask.transpose(-1, -2)
        return forbidden | mask if mask_type == "arbitrary" else forbidden
