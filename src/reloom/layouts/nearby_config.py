"""Finds the config of a save that keeps none of its own."""

from collections.abc import Sequence
from dataclasses import replace

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.families.request import Request
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.storage.location import Location


def config_near(folders: Sequence[Location], request: Request, ledger: Ledger) -> Config:
    """Reads the first of `folders` that has one. The user's own takes the place of any but the first folder's."""
    files = [folder / "config.json" for folder in (folders[:1] if request.given else folders)]
    file = next((file for file in files if file.is_file()), None)
    if file is None and not request.stated("model_type"):
        raise ReloomError(
            f"{files[0]} is missing, as FSDP saves none. Name the model's config with --config."
        )
    if file is None:
        return request.resolve({}, ledger.remarks)
    if file != files[0]:
        ledger.remarks.note(f"The checkpoint has no config, so {file} is read. --config names another.")
    return replace(request, saved={}).resolve(read_json(file), ledger.remarks)
