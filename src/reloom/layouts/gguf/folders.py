"""Which of a folder's GGUF files are a model, its projector and an adapter."""

from contextlib import suppress

from reloom.errors import ReloomError, StorageError, some
from reloom.storage.location import Location

STEM, PROJECTOR_FILE, ADAPTER_FILE = "model", "mmproj.gguf", "adapter.gguf"
MARKS = (f"{STEM}.gguf", f"{STEM}-00001-of-?????.gguf")

_MAGIC = b"GGUF"
# The key `general.type` and its value as a file spells them. Every known writer puts it among the first keys.
_IS_ADAPTER = b"general.type\x08\0\0\0\x07\0\0\0\0\0\0\0adapter"
_FIRST_KEYS = 4096  # bytes


def recognise(path: Location) -> Location | None:
    """A file may have any name, as Ollama's have."""
    if path.is_file():
        return path.parent if path.head(len(_MAGIC)) == _MAGIC else None
    return path if _names(path) else None


def recognise_adapter(path: Location) -> Location | None:
    root = recognise(path)
    with suppress(StorageError):  # The reader of models then reports it.
        files = [path] if path.is_file() else (path / name for name in _names(path))
        return root if root and all(_IS_ADAPTER in file.head(_FIRST_KEYS) for file in files) else None
    return None


def _names(folder: Location) -> list[str]:
    return [name for name in folder.names() if name.endswith(".gguf") and not name.startswith(".")]


def files_at(path: Location) -> tuple[Location, Location | None]:
    """Gives the model's file and its projector's. A file that is named is read alone."""
    from reloom.containers.gguf import SPLIT

    if not path.is_dir():
        return path, None
    projectors = [name for name in _names(path) if "mmproj" in name]
    models = {
        split[1] if (split := SPLIT.fullmatch(name)) else name: name
        for name in _names(path)
        if name not in projectors
    }
    if len(models) != 1 or len(projectors) > 1:
        raise ReloomError(
            f"{path} must hold one GGUF model and at most one projector, but it holds {some(_names(path))}. "
            "Name the file to read.",
            code="usage",
        )
    return path / models.popitem()[1], path / projectors[0] if projectors else None
