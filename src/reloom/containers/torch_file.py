"""What `torch.save` writes: a zip of one pickle and its storages, or the older stream of pickles."""

import io
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from reloom.containers.inert import Global, Object, Persistent
from reloom.containers.pickling import Rows, pickle_bytes
from reloom.containers.unpickle import unpickle
from reloom.containers.zip_archive import Member, read_members, zip_parts
from reloom.errors import ReloomError
from reloom.storage.location import MAX_NESTING, Location
from reloom.tensor.boxes import Shape, dense_strides
from reloom.tensor.checks import Checksum
from reloom.tensor.dtypes import BY_NAME, BYTE, DType
from reloom.tensor.lazy import Tensor, Transposed, Zeros
from reloom.tensor.output import Part, Payload, Trailer
from reloom.tensor.stored import MAX_NAME_LENGTH, MAX_RANK, Stored, checked_shape, is_count, strided

MAX_PICKLE_BYTES = 500_000_000
MAX_REPETITION = 100  # tied layers and expanded buffers describe the same bytes more than once
_MAX_ARGUMENTS = 8  # of the calls that rebuild a tensor

_STREAM_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_NAMES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
}
_STORAGE_DTYPES = {storage: BY_NAME[name] for storage, name in _STORAGE_NAMES.items()}
_STORAGES = {dtype: Global("torch", storage) for storage, dtype in _STORAGE_DTYPES.items()}


@dataclass(frozen=True)
class TorchFile:
    content: Any  # inert records, with a lazy Tensor for each tensor
    members: list[Member]

    def checksums(self, of: Iterable[Tensor] | None = None) -> list[Checksum]:
        """Gives those of every member, or only of the storages that hold these tensors of `content`."""
        members = self.members
        if of is not None:
            views = (tensor.matrix if isinstance(tensor, Transposed) else tensor for tensor in of)
            offsets = sorted(view.offset for view in views if isinstance(view, Stored))
            members = [
                m for m in members if bisect_left(offsets, m.offset) < bisect_left(offsets, m.offset + m.size)
            ]
        # torch writes zeros when it is told not to compute checksums.
        return [member.check() for member in members if member.crc]


def is_torch_file(file: Location) -> bool:
    head = file.head(32)
    return head.startswith(b"PK\x03\x04") or _STREAM_MAGIC in head


def read_torch_file(file: Location) -> TorchFile:
    if not is_torch_file(file):
        raise ReloomError(f"{file} is not a file that torch.save wrote, or is cut short.", code="damaged")
    return read_torch_zip(file, 0, file.size()) if file.head(2) == b"PK" else _read_stream(file)


def read_torch_zip(file: Location, start: int, length: int) -> TorchFile:
    members: dict[str, Member] = {}
    for name, member in read_members(file, start, length).items():
        if members.setdefault(name.partition("/")[2] or name, member) is not member:
            raise ReloomError(f"{file} has the member {name} in two folders.")
    if "data.pkl" not in members:
        raise ReloomError(f"{file} is a zip archive, but not one that torch.save wrote: it has no data.pkl.")
    if (order := members.get("byteorder")) and file.read(order.offset, min(order.size, 6)) != b"little":
        raise ReloomError(f"{file} is not little-endian.")
    pickled = members["data.pkl"]
    if pickled.size > MAX_PICKLE_BYTES:
        raise ReloomError(
            f"{file} has a pickle of {pickled.size:,} bytes; the limit is {MAX_PICKLE_BYTES:,}.", code="limit"
        )
    if pickled.crc:
        pickled.check().run()
    storages = {name[5:]: (m.offset, m.size) for name, m in members.items() if name.startswith("data/")}
    content = unpickle(io.BytesIO(file.read(pickled.offset, pickled.size)), file, _rebuilder(file, storages))
    return TorchFile(content, list(members.values()))


def _read_stream(file: Location) -> TorchFile:
    stream, size = file.open(), file.size()
    _magic, _version, system = (unpickle(stream, file) for _ in range(3))
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise ReloomError(f"{file} is not little-endian.")
    # The storages follow the pickle, and only the pickle tells their element sizes: it is read twice.
    start, itemsizes = stream.tell(), {}

    def note_storage(call: Object) -> Object:
        match call.args:
            case (Persistent(("storage", Global(name=storage), str(key), *_)), *_):
                itemsizes[key] = _STORAGE_DTYPES.get(storage, BYTE).itemsize
        return call

    unpickle(stream, file, note_storage)
    keys, storages = unpickle(stream, file), {}
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in itemsizes for key in keys):
        raise ReloomError(f"{file} is damaged: it lists a storage that no tensor uses.", code="damaged")
    offset = stream.tell()
    for key in keys:
        if key in storages:
            raise ReloomError(f"{file} is damaged: it has the storage {key:.200} twice.", code="damaged")
        length = int.from_bytes(file.read(offset, 8), "little") * itemsizes[key]
        storages[key] = (offset + 8, length)
        offset += 8 + length
        if offset > size:
            raise ReloomError(
                f"{file} is cut short: it needs {offset:,} bytes or more, and has {size:,}.", code="damaged"
            )
    stream.seek(start)
    return TorchFile(unpickle(stream, file, _rebuilder(file, storages)), [])


def _rebuilder(file: Location, storages: dict[str, tuple[int, int]]) -> Callable[[Object], Any]:
    def rebuild(call: Object) -> Any:
        if call.kind == "torch._tensor._rebuild_from_type_v2":
            match call.args:
                case (Global(name="_rebuild_wrapper_subclass"), *_):
                    return call  # a DTensor, say, whose values are in its state
                case (maker, _, tuple(args), _):
                    call = Object(maker, args)
        if call.kind.startswith("torch._utils._rebuild_parameter") and call.args:
            return call.args[0]
        if call.kind.startswith("torch._utils._rebuild_tensor"):
            return _view(file, storages, call)
        return call

    return rebuild


def _view(file: Location, storages: dict[str, tuple[int, int]], call: Object) -> Tensor | Object:
    # Lengths are checked before anything is copied: one long tuple may serve any number of calls.
    match call.args:
        case (
            Persistent(("storage", Global(name=storage), str(key), _, _, *_) as reference),
            skip,
            shape,
            tuple(strides),
            *_,
        ) if max(len(call.args), len(reference)) <= _MAX_ARGUMENTS and len(strides) <= MAX_RANK:
            rest, view = call.args[4:], list(reference[5:])
        case _:
            raise ReloomError(f"{file} is damaged: a tensor's record is malformed.", code="damaged")
    dtype = (
        torch_dtype(rest[2]) if call.kind.endswith("v3") and len(rest) > 2 else _STORAGE_DTYPES.get(storage)
    )
    is_negated_or_conjugated = len(rest) > 2 and isinstance(rest[-1], dict) and rest[-1]
    if dtype is None or is_negated_or_conjugated or view not in ([], [None]):
        return call  # refused by name if it turns out to be a weight
    if key not in storages:
        raise ReloomError(f"{file} is damaged: the storage {key:.200} is missing.", code="damaged")
    if not is_count(skip) or not all(map(is_count, strides)):
        raise ReloomError(f"{file} is damaged: a tensor has a negative offset or stride.", code="damaged")
    (offset, length), skipped = storages[key], skip * dtype.itemsize
    return strided(file, offset + skipped, length - skipped, checked_shape(shape, file), strides, dtype)


def torch_dtype(value: object) -> DType | None:
    return BY_NAME.get(value.name) if isinstance(value, Global) and value.module == "torch" else None


def flatten(
    state: Any,
    where: Location,
    skip: Callable[[str], bool] = lambda name: False,
    resolve: Callable[[Any, str], Any] = lambda value, name: value,
    bytes_elsewhere: Callable[[], int] = lambda: 0,
) -> dict[str, Tensor]:
    """Gives the tensors of a state dict by dotted name. Anything else in it, unless `skip` says so, is refused.

    `resolve` is given each value and its name, and may put a tensor or None in its place.
    `bytes_elsewhere` then tells how much it found in other files.
    """
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()

    def walk(value: Any, name: str, depth: int) -> None:
        if len(name) > MAX_NAME_LENGTH:
            raise ReloomError(
                f"{where}: {name:.80}... is past the limit of {MAX_NAME_LENGTH:,} characters.", code="limit"
            )
        value = resolve(value, name)
        if isinstance(value, Object) and value.items:
            value = value.items
        if value is None or skip(name):
            return
        if isinstance(value, Tensor) and name not in tensors:
            tensors[name] = value
        elif isinstance(value, Tensor):
            raise ReloomError(f"{where} has the tensor {name} twice.")
        elif not isinstance(value, dict):
            kind = value.kind if isinstance(value, Object) else type(value).__name__
            raise ReloomError(f"{where}: {name or 'the content'} is not a plain tensor but {kind}.")
        elif value and (id(value) in seen or depth > MAX_NESTING):
            raise ReloomError(f"{where}: {name} repeats another part, or is nested over {MAX_NESTING} deep.")
        else:
            seen.add(id(value))
            for key, inner in value.items():
                walk(inner, f"{name}.{key}" if name else str(key), depth + 1)

    walk(state, "", 0)
    require_backed(tensors.values(), where, bytes_elsewhere())
    return tensors


def require_backed(tensors: Iterable[Tensor], file: Location, bytes_elsewhere: int = 0) -> None:
    """Refuses a small file that describes huge tensors, by strides of zero or by naming its bytes many times."""
    described, held = sum(tensor.nbytes for tensor in tensors), file.size() + bytes_elsewhere
    if described > MAX_REPETITION * held:
        raise ReloomError(
            f"{file} describes {described:,} bytes of tensors with the {held:,} that it has; "
            f"the limit is {MAX_REPETITION} times as many.",
            code="limit",
        )


def torch_file_parts(content: Any) -> list[Part]:
    """Gives a file for `torch.load`. Tensors may stand in dicts and lists; one that stands twice is stored once."""
    storages: dict[int, tuple[str, Tensor]] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: describe(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [describe(inner) for inner in value]
        if isinstance(value, Tensor):
            key, _ = storages.setdefault(id(value), (str(len(storages)), value))
            return Rows(_recorder(value.shape, value.dtype), [(key,)])
        return value

    members: dict[str, bytes | Tensor] = {"archive/data.pkl": pickle_bytes(describe(content))}
    members |= {"archive/byteorder": b"little"}
    members |= {f"archive/data/{key}": tensor for key, tensor in storages.values()}
    return zip_parts(members | {"archive/version": b"3\n"})


def tensor_file_parts(tensor: Tensor, shape: Shape) -> tuple[list[Part], int]:
    """Gives `torch_file_parts` of one tensor in `shape`, and their length, without pickling anew for each of a
    hundred thousand like it."""
    before, after, render = _around(shape, tensor.dtype)
    payload = Payload(tensor, "crc32")
    return [before, payload, Trailer(after, (payload,), render)], len(before) + tensor.nbytes + after


@lru_cache(maxsize=256)
def _around(shape: Shape, dtype: DType) -> tuple[bytes, int, Callable[[Sequence[int]], bytes]]:
    """Gives the bytes before the values, how many come after them, and what renders those from the checksum."""
    parts = torch_file_parts(Zeros(shape, dtype))
    place = next(index for index, part in enumerate(parts) if isinstance(part, Payload))
    before, after = [part for part in parts[:place] if isinstance(part, bytes)], parts[place + 1 :]
    renders = [part.render if isinstance(part, Trailer) else part for part in after]
    return b"".join(before), sum(map(len, after)), partial(_rendered, renders)


def _rendered(parts: Sequence[Any], checksums: Sequence[int]) -> bytes:
    return b"".join(part if isinstance(part, bytes) else part(checksums) for part in parts)


@lru_cache(maxsize=1024)
def _recorder(shape: Shape, dtype: DType) -> Callable[[str], list[Object]]:
    """Gives the same function for all tensors of a kind, so that they share a template."""
    return lambda key: [_tensor_record(key, Zeros(shape, dtype))]


def _tensor_record(key: str, tensor: Tensor) -> Object:
    view = (0, tensor.shape, dense_strides(tensor.shape), False, Object(Global("collections", "OrderedDict")))
    if tensor.dtype in _STORAGES:
        storage = Persistent(("storage", _STORAGES[tensor.dtype], key, "cpu", tensor.size))
        return Object(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", tensor.nbytes))
    return Object(
        Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, Global("torch", tensor.dtype.name))
    )
