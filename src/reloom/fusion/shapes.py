"""The structures that encoder layers come in: where each part lives, and how the layer is called."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Shape:
    """One structure of encoder layer. `layers` is a path from the stack; the others start at a layer."""

    layers: str
    attention: str
    projections: tuple[str, ...]  # query, key and value inside `attention`, or the one linear that holds all
    head_size: str  # an attribute of `attention`
    attention_out: str
    attention_norm: str
    up: str
    activation: str
    down: str
    feed_forward_norm: str
    norm_first: bool = False
    gated_up: tuple[str, str] | None = None  # stands in for `up` in gated variants; the first is activated
    positions: Literal["rotary", "bias", "bias_table"] | None = None
    returns: tuple[Literal["hidden", "bias", "nothing"], ...] | None = None  # None for a bare tensor
    time_first: bool = False  # takes [time, batch, width], and a [batch, time] mask that is true on padding
    clamps_float16: bool = False
    may_be_causal: bool = False
    loop: Literal["plain", "albert_groups", "adds_between_layers"] = "plain"


BERT = Shape(
    layers="layer",
    attention="attention.self",
    projections=("query", "key", "value"),
    head_size="attention_head_size",
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    activation="intermediate.intermediate_act_fn",
    down="output.dense",
    feed_forward_norm="output.LayerNorm",
)
BERT_IN_TUPLES = replace(BERT, returns=("hidden",))
ROFORMER = replace(BERT_IN_TUPLES, positions="rotary")
MPNET = replace(
    BERT_IN_TUPLES,
    attention="attention.attn",
    projections=("q", "k", "v"),
    attention_out="attention.attn.o",
    attention_norm="attention.LayerNorm",
    positions="bias",
)
ALBERT = replace(
    BERT,
    layers="albert_layer_groups",
    attention="attention",
    attention_out="attention.dense",
    attention_norm="attention.LayerNorm",
    up="ffn",
    activation="activation",
    down="ffn_output",
    feed_forward_norm="full_layer_layer_norm",
    loop="albert_groups",
)
DISTILBERT = Shape(
    layers="layer",
    attention="attention",
    projections=("q_lin", "k_lin", "v_lin"),
    head_size="attention_head_size",
    attention_out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    activation="ffn.activation",
    down="ffn.lin2",
    feed_forward_norm="output_layer_norm",
)
BART = Shape(
    layers="layers",
    attention="self_attn",
    projections=("q_proj", "k_proj", "v_proj"),
    head_size="head_dim",
    attention_out="self_attn.out_proj",
    attention_norm="self_attn_layer_norm",
    up="fc1",
    activation="activation_fn",
    down="fc2",
    feed_forward_norm="final_layer_norm",
    clamps_float16=True,
)
MBART = replace(BART, norm_first=True)
FSMT = replace(BART, returns=("hidden", "nothing"), time_first=True, clamps_float16=False)
PROPHETNET = replace(
    BART,
    projections=("query_proj", "key_proj", "value_proj"),
    up="feed_forward.intermediate",
    activation="feed_forward.activation_fn",
    down="feed_forward.output",
    feed_forward_norm="feed_forward_layer_norm",
    returns=("hidden",),
    clamps_float16=False,
)
WAV2VEC2 = Shape(
    layers="layers",
    attention="attention",
    projections=("q_proj", "k_proj", "v_proj"),
    head_size="head_dim",
    attention_out="attention.out_proj",
    attention_norm="layer_norm",
    up="feed_forward.intermediate_dense",
    activation="feed_forward.intermediate_act_fn",
    down="feed_forward.output_dense",
    feed_forward_norm="final_layer_norm",
)
STABLE_WAV2VEC2 = replace(WAV2VEC2, norm_first=True)
VIT = Shape(
    layers="layers",
    attention="attention",
    projections=("q_proj", "k_proj", "v_proj"),
    head_size="head_dim",
    attention_out="attention.o_proj",
    attention_norm="layernorm_before",
    up="mlp.fc1",
    activation="mlp.activation_fn",
    down="mlp.fc2",
    feed_forward_norm="layernorm_after",
    norm_first=True,
)
VILT = replace(
    BERT_IN_TUPLES,
    attention="attention.attention",
    attention_norm="layernorm_before",
    feed_forward_norm="layernorm_after",
    norm_first=True,
)
YOLOS = replace(VILT, returns=None, loop="adds_between_layers")
CLIP = replace(
    VIT,
    attention="self_attn",
    attention_out="self_attn.out_proj",
    attention_norm="layer_norm1",
    feed_forward_norm="layer_norm2",
    may_be_causal=True,
)
BLIP2 = replace(CLIP, projections=("qkv",), attention_out="self_attn.projection", may_be_causal=False)
T5 = Shape(
    layers="block",
    attention="layer.0.SelfAttention",
    projections=("q", "k", "v"),
    head_size="key_value_proj_dim",
    attention_out="layer.0.SelfAttention.o",
    attention_norm="layer.0.layer_norm",
    up="layer.1.DenseReluDense.wi",
    gated_up=("layer.1.DenseReluDense.wi_0", "layer.1.DenseReluDense.wi_1"),
    activation="layer.1.DenseReluDense.act",
    down="layer.1.DenseReluDense.wo",
    feed_forward_norm="layer.1.layer_norm",
    norm_first=True,
    positions="bias_table",
    returns=("hidden", "bias", "nothing"),
    clamps_float16=True,
)
