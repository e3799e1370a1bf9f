"""Adapters that Unsloth saves, which differ from peft's own."""

from dataclasses import replace

from reloom.errors import ReloomError
from reloom.model.config import Config
from reloom.model.lora import Lora, Update
from reloom.model.tokens import mapping
from reloom.tensor.weaving import weave

UNSLOTH_KEYS = _ORDER, _DETAILS = "lora_B_layout", "unsloth_fused_expert_lora"
_AS_PEFT, _BY_EXPERT = "rank_major", "grouped_by_expert"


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
