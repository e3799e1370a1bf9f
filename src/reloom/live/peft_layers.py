"""peft's LoRA in a live transformers model, merged as the model would compute with it now."""

import math
import re
from typing import Any, NamedTuple

from torch import nn

from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.live_names import unwrapped
from reloom.layouts.base import Adapter
from reloom.layouts.peft.in_saves import adapter_in_save, with_saved_base
from reloom.layouts.peft.reading import PREFIX
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save)\.(\w[^.]*)")
_WRAPPING = re.compile(rf"^{re.escape(PREFIX)}|\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Tuning(NamedTuple):
    adapter: str  # the one that is active; empty if it is turned off
    is_merged: bool  # by peft, into the base's own memory
    config: dict[str, Any]
    scales: dict[str, float]


def tuning_of(model: nn.Module) -> Tuning | None:
    configs: Any = next(
        (inner.peft_config for inner in model.modules() if hasattr(inner, "peft_config")), None
    )
    layers: dict[str, Any] = {
        name: inner for name, inner in model.named_modules() if hasattr(inner, "lora_A")
    }
    if not (configs and layers):
        return None
    states = {(tuple(each.active_adapters), each.disable_adapters, each.merged) for each in layers.values()}
    (names, is_off, is_merged), *others = states
    if others or len(names) != 1 or (is_off and is_merged):
        raise ReloomError(
            "reloom merges one live adapter, which must be in the same state in all of its layers."
        )
    config = {
        key: sorted(value) if type(value) is set else value
        for key, value in configs[names[0]].to_dict().items()
    }
    scales = {
        unwrapped(name, outermost=True).removeprefix(PREFIX): layer.scaling.get(names[0])
        for name, layer in layers.items()
    }
    return Tuning("" if is_off else names[0], is_merged, config, scales)


def read_tuned(tuning: Tuning, config: Config, ledger: Ledger) -> Model | Adapter:
    is_pending = bool(tuning.adapter) and not tuning.is_merged
    for name in list(ledger.tensors):
        own = _OF_AN_ADAPTER.search(name)
        if own and (own[2] != tuning.adapter or (own[1] != "modules_to_save" and not is_pending)):
            ledger.drop(name, "of an adapter that is not in use")
    if not is_pending:
        for name in list(ledger.tensors):
            if tuning.adapter and ".original_module." in name:
                ledger.drop(name, "replaced by the adapter's copy")
            else:
                ledger.replace(
                    [name], {_WRAPPING.sub("", unwrapped(name, outermost=True)): ledger.tensors[name]}
                )
        return read_hf_names(ledger, config)
    adapter, frozen = adapter_in_save([Location.of("memory://the-live-model")], tuning.config, ledger)
    for module in (update.module for update in adapter.updates if not tuning.config.get("target_parameters")):
        if not math.isclose(scale := tuning.scales.get(module, math.nan), adapter.config.scale(module)):
            raise ReloomError(
                f"The adapter of {module} has been rescaled to {scale}, which its config does not say."
            )
    return with_saved_base(adapter, frozen, lambda request: config, ledger)
