"""Move a transformer's weights between frameworks' layouts, and prove it is the same model."""

from importlib import import_module
from typing import TYPE_CHECKING

from reloom.errors import ReloomError

if TYPE_CHECKING:
    from reloom import nn
    from reloom.compare.diff import diff
    from reloom.conversion.report import Report
    from reloom.converting import convert
    from reloom.fusion import can_fuse, fuse, fusion_report, unfuse
    from reloom.live.load import load
    from reloom.live.load_into import load_into
    from reloom.live.stream import stream
    from reloom.live.verify import verify
    from reloom.making import edit, extract, merge
    from reloom.model.model import Model
    from reloom.opening.checkpoints import open

__all__ = [
    "Model",
    "ReloomError",
    "Report",
    "can_fuse",
    "convert",
    "diff",
    "edit",
    "extract",
    "fuse",
    "fusion_report",
    "load",
    "load_into",
    "merge",
    "nn",
    "open",
    "stream",
    "unfuse",
    "verify",
]

# Imported on first use, so that the command starts quickly and converting never needs torch.
_HOMES = {
    "Model": "reloom.model.model",
    "Report": "reloom.conversion.report",
    "can_fuse": "reloom.fusion",
    "convert": "reloom.converting",
    "diff": "reloom.compare.diff",
    "edit": "reloom.making",
    "extract": "reloom.making",
    "fuse": "reloom.fusion",
    "fusion_report": "reloom.fusion",
    "load": "reloom.live.load",
    "load_into": "reloom.live.load_into",
    "merge": "reloom.making",
    "open": "reloom.opening.checkpoints",
    "stream": "reloom.live.stream",
    "unfuse": "reloom.fusion",
    "verify": "reloom.live.verify",
}


def __getattr__(name: str) -> object:
    if name != "nn" and name not in _HOMES:
        raise AttributeError(f"module 'reloom' has no attribute {name!r}")
    try:
        return import_module("reloom.nn") if name == "nn" else getattr(import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name in ("torch", "transformers"):
            error.add_note(f"reloom.{name} needs {error.name}, which reloom's `torch` extra installs.")
        raise
