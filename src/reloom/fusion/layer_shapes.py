"""The structures that encoder layers come in: where each part lives, and how the layer is called."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Shape:
    """Describes one structure of encoder layer. `layers` is a path from the stack; the others start at a layer."""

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
    positions: Literal["rotary", "rope", "bias", "bias_table", "disentangled"] | None = None
    returns: tuple[Literal["hidden", "bias", "nothing"], ...] | None = None  # None for a bare tensor
    time_first: bool = False  # takes [time, batch, width], and a [batch, time] mask that is true on padding
    clamps_float16: bool = False
    may_be_causal: bool = False
    loop: Literal["plain", "configured_depth", "albert_groups", "adds_between_layers"] = "plain"
    # Each layer may get its own mask and positions. Calls that it cannot take still get fast operators.
    is_modern: bool = False
    joined_gate: bool = False  # `up` gives the activated half, then the other
    head_norms: tuple[str, ...] = ()  # of queries and of keys, inside `attention`
    output_norms: tuple[str, ...] = ()  # of attention's and the feed-forward's results, before the sums
    output_gains: tuple[str, ...] = ()  # in the same places
    optional: tuple[str, ...] = ()  # parts that act only in training, or that only some configs have
    sensitive_share: float = 0.0  # This share of the layers, from the first on, is not rounded to int8.
    is_decoder: bool = False  # fused only while its cache is absent or empty
    guessed: bool = False  # matched to a model type that is not listed

    @property
    def native_only(self) -> bool:
        return self.positions == "disentangled"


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
SIGLIP = replace(CLIP, may_be_causal=False)
DINOV2 = replace(
    VIT,
    layers="layer",
    attention_norm="norm1",
    feed_forward_norm="norm2",
    output_gains=("layer_scale1", "layer_scale2"),
    optional=("drop_path",),
    is_modern=True,
)
DEBERTA = replace(
    BERT,
    layers="encoder.layer",
    projections=("query_proj", "key_proj", "value_proj"),
    positions="disentangled",
    returns=("hidden", "nothing"),
    optional=("attention.self.pos_key_proj", "attention.self.pos_query_proj"),
    is_modern=True,
)
MODERNBERT = Shape(
    layers="layers",
    attention="attn",
    projections=("Wqkv",),
    head_size="head_dim",
    attention_out="attn.Wo",
    attention_norm="attn_norm",
    up="mlp.Wi",
    joined_gate=True,
    activation="mlp.act",
    down="mlp.Wo",
    feed_forward_norm="mlp_norm",
    norm_first=True,
    positions="rope",
    optional=("attn.out_drop",),
    # Up to its sixteenth layer a few tokens become attention sinks, and any rounding can change which.
    sensitive_share=16 / 22,
    is_modern=True,
)
JINA = Shape(
    layers="layers",
    attention="self_attn",
    projections=("q_proj", "k_proj", "v_proj"),
    head_size="head_dim",
    attention_out="self_attn.o_proj",
    attention_norm="post_attention_layernorm",
    up="mlp.fc1",
    activation="mlp.activation_fn",
    down="mlp.fc2",
    feed_forward_norm="post_mlp_layernorm",
    positions="rope",
    loop="configured_depth",
    is_modern=True,
)
NOMIC = replace(
    JINA, gated_up=("mlp.gate_proj", "mlp.up_proj"), activation="mlp.act_fn", down="mlp.down_proj"
)
DINOV2_SWIGLU = replace(DINOV2, gated_up=NOMIC.gated_up, activation=NOMIC.activation, down=NOMIC.down)
EUROBERT = replace(
    NOMIC, attention_norm="input_layernorm", feed_forward_norm="post_attention_layernorm", norm_first=True
)
LLAMA = replace(EUROBERT, may_be_causal=True, is_decoder=True)
QWEN3 = replace(LLAMA, head_norms=("q_norm", "k_norm"))
GEMMA3 = replace(
    QWEN3,
    feed_forward_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def for_config(shape: Shape, config: object) -> Shape:
    """Gives the variant of `shape` that these settings build."""
    if shape is WAV2VEC2 and getattr(config, "do_stable_layer_norm", False):
        return replace(WAV2VEC2, norm_first=True)
    if shape is DINOV2 and getattr(config, "use_swiglu_ffn", False):
        return DINOV2_SWIGLU
    if shape is DEBERTA and getattr(config, "conv_kernel_size", 0) > 0:
        return replace(DEBERTA, loop="adds_between_layers")
    return shape
