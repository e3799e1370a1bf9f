"""What surrounds a merge: finding the base, choosing the files that travel, and judging the rounding."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from reloom.errors import ReloomError
from reloom.layouts.peft.config import AdapterConfig
from reloom.layouts.peft.reading import Adapter
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.opening.companions import VOCABULARIES, is_among
from reloom.opening.hub import is_hub_id
from reloom.storage.location import Location
from reloom.storage.urls import without_credentials
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.low_rank import Merged

_TOKENIZER = (*VOCABULARIES, "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_SAMPLES = 32
_MUCH = 0.25  # of the update's length


def recorded_base(name: object, revision: object, folder: Location, remarks: Remarks) -> str:
    """A URL there is not followed, since the user did not name it."""
    if not isinstance(name, str) or not (is_hub_id(name) or os.path.exists(name)):
        recorded = (
            f"{name!s:.200}, which is neither a folder here nor an owner/name on the Hub"
            if name
            else "not recorded"
        )
        raise ReloomError(
            f"{folder} is a PEFT adapter whose base is {recorded}. Name it with --base.", code="not_found"
        )
    name = f"{name}@{revision}" if revision and is_hub_id(name) else name
    remarks.warnings.append(f"The base is {name}, as the adapter records. --base names another.")
    return name


def recording_base(adapter: Adapter, base: str) -> Adapter:
    name, _, revision = base.partition("@") if is_hub_id(base) else (base, "", "")
    record = {
        "base_model_name_or_path": os.path.abspath(name)
        if os.path.exists(name)
        else without_credentials(name)
    }
    return replace(
        adapter, config=AdapterConfig({**adapter.config.keys, **record, "revision": revision or None})
    )


def with_own_files(model: Model, base: Model, own: Mapping[str, Tensor]) -> Model:
    """A tokenizer that was saved with the fine-tune replaces the base's whole, as their files might disagree."""
    inherited = dict(base.companions)
    if "tokenizer_config.json" in own and any(is_among(name, VOCABULARIES) for name in own):
        replaced = (*_TOKENIZER, "chat_template.jinja", "additional_chat_templates/*")
        inherited = {name: content for name, content in inherited.items() if not is_among(name, replaced)}
    return replace(model, companions={**inherited, **own})


def erased_updates(model: Model, dtype: DType | None) -> list[str]:
    """A warning if, in a sample of rows, rounding changes the sums by much of what the adapter added."""
    found = [merged for tensor in model.weights.values() for merged in _merged_in(tensor)]
    sample = [replace(m, dtype=dtype or m.dtype) for m in found[:: len(found) // _SAMPLES + 1]]
    squares = [merged.update_and_error() for merged in sample]
    update, error = sum(pair[0] for pair in squares), sum(pair[1] for pair in squares)
    if not error > _MUCH**2 * update:
        return []
    return [
        f"Rounding to {sample[0].dtype.name} erases much of the adapter: in a sample of rows, its error is "
        f"{math.sqrt(error / update) if update else 1:.0%} of the update. --dtype fp32 keeps it."
    ]


def _merged_in(tensor: Tensor) -> Iterator[Merged]:
    if isinstance(tensor, Merged):
        yield tensor
    else:
        for part in tensor.inputs():
            yield from _merged_in(part)
