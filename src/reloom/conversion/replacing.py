"""Which files of a destination are the checkpoint that is being replaced. No other file is ever deleted."""

import os
import posixpath
from collections.abc import Collection, Mapping, Sequence

from reloom.containers.text import read_json
from reloom.errors import ReloomError, StorageError, some
from reloom.layouts.base import Layout
from reloom.layouts.peft.reading import ADAPTER_CONFIG
from reloom.layouts.registry import LAYOUTS
from reloom.layouts.saves import Save
from reloom.opening.checkpoints import detect
from reloom.opening.companions import LEGAL, companions_in
from reloom.opening.stored_report import REPORT_FILE, stored_report
from reloom.publish.base import PARTIAL
from reloom.storage.location import Location
from reloom.tensor.checks import same_bits
from reloom.tensor.output import OutputFile, Payload
from reloom.tensor.stored import whole_file

_MODEL_KEYS = {"model_type", "architectures", "init_class", "hidden_size", "n_layers"}
# transformers applies an adapter that lies beside a model, and a Trainer resumes from the rest.
_ALSO_LOADED = (
    ADAPTER_CONFIG,
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scaler.pt",
    "trainer_state.json",
)


def require_replaceable(destination: Location, overwrite: bool, resume: bool = False) -> None:
    folder = destination.afresh()
    names = [name for name in folder.names() if name != PARTIAL]
    if not overwrite and not (resume and folder.is_dir() and not names):
        raise _exists(destination, resume)
    if not folder.is_dir():
        raise _spared(f"{destination} is a file, and --overwrite replaces only a checkpoint's folder.")
    if names and not _checkpoint_files(folder):
        raise _spared(
            f"{destination} is not a checkpoint, so --overwrite leaves it alone. It holds: {some(names)}."
        )


def files_to_remove(
    destination: Location,
    layout: Layout,
    new: Collection[OutputFile],
    overwrite: bool,
    begun: Mapping[str, str],
) -> dict[str, str]:
    """Gives the name and stamp of each file that must go, in order, for `new` to take its place.

    `begun` is what an interrupted run had settled on removing, which may no longer look like a checkpoint.
    """
    folder = destination.afresh()
    if folder.is_file():
        raise _exists(destination)
    left = [name for name, stamp in begun.items() if _stamp(folder / name) == stamp]
    own = [*_checkpoint_files(folder), *left]
    if set(own) - set(left) and not overwrite:
        raise _exists(destination)
    loaded = [name for name in companions_in(folder) if name not in LEGAL]
    for file in new:
        present = folder / file.name
        if present.is_file() and ((own and file.name in loaded) or _holds(present, file)):
            own.append(file.name)
    doomed = list(dict.fromkeys(_without_passing_links(folder, name) for name in own))
    # What is left must not change the model that then loads. Code that nothing names any more is never run.
    loaded = [name for name in loaded if not name.endswith(".py")]
    wanted = [*(file.name for file in new), *folder.matching([*layout.files, *_ALSO_LOADED]), *loaded]
    going = set(doomed)
    if blocking := sorted({found for name in wanted if (found := _in_the_way(folder, name, going))}):
        raise _spared(
            f"{destination} holds {some(blocking)}, which --overwrite does not delete, and which is in the way of the "
            "new checkpoint or would be loaded with it. Move it, or name another folder."
        )
    # The report goes last, so that whatever an interruption leaves is still known to be the checkpoint's.
    return {name: _stamp(folder / name) for name in sorted(doomed, key=lambda name: name == REPORT_FILE)}


def _checkpoint_files(folder: Location) -> list[str]:
    """It is empty unless `folder` is a checkpoint. Those that make it loadable come first."""
    if report := stored_report(folder):
        layout = LAYOUTS.get(report["layout"])
        names = [name for name in report["files"] if (folder / name).is_file()]
        if layout:  # Stale shards go too.
            saves = [save for save in layout.saves(folder) if save.files]
            held = (folder.matching(save.files) for save in saves)
            if any(files and report["files"].keys().isdisjoint(files) for files in held):
                raise _is_a_run(folder, saves)
            places = {"", *map(posixpath.dirname, names)}
            globs = [*layout.files, *(glob for save in layout.saves(folder) for glob in save.files)]
            names += [name for name in folder.matching(globs) if posixpath.dirname(name) in places]
    elif layout := _layout_of(folder):
        saves = [save for save in layout.saves(folder) if save.files]
        if len(saves) > 1:
            raise _is_a_run(folder, saves)
        names = folder.matching([*layout.files, *(glob for save in saves for glob in save.files)])
        names += [name for name in companions_in(folder) if name not in LEGAL and not name.endswith(".py")]
    else:
        return []
    marks = layout.marks if layout else ()
    return sorted([*names, *folder.matching([REPORT_FILE])], key=lambda name: name not in marks)


def _layout_of(folder: Location) -> Layout | None:
    """One stray file is enough to be recognised, so the layout's config or tracker must be there too."""
    try:
        layout, root = detect(folder)
        for name in folder.matching(layout.marks) if root == folder else ():
            if not name.endswith(".json") or _MODEL_KEYS & read_json(folder / name).keys():
                return layout
    except StorageError:
        raise
    except ReloomError:
        pass
    return None


def _holds(present: Location, file: OutputFile) -> bool:
    match file.parts:
        case [Payload(tensor=content)]:
            return same_bits(whole_file(present), content)
    return False


def _without_passing_links(folder: Location, name: str) -> str:
    """For a file in a linked folder, it gives the link itself: what that leads to lies outside the destination."""
    return next((up for up in _folders_above(name) if _is_link(folder / up)), name)


def _in_the_way(folder: Location, name: str, doomed: set[str]) -> str | None:
    for up in _folders_above(name):
        if up in doomed:
            return None
        if (folder / up).is_file() or _is_link(folder / up):
            return up
    file = folder / name
    return name if name not in doomed and (file.is_file() or file.is_dir()) else None


def _folders_above(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def _is_link(entry: Location) -> bool:
    return entry.is_local and os.path.islink(entry.path)


def _stamp(file: Location) -> str:
    return file.stamp() if file.is_file() else "link" if _is_link(file) else "absent"


def _exists(destination: Location, resume: bool = False) -> ReloomError:
    other = ", and is not the finished output of this conversion" if resume else ""
    return ReloomError(f"{destination} already exists{other}. Add --overwrite to replace it.", code="exists")


def _is_a_run(folder: Location, saves: Sequence[Save]) -> ReloomError:
    return _spared(
        f"{folder} is a run of {len(saves)} saves ({some(save.name for save in saves)}), "
        "and --overwrite replaces only one checkpoint. Name another folder."
    )


def _spared(message: str) -> ReloomError:
    return ReloomError(message, code="not_replaceable")
