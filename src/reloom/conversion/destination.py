"""Which destinations are refused."""

import os
from collections.abc import Iterable

from reloom.errors import ReloomError
from reloom.model.source import PathLike
from reloom.publish.base import Draft
from reloom.publish.local import LocalDraft
from reloom.storage.location import Location


def destination_at(dst: PathLike | Location) -> Location:
    if not isinstance(dst, Location) and not os.fspath(dst).strip():
        raise ReloomError(
            "DST is empty, as an unset variable would be. Name the folder to write.", code="usage"
        )
    return Location.of(dst)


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
            f"{destination} {place} the source, which reloom never changes. Name another folder.",
            code="overlap",
        )
    for file in (source, *files):
        # A link inside the destination would go with it, and so would a file that is linked to.
        if _canonical(file).startswith(outer) or _canonical(file.parent).startswith(outer):
            raise ReloomError(
                f"{destination} holds {file}, which the conversion reads. Name another folder.",
                code="overlap",
            )


def _canonical(location: Location) -> str:
    if location.is_local:
        return os.path.realpath(location.path).replace(os.sep, "/").rstrip("/") + "/"
    return str(location).replace("s3a://", "s3://", 1).rstrip("/") + "/"
