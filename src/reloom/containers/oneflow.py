"""What `oneflow.save` writes: a folder with a pickle of names, a folder of named tensors, or one file."""

import posixpath
import re
from collections.abc import Mapping
from math import prod
from typing import Any

from reloom.containers.inert import Global, Object
from reloom.containers.numpy_pickle import Arrays, is_array
from reloom.containers.pickling import pickle_bytes
from reloom.containers.torch_file import flatten, is_torch_file
from reloom.containers.unpickle import unpickle
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, BY_NAME, FLOAT32
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile, Payload
from reloom.tensor.stored import checked_shape, stored

PICKLE = "pickled_data"
MARKER = "snapshot_done"
MAX_META_BYTES = 4096

_DATA_TYPES = [  # OneFlow's name and number, and NumPy's name
    ("kFloat", 2, "float32"),
    ("kDouble", 3, "float64"),
    ("kInt8", 4, "int8"),
    ("kInt32", 5, "int32"),
    ("kInt64", 6, "int64"),
    ("kUInt8", 7, "uint8"),
    ("kFloat16", 9, "float16"),
    ("kBFloat16", 11, "bfloat16"),
    ("kBool", 12, "bool"),
]
_BY_LABEL = {label: BY_NAME[name] for label, _, name in _DATA_TYPES}
_BY_NUMBER = {number: BY_NAME[name] for _, number, name in _DATA_TYPES}
# OneFlow loads by way of NumPy, which has no bfloat16.
_WRITABLE = {dtype: label for label, dtype in _BY_LABEL.items() if dtype != BFLOAT16}
_META = re.compile(r"\s*shape\s*\{((?:\s*dim:\s*[0-9]+)*)\s*\}\s*data_type:\s*(\w+)\s*")


def is_oneflow(path: Location) -> bool:
    """Also for a folder that lacks its pickle or marker, so that reading it can say what is wrong."""
    if path.is_file():
        head = path.head(64)
        return head.startswith(b"\x80") and b"protocol_version" in head and not is_torch_file(path)
    names = path.names()
    likely = [name for name in names if name.endswith(".weight") or _is_numbered(name)]
    return PICKLE in names or MARKER in names or any((path / name / "meta").is_file() for name in likely[:3])


def _is_numbered(name: str) -> bool:
    return name.startswith(("tensor_", "global_tensor_"))


def container_kind(path: Location) -> str:
    if path.is_file():
        return "single file"
    return (
        "pickled folder"
        if any(name == PICKLE or _is_numbered(name) for name in path.names())
        else "named folder"
    )


def read_oneflow(path: Location) -> dict[str, Tensor]:
    if container_kind(path) != "named folder":
        return _read_pickle(path if path.is_file() else path / PICKLE)
    folders = [path / name for name in path.names() if not name.startswith(".")]
    return {folder.name: _read_tensor(folder) for folder in folders if folder.is_dir()}


def _read_pickle(file: Location) -> dict[str, Tensor]:
    match unpickle(file.open(), file):
        case {"protocol_version": 1, "data": dict(state)}:
            pass
        case {"protocol_version": int(version)} if version != 1:
            raise ReloomError(f"{file} has OneFlow's format version {version}; reloom reads version 1.")
        case _:
            raise ReloomError(f"{file} is not a state dict that oneflow.save wrote.")
    arrays, outside = Arrays(file), dict[Location, Tensor]()

    def resolve(value: Any, name: str) -> Any:
        match value:
            case Object(maker=Global(module, "Tensor" | "Parameter")) if module.startswith("oneflow"):
                pass
            case _:
                return arrays.tensor(value, name) if is_array(value) else value
        match value.state:
            case {"path": str(folder)} if file.name == PICKLE:
                if (place := file.parent / (folder and posixpath.normpath(folder))) not in outside:
                    outside[place] = _read_tensor(place)
                return outside[place]
            case {"data": array, "dtype": Object(state=int(number))} if is_array(array):
                return _as_declared(arrays.tensor(array, name), number, f"{file}: {name}")
        raise ReloomError(f"{file} is damaged: the record of {name} is malformed.", code="damaged")

    return flatten(
        state, file, resolve=resolve, bytes_elsewhere=lambda: sum(t.nbytes for t in outside.values())
    )


def _as_declared(tensor: Tensor, number: int, where: str) -> Tensor:
    declared = _BY_NUMBER.get(number)
    if declared is not None and declared == tensor.dtype:
        return tensor
    if (declared, tensor.dtype) == (BFLOAT16, FLOAT32):
        return cast(tensor, BFLOAT16, where)
    raise ReloomError(f"{where} has OneFlow's data type {number}, but its array is {tensor.dtype.name}.")


def _read_tensor(folder: Location) -> Tensor:
    meta, data = folder / "meta", folder / "out"
    described = _META.fullmatch(meta.read_all(MAX_META_BYTES).decode(errors="replace"))
    if not described:
        raise ReloomError(f"{meta} is damaged: it does not state a shape and a data type.", code="damaged")
    if described[2] not in _BY_LABEL:
        raise ReloomError(f"{meta} has the data type {described[2]}, which reloom does not read.")
    shape = checked_shape([int(size) for size in re.findall("[0-9]+", described[1])], meta)
    dtype = _BY_LABEL[described[2]]
    needed, size = prod(shape) * dtype.itemsize, data.size()
    if size != needed:
        problem = "is cut short" if size < needed else "has stray bytes at its end"
        raise ReloomError(
            f"{data} {problem}: the shape {list(shape)} needs {needed:,} bytes, and it has {size:,}.",
            code="damaged",
        )
    return stored(data, 0, shape, dtype)


def oneflow_files(folder: str, tensors: Mapping[str, Tensor]) -> list[OutputFile]:
    """Gives the pickled folder, which every OneFlow since 0.8 reads."""
    files, records = [], {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if tensor.dtype not in _WRITABLE:
            raise ReloomError(f"{name} is {tensor.dtype.name}, which OneFlow cannot load.")
        dims = "".join(f"  dim: {size}\n" for size in tensor.shape)
        meta = f"shape {{\n{dims}}}\ndata_type: {_WRITABLE[tensor.dtype]}\n"
        files.append(OutputFile(f"{folder}/tensor_{number}/meta", [meta.encode()]))
        files.append(OutputFile(f"{folder}/tensor_{number}/out", [Payload(tensor)]))
        records[name] = Object(
            Global("oneflow", "Tensor"), state={"path": f"tensor_{number}"}, is_instance=True
        )
    index = pickle_bytes({"protocol_version": 1, "data": records})
    return [*files, OutputFile(f"{folder}/{PICKLE}", [index], makes_loadable=True)]
