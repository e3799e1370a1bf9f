"""Where mlx-lm's modules differ from the names that Hugging Face's checkpoints have."""

import re
from dataclasses import dataclass, field

from reloom.errors import ReloomError
from reloom.model.blocks.experts import Experts
from reloom.model.model import Model

_PARTS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_IN_A_LAYER = re.compile(r"(.*\.layers\.([0-9]{1,9})\.)(.+)")


@dataclass(frozen=True)
class Modules:
    """mlx-lm's names within a layer of one model type."""

    experts: str = ""  # It holds one stack of all experts for each of `parts`.
    router: str = ""  # It is empty where the router is no linear layer, and so takes no adapter.
    parts: dict[str, str] = field(default_factory=lambda: _PARTS)

    def roles(self, module: str, base: Model) -> list[str]:
        """Gives the role of a router, or of each expert in a stack, without its last word. Others have none."""
        if not (found := _IN_A_LAYER.fullmatch(module)):
            return []
        start = f"layers.{int(found[2])}.moe."
        if found[3] == self.router:
            return [f"{start}router"]
        part = next((part for part, own in self.parts.items() if found[3] == f"{self.experts}.{own}"), None)
        count = base.structure["experts"] if part and base.structure and base.structure.has(Experts) else 0
        return [f"{start}experts.{expert}.{part}" for expert in range(count)]


_SWITCH, _MIXTRAL = "mlp.switch_mlp", Modules("block_sparse_moe.switch_mlp", "block_sparse_moe.gate")
_DENSE = """llama mistral ministral3 qwen2 qwen3 phi3 gemma gemma2 gemma3_text smollm3 seed_oss ernie4_5 exaone4
    nemotron"""
# mlx-lm keeps the weights of these as they are stored, but for stacking the experts.
MODEL_TYPES = {
    **dict.fromkeys(_DENSE.split(), Modules()),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe"), Modules(_SWITCH, "mlp.gate")),
    **dict.fromkeys(("glm4_moe", "exaone_moe", "deepseek_v2"), Modules(_SWITCH)),
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
}
# It changes some of their other weights as it loads them, but none that takes an adapter.
ADAPTED_TYPES = {
    **MODEL_TYPES,
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), Modules(_SWITCH)),
    "qwen3_next": Modules(_SWITCH, "mlp.gate"),
    "gpt_oss": Modules("mlp.experts", "mlp.router"),
    **dict.fromkeys(("gemma4_text", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "mistral3"), Modules()),
    "qwen3_vl_moe": Modules(_SWITCH, "mlp.gate"),
}


def modules_of(base: Model, known: dict[str, Modules], what: str) -> Modules:
    model_type = str(base.config.get("model_type"))
    if model_type not in known or base.structure is None:
        raise ReloomError(
            f"reloom does not know how mlx-lm holds {what} of this {model_type}. It knows: {', '.join(sorted(known))}."
        )
    return known[model_type]


def module_name(stored: str, base: Model) -> str:
    """mlx-lm holds only the language model of a vision model, and calls it `language_model`."""
    if not (base.family and base.family.text):
        return stored
    return "language_model." + re.sub(
        r"^(model\.language_model|language_model\.model)\.", "model.", stored
    ).removeprefix("language_model.")
