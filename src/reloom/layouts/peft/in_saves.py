"""An adapter in the state dict of a whole training run, as ZeRO, FSDP and verl save one: alone, or within its base."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.hf_names import read_hf_names
from reloom.families.live_names import unwrapped
from reloom.families.name_checks import adapter_names
from reloom.families.plugins import family_named
from reloom.families.request import Request
from reloom.layouts.base import Adapter
from reloom.layouts.nearby_config import config_near
from reloom.layouts.peft.reading import (
    ADAPTER_CONFIG,
    ADAPTER_KEYS,
    PREFIX,
    as_source,
    sorted_tensors,
    whole_adapter,
)
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.lora import AdapterConfig, Lora, Update
from reloom.model.model import Model
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

_VERL_RECORD = "lora_train_meta.json"
_OWN = re.compile(
    r"\.(?P<kind>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta|modules_to_save)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?=\.|$)"
)
_NEST = re.compile(
    rf".*?{re.escape(PREFIX)}|(?:(?:app|state|checkpoint|\w*state_dict|model_state|module)\.)*"
    r"(?:model\.(?=(?:model|transformer)\.))?"
)
_FROZEN = re.compile(r"\.(?:base_layer|original_module|token_adapter)(?=\.)")
_FROZEN_IN_A_LAYER = re.compile(r".*\.[0-9]+\..*\.base_layer\.(?!bias$).*")

Frozen = dict[str, tuple[str, Tensor]]  # the base's name, to the stored name and the tensor


def saved_adapter(request: Request, ledger: Ledger) -> Adapter | None:
    """Gives None, and leaves the ledger alone, where its tensors are a whole model's."""
    if request.by_name or not (marked := adapter_names(ledger.tensors)):
        return None
    # A few published models have such names of their own, but never under peft's prefix.
    if PREFIX not in marked[0] and not family_named(
        config_near(request.folders, request, Ledger()).get("model_type")
    ):
        return None
    own = {key: value for key, value in request.overrides.items() if key in ADAPTER_KEYS}
    lora, frozen = adapter_in_save(request.folders, own, ledger)
    if frozen and request.unmerged:
        _leave_base(frozen, ledger, "the base that the adapter was trained on")
        ledger.remarks.note(
            "Only the adapter is written, as peft would save it. --base holds the rest of the run to that model."
        )
        return replace(as_source(lora), left_out={name: tensor for name, (_, tensor) in frozen.items()})
    if frozen:
        return with_saved_base(
            lora, frozen, lambda request: config_near(request.folders, request, ledger), ledger
        )
    return as_source(lora)


def with_saved_base(
    lora: Lora, frozen: Frozen, config_for: Callable[[Request], Config], ledger: Ledger
) -> Adapter:
    def read_base(request: Request) -> Model:
        for name, (stored, tensor) in frozen.items():
            ledger.tensors[stored] = tensor
            ledger.replace([stored], {name: tensor})
        return read_hf_names(ledger, config_for(request))

    return replace(as_source(lora), saved_base=read_base)


def adapter_in_save(folders: Sequence[Location], overrides: Config, ledger: Ledger) -> tuple[Lora, Frozen]:
    """Empties the ledger. The base's tensors are returned if the save has them all, and in floating point."""
    names = _plain_names(ledger)
    own = {stored: name for stored, name in names.items() if _OWN.search(name)}
    has_base = any(_FROZEN_IN_A_LAYER.fullmatch(names[stored]) for stored in names.keys() - own.keys())
    recorded = {**_recorded(folders), **overrides}
    if not has_base:
        own = names
    elif (biases := recorded.get("bias", "none")) != "none":
        ending = "bias" if biases == "all" else ".base_layer.bias"
        own |= {
            s: name for s, name in names.items() if name.endswith(ending) and ".original_module." not in name
        }
    frozen = {_FROZEN.sub("", name): (s, ledger.tensors[s]) for s, name in names.items() if s not in own}
    # Trained biases are the adapter's, and also take their place in the base.
    frozen |= {
        _FROZEN.sub("", name): (stored, ledger.tensors[stored])
        for stored, name in own.items()
        if has_base and not _OWN.search(name)
    }
    for stored in names.keys() - own.keys():
        ledger.take(stored)
    updates, whole = sorted_tensors(own, ledger)
    if "peft_type" not in recorded:
        saved = {
            name.partition(".modules_to_save.")[0] for name in own.values() if ".modules_to_save." in name
        }
        recorded = _inferred(updates, saved, folders[0], recorded)
    adapter = whole_adapter(AdapterConfig.checked(recorded, folders[0]), updates, whole)
    if any(name.endswith(".weight") and t.dtype not in FLOATS for name, (_, t) in frozen.items()):
        _leave_base(frozen, ledger, "the quantised base that the adapter was trained on")
        return adapter, {}
    return adapter, frozen


def _leave_base(frozen: Frozen, ledger: Ledger, reason: str) -> None:
    ledger.remarks.dropped |= {stored: reason for stored, _ in frozen.values()}


def _plain_names(ledger: Ledger) -> dict[str, str]:
    """Removes what the training script nested the model in, and calls the adapter `default`."""
    names = {stored: unwrapped(stored, outermost=True) for stored in ledger.tensors}
    marks = [mark for mark in map(_OWN.search, names.values()) if mark]
    if not marks:
        raise ReloomError("The checkpoint holds a PEFT adapter that is no LoRA. Merge it with peft.")
    adapters = {mark["adapter"] for mark in marks if mark["kind"] != "modules_to_save"} - {None}
    if picked := ledger.picked(adapters, "adapters"):
        for stored, name in list(names.items()):
            if (mark := _OWN.search(name)) and mark["adapter"] not in (picked, None):
                ledger.drop(stored, f"not of --pick {picked}")
                del names[stored]
    elif len(adapters) > 1:
        raise ReloomError(
            f"The checkpoint holds several adapters: {some(sorted(adapters))}. Choose one with --pick NAME."
        )
    nest = found[0] if (found := _NEST.match(marks[0].string)) else ""
    if strays := [stored for stored, name in names.items() if not name.startswith(nest)]:
        raise ReloomError(
            f"{some(strays)} lie outside the adapted model. To lose them, name them with --drop."
        )
    return {stored: _OWN.sub(r".\g<kind>.default", name.removeprefix(nest)) for stored, name in names.items()}


def _recorded(folders: Sequence[Location]) -> dict[str, Any]:
    for name in (ADAPTER_CONFIG, _VERL_RECORD):
        for folder in folders:
            if (folder / name).is_file():
                return dict(read_json(folder / name))
    return {}


def _inferred(updates: Sequence[Update], saved: set[str], folder: Location, known: Config) -> dict[str, Any]:
    if not known.get("lora_alpha"):
        raise ReloomError(
            f"{folder} holds a PEFT adapter, but not its scale. Put its {ADAPTER_CONFIG} there, or give "
            "--set lora_alpha=N, and --set use_rslora=true if the run had that."
        )
    if stacks := [u.module for u in updates if u.depth or u.module.endswith(".experts")]:
        raise ReloomError(
            f"Only its {ADAPTER_CONFIG} tells which parameters of {stacks[0]} are adapted. Put it in {folder}."
        )
    ranks = {
        update.module: tensor.shape[0]
        for update in updates
        for part, tensor in update.parts.items()
        if part.endswith("A") and tensor.shape
    }
    usual = known.get("r") or next(iter(Counter(ranks.values()).most_common(1)), (0,))[0]
    parts = {part for update in updates for part in update.parts}
    config = AdapterConfig.stating(
        **{key: known[key] for key in ADAPTER_KEYS if key in known},
        r=usual,
        rank_pattern={} if "r" in known else {name: rank for name, rank in ranks.items() if rank != usual},
        target_modules=list(ranks),
        modules_to_save=sorted(saved) or None,
        use_dora="magnitude_vector" in parts,
        lora_bias="B.bias" in parts,
    )
    return dict(config.keys)
