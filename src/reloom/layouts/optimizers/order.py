"""The order of a transformers model's `named_parameters`. Trainer's optimizer.pt has numbers in place of names.

Shapes cannot tell a query from a key or one norm from another, so a family that gives no order is refused.
"""

from collections.abc import Iterable

from reloom.errors import ReloomError, some
from reloom.families.plugins import family_named

_ENDS = "transformer model embed_tokens wte wpe layers h"
_ATTENTION = (
    "q_proj q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj k_proj v_proj"
)
_DELTA_NET = "dt_bias A_log conv1d in_proj_qkvz in_proj_ba"
_MLP = "gate_proj up_proj gate_up_proj gate_up_proj_bias down_proj down_proj_bias"


def _decoder(experts: str = "") -> str:
    return (
        f"weight bias {_ENDS} self_attn linear_attn sinks {_ATTENTION} o_proj qkv_proj q_norm k_norm {_DELTA_NET} "
        f"mlp {experts} {_MLP} input_layernorm post_attention_layernorm norm out_proj lm_head score"
    )


# The words of the names. Among siblings, the one whose word is earlier comes first.
_WORDS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), _decoder()),
    **dict.fromkeys(
        ("mixtral", "qwen2_moe", "qwen3_next"), _decoder("gate experts shared_expert shared_expert_gate")
    ),
    **dict.fromkeys(("qwen3_moe", "glm4_moe", "deepseek_v3"), _decoder("experts gate shared_experts")),
    "gpt_oss": _decoder("router experts"),
    "gpt2": f"weight bias {_ENDS} ln_1 attn ln_2 mlp c_attn c_fc c_proj ln_f lm_head score",
}
MODEL_TYPES = tuple(_WORDS)


def in_order(names: Iterable[str], model_type: object) -> list[str]:
    family = family_named(model_type)
    words = _WORDS.get(str(model_type), family.parameter_order if family else "").split()
    rank = {word: number for number, word in enumerate(words)}
    split = {name: name.split(".") for name in names}
    if unknown := [
        name for name, parts in split.items() if not all(p in rank or p.isdecimal() for p in parts)
    ]:
        raise ReloomError(
            f"Trainer's optimizer.pt numbers the parameters, and reloom does not know where a {model_type} "
            f"model has {some(unknown, 2)}. dcp keeps the optimizer's state by name."
        )
    return sorted(split, key=lambda name: [rank[p] if p in rank else int(p) for p in split[name]])
