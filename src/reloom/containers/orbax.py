"""One tree of an Orbax save: a folder of zarr arrays, by themselves or in OCDBT, and a list of the tree's leaves."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from reloom.containers import zarr
from reloom.containers.tensor_stores import Store, Stores
from reloom.containers.text import json_bytes, read_json
from reloom.containers.zarr import ZarrArray
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.compressed import Unpacker
from reloom.tensor.dtypes import BY_NAME
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import MAX_RANK, checked_shape

TREE, MANIFEST = "_METADATA", "manifest.ocdbt"

_INDEX, _NAME = 1, 2  # These are the types of a key.
_EVERY_CHUNK = "store_array_data_equal_to_fill_value"


class Tree:
    """A leaf's name is its path, joined by dots."""

    def __init__(self, folder: Location) -> None:
        described, names = read_json(folder / TREE), folder.names()
        is_ocdbt = described.get("use_ocdbt", any(name.startswith(("ocdbt.", MANIFEST)) for name in names))
        if is_ocdbt and MANIFEST not in names:
            raise ReloomError(
                f"{folder} is not complete: it has no {MANIFEST}, which joins the parts of its processes.",
                code="unfinished_save",
            )
        driver = "zarr3" if described.get("use_zarr3") else "zarr"
        self.stores = Stores(folder, bool(is_ocdbt), driver, described.get(_EVERY_CHUNK) is True)
        self.leaves = list(_leaves(described.get("tree_metadata"), folder / TREE))
        self.with_absent_chunks: list[str] = []  # Of these, it is not known whether the chunks held zeros.
        self._unpacker = Unpacker()
        if is_ocdbt:
            _noted(folder, [MANIFEST, "d/*", "ocdbt.process_*/d/*"])

    def arrays(self, names: Iterable[str]) -> dict[str, ZarrArray]:
        stores, folder = {name: Store(self.stores, name) for name in names}, self.stores.folder
        plain = {
            name: None if self.stores.is_ocdbt else zarr.plain_array(folder / name, store, self._unpacker)
            for name, store in stores.items()
        }
        for name, store in stores.items():
            if not plain[name]:
                _ = store.opening
        return {name: plain[name] or self._opened(store) for name, store in stores.items()}

    def _opened(self, store: Store) -> ZarrArray:
        shape, dtype, chunk, in_one_file = store.described()
        if dtype not in BY_NAME:
            raise ReloomError(f"{store} has the dtype {dtype}, which reloom does not read.")
        array = ZarrArray(
            shape=checked_shape(shape, store),
            dtype=BY_NAME[dtype],
            chunk=chunk,
            store=store,
            unpacker=self._unpacker,
        )
        if not self.stores.is_ocdbt:
            globs = ["[0-9]*", *("c" + "/*" * depth for depth in range(MAX_RANK + 1))]
            found, wanted = _noted(self.stores.folder / store.name, globs), zarr.chunks_in(shape, in_one_file)
            if found < wanted and self.stores.has_every_chunk:
                raise ReloomError(
                    f"{store} is damaged or incomplete: it has {found:,} of its {wanted:,} chunks.",
                    code="damaged",
                )
            self.with_absent_chunks += [store.name] if found < wanted else []
        return array


def _noted(folder: Location, globs: Sequence[str]) -> int:
    """Counts the files. Asking for their sizes makes them the source's, which must not change while they are read."""
    return len([(folder / name).size() for name in folder.matching(globs)])


def _leaves(entries: Any, file: Location) -> Iterator[str]:
    for entry in entries.values() if isinstance(entries, dict) else [None]:
        match entry:
            case {"value_metadata": {"skip_deserialize": True} | {"value_type": "string"}}:
                pass
            case {"key_metadata": list(keys)} if all(type(key) is dict and "key" in key for key in keys):
                yield ".".join(str(key["key"]) for key in keys)
            case _:
                raise ReloomError(
                    f"{file} is damaged: it does not list the leaves of a tree.", code="damaged"
                )


def tree_file(folder: str, leaves: Iterable[str], empty: Iterable[str] = ()) -> OutputFile:
    """The nodes in `empty` hold nothing, but keep their places in a list."""
    kinds = dict.fromkeys(leaves, "jax.Array") | dict.fromkeys(empty, "None")
    entries = {
        str(tuple(name.split("."))): {
            "key_metadata": [
                {"key": key, "key_type": _INDEX if key.isdecimal() and place == 1 else _NAME}
                for place, key in enumerate(name.split("."))
            ],
            "value_metadata": {"value_type": kinds[name], "skip_deserialize": kinds[name] == "None"},
        }
        for name in sorted(kinds)
    }
    described = {"tree_metadata": entries, "use_ocdbt": False, "use_zarr3": False, _EVERY_CHUNK: True}
    return OutputFile(f"{folder}/{TREE}", [json_bytes(described | {"custom_metadata": None})])
