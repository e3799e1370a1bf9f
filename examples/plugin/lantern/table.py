"""Where a Lantern differs from a Llama. reloom loads this module, so it imports no torch."""

from reloom.extend import UNUSED, Key, Pack, Rule, Usually, decoder_family

LANTERN = decoder_family(
    "lantern",
    "Lantern",
    settings=[Key("ffn_width", "ffn_size", default=256), Usually("logit_scale", 1.0)],
    layer=[Rule("mlp.widen", Pack("mlp.up", "mlp.gate")), Rule("mlp.narrow", "mlp.down")],
    defaults={"intermediate_size": UNUSED, "hidden_act": UNUSED},
    activation="silu",
    parameter_order="model embed_tokens layers self_attn q_proj k_proj v_proj o_proj mlp widen narrow "
    "input_layernorm post_attention_layernorm norm lm_head weight",
)
