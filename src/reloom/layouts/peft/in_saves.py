"""An adapter in the state dict of a whole training run, as ZeRO, FSDP and verl save one: alone, or within its base."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.layouts.peft.config import AdapterConfig
from reloom.layouts.peft.reading import ADAPTER_CONFIG, PREFIX, Adapter, Update, sorted_tensors, whole_adapter
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

# What the tensors cannot tell, so that `--set` may.
ADAPTER_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora", "bias", "task_type")

_VERL_RECORD = "lora_train_meta.json"
_OWN = re.compile(
    r"\.(?P<kind>lora_(?:embedding_)?[AB]|lora_magnitude_vector|modules_to_save)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?=\.|$)"
)
_NEST = re.compile(
    rf".*?{re.escape(PREFIX)}|(?:(?:app|state|checkpoint|\w*state_dict|model_state|module)\.)*"
    r"(?:model\.(?=(?:model|transformer)\.))?"
)
_FROZEN = re.compile(r"\.(?:base_layer|original_module)(?=\.)")
_FROZEN_IN_A_LAYER = re.compile(r".*\.[0-9]+\..*\.base_layer\.(?!bias$).*")

Frozen = dict[str, tuple[str, Tensor]]  # the base's name, to the stored name and the tensor


def adapter_in_save(folders: Sequence[Location], overrides: Config, ledger: Ledger) -> tuple[Adapter, Frozen]:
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
        leave_base(frozen, ledger, "the quantised base that the adapter was trained on")
        return adapter, {}
    return adapter, frozen


def leave_base(frozen: Frozen, ledger: Ledger, reason: str) -> None:
    ledger.dropped |= {stored: reason for stored, _ in frozen.values()}


def _plain_names(ledger: Ledger) -> dict[str, str]:
    """By stored name: without what the training script nested the model in, and with the adapter called `default`."""
    names = {stored: unwrapped(stored, outermost=True) for stored in ledger.tensors}
    marks = [mark for mark in map(_OWN.search, names.values()) if mark]
    if not marks:
        raise ReloomError("The checkpoint holds a PEFT adapter that is no LoRA. Merge it with peft.")
    adapters = {mark["adapter"] for mark in marks if mark["kind"] != "modules_to_save"} - {None}
    if len(adapters) > 1:
        raise ReloomError(
            f"The checkpoint holds several adapters: {some(sorted(adapters))}. "
            f"Leave out all but one, as with --drop '*.{max(adapters)}*'."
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
