"""The base that an adapter records."""

import os
from dataclasses import replace

from reloom.errors import ReloomError
from reloom.layouts.base import Adapter
from reloom.model.lora import AdapterConfig, Lora
from reloom.model.remarks import Remarks
from reloom.opening.hub import is_hub_id
from reloom.storage.location import Location
from reloom.storage.urls import without_credentials


def recorded_base(adapter: Adapter, folder: Location, remarks: Remarks) -> str:
    """A URL there is not followed, since the user did not name it."""
    if not isinstance(name := adapter.recorded_base, str) or not (is_hub_id(name) or os.path.exists(name)):
        recorded = f"{name!s:.200}, which is neither a folder here nor an owner/name on the Hub"
        raise ReloomError(
            f"{folder} is a PEFT adapter whose base is {recorded if name else 'not recorded'}. Name it with --base.",
            code="not_found",
        )
    name = f"{name}@{adapter.revision}" if adapter.revision and is_hub_id(name) else name
    remarks.note(f"The base is {name}, as the adapter records. --base names another.")
    return name


def recording_base(lora: Lora, base: str) -> Lora:
    name, _, revision = base.partition("@") if is_hub_id(base) else (base, "", "")
    name = os.path.abspath(name) if os.path.exists(name) else without_credentials(name)
    record = {"base_model_name_or_path": name, "revision": revision or None}
    return replace(lora, config=AdapterConfig({**lora.config.keys, **record}))
