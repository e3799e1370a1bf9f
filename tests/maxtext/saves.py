"""Stores a save again as Orbax would, through tensorstore alone, in chunks of any shape."""

import json

import numpy as np
import tensorstore

from tests.files import GOLDEN

LLAMA, MOE = GOLDEN / "maxtext-llama-scanned", GOLDEN / "maxtext-qwen3moe-scanned"
FORMS = ("ocdbt", "zarr2", "zarr3", "plain")


def restored(plain, save, form, chunks_of, scan_axis=1):
    """`plain` is a save that reloom wrote. `chunks_of` gives a chunk's shape from an array's."""
    tree = json.loads((plain / "items/_METADATA").read_text())
    (items := save / "items").mkdir(parents=True)
    (items / "_METADATA").write_text(
        json.dumps(tree | {"use_ocdbt": form == "ocdbt", "use_zarr3": form in ("ocdbt", "zarr3")})
    )
    base = {"driver": "ocdbt", "base": f"file://{items}/"} if form == "ocdbt" else f"file://{items}/"
    keys = tensorstore.KvStore.open(base, context=tensorstore.Context({"file_io_sync": False})).result()
    for folder in sorted(path.parent for path in plain.glob("items/*/.zarray")):
        values = tensorstore.open({"driver": "zarr", "kvstore": f"file://{folder}/"}).result().read().result()
        values = np.moveaxis(values, 1, scan_axis) if "decoder.layers." in folder.name else values
        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "zstd"}]
        spec = {"driver": "zarr3", "metadata": {"codecs": codecs}}
        if form in ("zarr2", "plain"):
            spec = {"driver": "zarr", "metadata": {"compressor": None if form == "plain" else {"id": "zstd"}}}
        array = tensorstore.open(
            spec | {"store_data_equal_to_fill_value": True},
            kvstore=keys / f"{folder.name}/",
            create=True,
            dtype=values.dtype,
            shape=values.shape,
            chunk_layout=tensorstore.ChunkLayout(chunk_shape=chunks_of(values.shape)),
        ).result()
        array.write(values).result()
    return save


def halves(shape):
    return [-(-size // 2) if axis == 0 else size for axis, size in enumerate(shape)]
