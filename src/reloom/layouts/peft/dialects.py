"""Adapters that MLX and Unsloth save, which differ from peft's own."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.lora import AdapterConfig, Lora, Update
from reloom.model.tokens import mapping
from reloom.tensor.weaving import weave

MLX_FILE = "adapters.safetensors"
UNSLOTH_KEYS = _ORDER, _DETAILS = "lora_B_layout", "unsloth_fused_expert_lora"
_AS_PEFT, _BY_EXPERT = "rank_major", "grouped_by_expert"


def is_of_mlx(keys: Config) -> bool:
    return "peft_type" not in keys and ("lora_parameters" in keys or "fine_tune_type" in keys)


def from_mlx(keys: Config, ledger: Ledger) -> dict[str, Any]:
    """Gives the tensors peft's names and form, and returns peft's config. MLX adds `scale * (x @ a) @ b`."""
    modules: dict[str, None] = {}
    for name in list(ledger.tensors):
        module, _, last = name.rpartition(".")
        is_linear = (
            last in ("lora_a", "lora_b") and len(ledger.tensors[name].shape) == 2 and "embed" not in module
        )
        if keys.get("fine_tune_type", "lora") != "lora" or not is_linear:
            raise ReloomError(
                f"Of MLX's adapters reloom merges only plain LoRA on linear layers, and not {name}. "
                "Merge this one with `mlx_lm.fuse`."
            )
        modules[module] = None
        ledger.replace([name], {f"{module}.lora_{last[-1].upper()}.weight": ledger.tensors[name].transpose()})
    own = mapping(keys.get("lora_parameters"))
    rank, scale = setting(own, "rank", int), setting(own, "scale", float)
    stated = {"r": rank, "lora_alpha": scale * rank, "target_modules": list(modules)}
    return dict(AdapterConfig.stating(**stated, base_model_name_or_path=keys.get("model")).keys)


def in_pefts_order(lora: Lora, keys: Config) -> Lora:
    """Older Unsloth gave each expert neighbouring columns of B, where peft has the experts take turns."""
    details = mapping(keys.get(_DETAILS))
    records = [keys, details, *map(mapping, mapping(details.get("parameters")).values())]
    orders = {str(record[_ORDER]) for record in records if record.get(_ORDER)}
    if orders <= {_AS_PEFT} and details.get("lora_A_layout", _BY_EXPERT) == _BY_EXPERT:
        return lora
    if (
        orders != {_BY_EXPERT}
        or details.get("lora_A_layout", _BY_EXPERT) != _BY_EXPERT
        or keys.get("rank_pattern")
    ):
        raise ReloomError(
            f"reloom does not know this {_ORDER} of Unsloth's experts. Merge the adapter with Unsloth."
        )

    def reordered(update: Update) -> Update:
        up, rank = update.parts.get("B"), lora.config.rank(update.module)
        if not update.module.endswith("experts") or not up or len(up.shape) != 2 or up.shape[1] % rank:
            return update
        experts = up.transpose().chunk(up.shape[1] // rank)
        return replace(update, parts=update.parts | {"B": weave(experts, rank).transpose()})

    return replace(lora, updates=list(map(reordered, lora.updates)))
