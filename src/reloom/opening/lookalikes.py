"""Names the things that users take for a checkpoint and that are none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from reloom.errors import ReloomError, some
from reloom.families.name_checks import REFERENCE_FORMAT
from reloom.layouts.registry import saves_in
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import whole_file

_LFS_POINTER = b"version https://git-lfs"
_CONFIGS = {"config.json", "bert_config.json", "model_config.json", "config.yaml"}
_WEIGHT_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".npz")
_MOST_FILES_SEARCHED = 2000


def is_lfs_pointer(content: Tensor) -> bool:
    return content.size < 1024 and content.read().tobytes().startswith(_LFS_POINTER)


@contextmanager
def blaming_lfs_pointers(path: Location) -> Iterator[None]:
    """Where the block refuses a file that is a pointer, this says so instead of what is wrong with it."""
    try:
        yield
    except ReloomError as refusal:
        if pointer := next((file for file in _lfs_pointers(path) if str(file) in str(refusal)), None):
            raise _lfs_refusal(pointer) from None
        raise


def _lfs_refusal(pointer: Location) -> ReloomError:
    return ReloomError(f"{pointer} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def _lfs_pointers(path: Location) -> list[Location]:
    found = []
    for file in islice(_walk(path if path.is_dir() else path.parent, depth=4), _MOST_FILES_SEARCHED):
        with suppress(ReloomError):  # not a file, or not readable
            found += [file] if is_lfs_pointer(whole_file(file)) else []
    return found


def _walk(folder: Location, depth: int) -> Iterator[Location]:
    with suppress(ReloomError):
        entries = [folder / name for name in folder.names() if name != ".git"] if folder.is_local else []
        yield from entries
        for entry in entries if depth else ():
            yield from _walk(entry, depth - 1)


def not_a_checkpoint(path: Location, wanted: str) -> ReloomError:
    names = path.names()
    if not path.is_dir() and not path.is_file():
        return ReloomError(f"{path} does not exist.", code="not_found")
    if saves := saves_in(path):
        return ReloomError(
            f"{path} is a run. Name one of its saves, or give --iterations: {some(save.name for save in saves)}.",
            code="not_a_checkpoint",
        )
    if pointer := next((file for file in _lfs_pointers(path) if path.is_dir() or file == path), None):
        return _lfs_refusal(pointer)
    if "params.json" in names and any(name.startswith("consolidated") for name in names):
        return ReloomError(f"{path} is in {REFERENCE_FORMAT}", code="not_a_checkpoint")
    siblings = path.parent.names() if path.name in _CONFIGS else names
    if _CONFIGS & set(siblings) and not any(name.endswith(_WEIGHT_ENDINGS) for name in siblings):
        return ReloomError(
            f"{path} has a config but no weights. There is only: {some(siblings)}.", code="not_a_checkpoint"
        )
    holds = f" It holds: {some(names) or 'nothing'}." if path.is_dir() else ""
    return ReloomError(f"{path} is not a checkpoint of {wanted}.{holds}", code="not_a_checkpoint")
