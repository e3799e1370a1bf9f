"""Which settings of two models differ, and whether that changes what they compute."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError
from reloom.families.plugins import family_named
from reloom.model.config import Config
from reloom.model.differences import differences
from reloom.model.family import Family
from reloom.model.model import Model
from reloom.model.privacy import without_private
from reloom.model.roles import Part
from reloom.model.structure import Structure

# These say how a model was saved, not what it is.
_BOOKKEEPING = re.compile(r"_.*|dtype|torch_dtype|transformers_version")
# With no table for a model, any other key may change its arithmetic.
_NEVER_ARITHMETIC = re.compile(
    r"(.*\.)?(.*dropout.*|.*pdrop|.*layerdrop|(bos|eos|sep|decoder_start)_token_id|initializer_.*|init_std"
    r"|use_cache|gradient_checkpointing|id2label|label2id|problem_type|finetuning_task|task_specific_params"
    r"|output_(attentions|hidden_states|router_logits|past)|return_dict|router_(aux|z)_loss_coef|auto_map)"
)
_WITH_HEAD: frozenset[Part] = frozenset({"lm_head"})  # so that tying is compared


@dataclass(frozen=True)
class SettingDifference:
    name: str
    a: Any  # None where that side has no such setting
    b: Any
    arithmetic: bool  # it changes, or with no table for the model may change, what the model computes


def setting_differences(a: Model, b: Model) -> list[SettingDifference]:
    """Those that change the arithmetic come first."""
    configs = without_private(a.hf_config()), without_private(b.hf_config())
    found, mapped = [], set[str]()
    if a.structure and b.structure:
        found = _between(_with_length(a.structure, a.config), _with_length(b.structure, b.config))
        mapped = {key for model in (a, b) if model.family for key in model.family.keys}
    elif family := _shared_family(*configs):  # The tensors have no table, but these settings do.
        with suppress(ReloomError):
            found = _between(*(family.structure(config).changed(parts=_WITH_HEAD) for config in configs))
            mapped = family.keys
    unknown = a.structure is None or b.structure is None
    rest = ({key: value for key, value in _flat(config).items() if key not in mapped} for config in configs)
    for key, values in _unequal(*rest).items():
        found.append(SettingDifference(key, *values, unknown and not _NEVER_ARITHMETIC.fullmatch(key)))
    return sorted(found, key=lambda setting: not setting.arithmetic)


def _with_length(structure: Structure, config: Config) -> Structure:
    """Phi-3 states LongRoPE's original length at the top of its config, where it overrides the scaling's own."""
    scaling, key = structure["rope_scaling"] or {}, "original_max_position_embeddings"
    if scaling.get("rope_type") != "longrope" or not config.get(key):
        return structure
    return structure.changed(rope_scaling={**scaling, key: config[key]})


def _shared_family(a: Config, b: Config) -> Family | None:
    return family_named(a.get("model_type")) if a.get("model_type") == b.get("model_type") else None


def _between(a: Structure, b: Structure) -> list[SettingDifference]:
    arithmetic, lengths = differences(a, b), (a["max_positions"], b["max_positions"])
    found = [SettingDifference(name, *values, arithmetic=True) for name, values in arithmetic.items()]
    if lengths[0] != lengths[1] and "max_positions" not in arithmetic:
        found.append(SettingDifference("max_positions", *lengths, arithmetic=False))
    return found


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Brings out the keys of a composite model's inner configs, as in `text_config.vocab_size`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and not prefix:
            flat |= _flat(value, f"{key}.")
        elif not _BOOKKEEPING.fullmatch(key):
            flat[prefix + key] = value
    return flat


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (a.get(key), b.get(key)) for key in a | b}
    # As text too, since NaN is unequal to itself and JSON has no tuples.
    return {key: (x, y) for key, (x, y) in pairs.items() if x != y and json.dumps(x) != json.dumps(y)}
