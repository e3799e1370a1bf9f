"""The base that an adapter records, and whether the base that it is given is that one."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import replace

from reloom.errors import ReloomError, some
from reloom.layouts.base import Adapter
from reloom.layouts.peft.targets import Targets
from reloom.model.lora import AdapterConfig, Lora
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.source import PathLike
from reloom.opening.hub import is_hub_id
from reloom.storage.location import Location
from reloom.storage.urls import without_credentials
from reloom.tensor.checks import same_bits
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOATS
from reloom.tensor.lazy import Tensor

OTHER_BASE = Difference(
    "other-base",
    "The base is not the model that the adapter was trained on, as when the adapter is already merged into it.",
    "Name the model that it was trained on with `--base`, or merge a run's adapter into the run's own base.",
)
IDLE_ADAPTER = Difference(
    "idle-adapter",
    "The adapter's lora_alpha is 0, so it changes nothing. Some exporters write that for a trained adapter.",
    "Give the run's value with `--set lora_alpha=N`.",
)

_IN_HUB_CACHE = re.compile(r".*[/\\]models--([^/\\]+?)--([^/\\]+)[/\\]snapshots[/\\](\w+)[/\\]?")
_SAMPLED_ROWS = 4


def _recorded(adapter: Adapter) -> str:
    name = adapter.recorded_base if isinstance(adapter.recorded_base, str) else ""
    return f"{name}@{adapter.revision}" if adapter.revision and is_hub_id(name) and "@" not in name else name


def recorded_base(adapter: Adapter, folder: Location, remarks: Remarks) -> str:
    """A URL there is not followed, since the user did not name it."""
    name = _recorded(adapter)
    if folder.is_local and re.fullmatch(r"\w[^/\\]*", name) and not os.path.exists(name):
        name = beside if os.path.exists(beside := os.path.join(os.path.dirname(folder.path), name)) else name
    if not (is_hub_id(name) or os.path.exists(name)):
        recorded = f"{name:.200}, which is neither a folder here nor an owner/name on the Hub"
        raise ReloomError(
            f"{folder} is a PEFT adapter whose base is {recorded if name else 'not recorded'}. Name it with --base.",
            code="not_found",
        )
    remarks.note(f"The base is {name}, as the adapter records. --base names another.")
    return name


def at_recorded_revision(adapter: Adapter, base: PathLike) -> PathLike:
    """A model's name alone, where the adapter records a revision of that model, means that revision."""
    recorded = _recorded(adapter)
    return recorded if is_hub_id(base) and recorded.lower().startswith(f"{str(base).lower()}@") else base


def recording_base(lora: Lora, base: str | None) -> Lora:
    """No absolute path is recorded: a folder of the Hub's cache gets its id, and any other its last name."""
    keys = lora.config.keys
    before = keys.get("base_model_name_or_path")
    if not isinstance(name := base or before, str):
        return lora
    if cached := _IN_HUB_CACHE.fullmatch(name):
        name = "{}/{}@{}".format(*cached.groups())
    revision = None if base else keys.get("revision")
    if is_hub_id(name) or cached:
        name, _, own = name.partition("@")
        revision = own or revision
    elif os.path.isabs(name) or name.startswith("~"):
        if is_hub_id(before):  # That name serves others, and this folder serves nobody else.
            return lora
        name = os.path.basename(os.path.normpath(name))
    record = {"base_model_name_or_path": without_credentials(name), "revision": revision}
    return replace(lora, config=AdapterConfig({**keys, **record}))


def judge_scale(lora: Lora, remarks: Remarks) -> None:
    if lora.config.keys.get("lora_alpha") == 0 and not all(lora.config.scale(u.module) for u in lora.updates):
        remarks.differ(
            IDLE_ADAPTER,
            "The adapter's lora_alpha is 0, so nothing is added. Give the run's with --set lora_alpha=N.",
        )


def mark_of(lora: Lora) -> str:
    """Tells one trained adapter from another by a few of its values, for reloom.json."""
    digest = hashlib.sha256()
    for update in sorted(lora.updates, key=lambda update: (update.module, update.depth))[:2]:
        for _, tensor in sorted(update.parts.items()):
            digest.update(cast(_first_rows(tensor), FLOAT32, update.module).read().tobytes())
    for name in [] if lora.updates else sorted(lora.whole)[-_SAMPLED_ROWS:]:
        digest.update(cast(_first_rows(lora.whole[name][1]), FLOAT32, name).read().tobytes())
    return digest.hexdigest()[:16]


def _first_rows(tensor: Tensor) -> Tensor:
    return tensor.narrow(0, 0, min(_SAMPLED_ROWS, tensor.shape[0])) if len(tensor.shape) > 1 else tensor


def judge_left_out(frozen: Mapping[str, Tensor], lora: Lora, base: Model, remarks: Remarks) -> None:
    """An adapter that leaves a run is the run's model only if the run changed nothing else."""
    targets, changed = Targets(lora, base), []
    own = {targets.find(name) for name in lora.whole}
    for name, tensor in frozen.items():
        if (found := targets.find(name)) is None or found in own or tensor.dtype not in FLOATS:
            continue
        pair = (tensor, targets.tensors[found])
        narrow = min((each.dtype for each in pair), key=lambda dtype: dtype.itemsize)
        # Training may change only some rows of the embedding.
        samples = (each if found in (targets.words, targets.head) else _first_rows(each) for each in pair)
        if pair[0].shape != pair[1].shape or not same_bits(*(cast(each, narrow, name) for each in samples)):
            changed.append(name)
    if changed:
        remarks.differ(
            OTHER_BASE,
            f"The run's {some(changed, 3)} differ from those of --base, and are not part of the adapter. "
            "Name the run's own base, or merge the run with --to hf.",
        )
