"""What each serving engine applies an adapter to, by the base's stored names. It passes over much else in silence."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_LAYER = r"(?!.*(?:vision|visual|audio|mtp))(?:.*\.)?layers\.\d+\."
_ATTENTION = r"(?:self_attn|mixer)\.(?:[qkvo]_proj|qkv_proj|q_[ab]_proj|kv_a_proj_with_mqa)"
_PROJECTION = r"(?:gate|up|gate_up|down)_proj"


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    in_layers: Sequence[str]  # These are patterns of the modules, but for routed experts.
    # It adapts the embedding and the head of these model types, or with None of all.
    vocabularies: Collection[str] | None = None
    joins: Sequence[Sequence[str]] = ()  # It takes these siblings only together.
    # For these model types it wants peft's stacks, and not each expert.
    stacks_experts_of: Collection[str] = ()
    ranks: Sequence[int] = ()  # `--max-lora-rank` takes these, and is the first by default.

    def adapts(self, module: str) -> bool:
        return any(re.fullmatch(_LAYER + pattern, module) for pattern in self.in_layers)


ENGINES = {
    # It folds kv_b_proj into the attention as it loads the base, so generated tokens would miss that update.
    "vllm": Engine(
        name="vLLM",
        in_layers=[
            _ATTENTION,
            rf"(?:mlp|mixer|block_sparse_moe)\.(?:shared_experts?\.)?{_PROJECTION}",
            r"linear_attn\.(?:in_proj_(?:qkv|z|b|a)|out_proj)",
        ],
        vocabularies={"llama", "mixtral", "phi3", "qwen3", "qwen3_moe", "nemotron", "exaone4"},
        stacks_experts_of={"gpt_oss", "qwen3_vl_moe", "qwen3_5_moe"},
        ranks=(16, 32, 64, 128, 256, 320, 512),
    ),
    "sglang": Engine(
        name="SGLang",
        in_layers=[
            _ATTENTION,
            r"self_attn\.kv_b_proj",
            rf"mlp\.(?:shared_experts\.)?{_PROJECTION}",
            r"linear_attn\.out_proj",
        ],
        joins=[("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa")],
    ),
}
