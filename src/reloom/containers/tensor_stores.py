"""All that reloom asks of tensorstore, which reads OCDBT and compressed zarr."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reloom.errors import ReloomError, StorageError
from reloom.storage.location import Location
from reloom.storage.remote import RemoteFiles
from reloom.storage.urls import without_credentials
from reloom.tensor.boxes import Box, Shape, slices
from reloom.tensor.dtypes import Array

_OF_DAMAGE = ("DATA_LOSS", "NOT_FOUND", "INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION")


def _tensorstore(folder: Location) -> Any:
    try:
        import tensorstore
    except ImportError:
        raise ReloomError(
            f"{folder} needs tensorstore, which is not installed. Install reloom's `maxtext` extra."
        ) from None
    return tensorstore


def _key_value_store(folder: Location) -> dict[str, Any]:
    if not isinstance(folder.files, RemoteFiles):
        return {"driver": "file", "path": f"{folder.path}/"}
    scheme, _, rest = str(folder).partition("://")
    bucket, _, path = rest.partition("/")
    place = {"bucket": bucket, "path": f"{path}/"}
    if scheme in ("gs", "gcs") and "::" not in rest:
        return {"driver": "gcs", **place}
    if scheme in ("s3", "s3a") and "::" not in rest:
        # s3fs may have another server from any of several settings. Amazon's own, tensorstore finds by the bucket.
        endpoint = folder.files.fs.s3.meta.endpoint_url
        return {
            "driver": "s3",
            **place,
            **({} if endpoint.endswith(".amazonaws.com") else {"endpoint": endpoint}),
        }
    raise ReloomError(
        f"{folder} is compressed, and tensorstore reads it only from a disk, gs:// or s3://. Download it first."
    )


@dataclass(frozen=True)
class Stores:
    """The arrays of one folder share its connection."""

    folder: Location
    is_ocdbt: bool
    driver: str
    has_every_chunk: bool  # Otherwise a chunk of zeros is not stored.

    def __reduce__(self) -> tuple[Any, ...]:
        return Stores, (self.folder, self.is_ocdbt, self.driver, self.has_every_chunk)

    @cached_property
    def keys(self) -> Any:
        tensorstore, base = _tensorstore(self.folder), _key_value_store(self.folder)
        return tensorstore.KvStore.open({"driver": "ocdbt", "base": base} if self.is_ocdbt else base).result()


@dataclass(frozen=True)
class Store:
    """One array. It is opened only when tensorstore is first needed."""

    stores: Stores
    name: str

    def __str__(self) -> str:
        return f"{self.stores.folder}: {self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.stores, self.name)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, OSError) as error:
            reason = without_credentials(re.sub(r" \[\w[\w ]*=.*", "", str(error), flags=re.DOTALL))[:600]
            if reason.startswith(_OF_DAMAGE):
                raise ReloomError(f"{self} is damaged or incomplete: {reason}", code="damaged") from None
            raise StorageError(f"{self} cannot be read: {reason}") from None

    @cached_property
    def opening(self) -> Any:
        """It is a future, so that many arrays can be asked for at once."""
        stores = self.stores
        spec = {"driver": stores.driver, "fill_missing_data_reads": not stores.has_every_chunk}
        with self._refusing():
            return _tensorstore(stores.folder).open(spec, kvstore=stores.keys / f"{self.name}/", read=True)

    def described(self) -> tuple[Shape, str, Shape, Shape]:
        """Gives the shape, the name of the dtype, and the shapes of what is compressed as one and stored as one."""
        with self._refusing():
            array = self.opening.result()
        layout = array.chunk_layout
        return array.shape, array.dtype.name, layout.read_chunk.shape or (), layout.write_chunk.shape or ()

    def read(self, box: Box, order: Shape) -> Array:
        with self._refusing():
            window = self.opening.result()[slices(*box)]
            return np.asarray((window.transpose(order) if order else window).read(order="C").result())
