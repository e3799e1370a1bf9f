"""What families share of the order of `named_parameters`, which is given as the words of the names.

Among siblings, the one whose word is earlier comes first. `parent.word` gives a word another place under that parent.
"""

LATENT = "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj"
ATTENTION = f"sinks q_proj {LATENT} k_proj v_proj o_proj qkv_proj q_norm k_norm"
MAMBA = "dt_bias A_log D conv1d in_proj norm out_proj"
MLP = "gate_proj up_proj gate_up_proj gate_up_proj_bias down_proj down_proj_bias"
GATE_FIRST = "gate experts shared_experts shared_expert shared_expert_gate"
GATE_SECOND = "experts gate shared_experts"
_NORMS = "input_layernorm post_attention_layernorm pre_feedforward_layernorm post_feedforward_layernorm"


def decoder(experts: str = "", mixer: str = ATTENTION, rest: str = "norm") -> str:
    return f"model embed_tokens layers self_attn linear_attn {mixer} mlp {experts} {MLP} {_NORMS} {rest} lm_head score"


DENSE, ROUTER_FIRST, EXPERTS_FIRST = decoder(), decoder(GATE_FIRST), decoder(GATE_SECOND)
