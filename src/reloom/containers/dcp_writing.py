"""Writes torch.distributed.checkpoint. A large mixture of experts has hundreds of thousands of chunks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from reloom.containers.dcp import METADATA
from reloom.containers.inert import Global, Object
from reloom.containers.pickling import Entries, Rows, pickle_bytes
from reloom.containers.torch_file import tensor_file_parts, torch_file_parts
from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import Tile
from reloom.tensor.output import OutputFile, Part


@dataclass
class Chunked:
    """A tensor to write, as chunks that cover `shape`. A chunk may leave out first axes of size one."""

    shape: Shape
    chunks: list[Tile]

    def sizes(self) -> dict[Shape, Shape]:
        """Gives each shape of a chunk with all its axes."""
        shapes = {chunk.shape for _, chunk in self.chunks}
        return {shape: (1,) * (len(self.shape) - len(shape)) + shape for shape in shapes}


class _DataFiles:
    def __init__(self, max_bytes: int) -> None:
        self.parts: dict[str, list[Part]] = {}
        self._max_bytes, self._name, self._offset = max_bytes, "", 0

    def add(self, parts: Iterable[Part], length: int) -> tuple[str, int, int]:
        """Returns where they lie."""
        if not self._name or self._offset + length > self._max_bytes:
            self._name, self._offset = f"__{len(self.parts)}_0.distcp", 0
            self.parts[self._name] = []
        self.parts[self._name] += parts
        self._offset += length
        return self._name, self._offset - length, length


def dcp_files(
    folder: str, tensors: Mapping[str, Chunked], objects: Mapping[str, Any], max_file_bytes: int
) -> list[OutputFile]:
    data = _DataFiles(max_file_bytes)
    distinct = {id(value): value for value in objects.values()}
    saved = {identity: torch_file_parts(value) for identity, value in distinct.items()}
    lengths = {identity: sum(map(len, parts)) for identity, parts in saved.items()}
    # Generators, so that no record outlives its bytes. Pickling them lays out the data files.
    chunk_places = (
        (key, number, starts, *data.add(*tensor_file_parts(chunk, sizes[chunk.shape])))
        for key, tensor in tensors.items()
        for sizes in [tensor.sizes()]
        for number, (starts, chunk) in enumerate(tensor.chunks)
    )
    object_places = ((key, *data.add(saved[id(v)], lengths[id(v)])) for key, v in objects.items())
    entries = (part for key, tensor in tensors.items() for part in (key, _tensor_entry(tensor)))
    metadata = _record(
        "Metadata",
        state_dict_metadata=Entries([*entries, Rows(_object_entry, ((key,) for key in objects))]),
        storage_data=Entries([Rows(_chunk_place, chunk_places), Rows(_object_place, object_places)]),
    )
    listing = OutputFile(f"{folder}/{METADATA}".lstrip("/"), [pickle_bytes(metadata)], makes_loadable=True)
    return [
        *(OutputFile(f"{folder}/{name}".lstrip("/"), parts) for name, parts in data.parts.items()),
        listing,
    ]


def _tensor_entry(tensor: Chunked) -> Object:
    properties = _record("TensorProperties")
    properties.state = (
        Global("torch", tensor.chunks[0][1].dtype.name),
        Object(Global("torch.serialization", "_get_layout"), ("torch.strided",)),
        False,  # requires_grad
        Object(Global("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"), (0,)),  # contiguous
        False,  # pin_memory
    )
    sizes = tensor.sizes()
    chunks = Rows(_chunk_entry, ((starts, sizes[chunk.shape]) for starts, chunk in tensor.chunks))
    return _record(
        "TensorStorageMetadata", properties=properties, size=_torch_size(tensor.shape), chunks=[chunks]
    )


def _chunk_entry(starts: Shape, sizes: Shape) -> list[Any]:
    return [_record("ChunkStorageMetadata", offsets=_torch_size(starts), sizes=_torch_size(sizes))]


def _object_entry(key: str) -> list[Any]:
    return [key, _record("BytesStorageMetadata")]


def _chunk_place(key: str, number: int, starts: Shape, *place: Any) -> list[Any]:
    return [_record("MetadataIndex", fqn=key, index=number, offset=_torch_size(starts)), _place(*place)]


def _object_place(key: str, *place: Any) -> list[Any]:
    return [_record("MetadataIndex", fqn=key, index=None), _place(*place)]


def _place(file: str, offset: int, length: int) -> Object:
    return _record("_StorageInfo", "filesystem", relative_path=file, offset=offset, length=length)


def _record(name: str, module: str = "metadata", /, **fields: Any) -> Object:
    return Object(
        Global(f"torch.distributed.checkpoint.{module}", name), state=fields or None, is_instance=True
    )


def _torch_size(shape: Shape) -> Object:
    return Object(Global("torch", "Size"), (shape,))
