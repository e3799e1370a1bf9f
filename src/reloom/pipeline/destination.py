"""Which destinations are refused."""

import os
from collections.abc import Iterable

from reloom.errors import ReloomError, some
from reloom.pipeline.report import REPORT_FILE
from reloom.pipeline.source import detect
from reloom.publish.base import PARTIAL, Draft
from reloom.publish.local import LocalDraft
from reloom.storage.location import Location


def draft_for(destination: Location) -> Draft:
    if destination.is_local:
        return LocalDraft(destination)
    from reloom.publish.remote import RemoteDraft
    from reloom.publish.s3 import S3Draft
    from reloom.storage.remote import RemoteFiles

    files = destination.files
    assert isinstance(files, RemoteFiles)
    return (S3Draft if files.protocol == "s3" else RemoteDraft)(destination, files)


def require_apart(destination: Location, source: Location, files: Iterable[Location] = ()) -> None:
    """`files` are those that the source is read from, which may be links or lie outside it."""
    outer = _canonical(destination)
    if outer.startswith(_canonical(source)):
        place = "is" if outer == _canonical(source) else "lies inside"
        raise ReloomError(
            f"{destination} {place} the source, which reloom never changes. Name another folder."
        )
    for file in (source, *files):
        # A link inside the destination would go with it, and so would a file that is linked to.
        if _canonical(file).startswith(outer) or _canonical(file.parent).startswith(outer):
            raise ReloomError(f"{destination} holds {file}, which the conversion reads. Name another folder.")


def _canonical(location: Location) -> str:
    if location.is_local:
        return os.path.realpath(location.path).rstrip("/") + "/"
    return str(location).replace("s3a://", "s3://", 1).rstrip("/") + "/"


def require_replaceable(destination: Location, overwrite: bool) -> None:
    """Of a destination that exists."""
    if not overwrite:
        raise ReloomError(f"{destination} already exists. Add --overwrite to replace it.")
    destination = Location(destination.path, destination.files.afresh())
    if not destination.is_dir():
        raise ReloomError(f"{destination} is a file, and --overwrite replaces only a checkpoint's folder.")
    names = [name for name in destination.names() if name != PARTIAL]
    if names and REPORT_FILE not in names and not _is_checkpoint(destination):
        raise ReloomError(
            f"{destination} is not a checkpoint, so --overwrite will not delete it. It holds: {some(names)}."
        )


def _is_checkpoint(folder: Location) -> bool:
    try:
        layout, _ = detect(folder)
    except ReloomError:
        return False
    # One stray file of weights, as in a folder of downloads, is enough to be recognised.
    return layout.name != "hf" or (folder / "config.json").is_file()
