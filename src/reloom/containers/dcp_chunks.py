"""Opens the torch zip of one chunk. Most begin byte for byte as one before them did, and need no parsing."""

from dataclasses import dataclass, replace

from reloom.containers.torch_file import read_torch_zip
from reloom.containers.zip_archive import Member
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape
from reloom.tensor.checks import Checksum
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import Stored

_DESCRIPTOR = b"PK\x07\x08"  # follows a member's bytes, with their checksum and then their size, twice
_DESCRIPTOR_BYTES = 16
_LONGEST_HEAD = 4096
_MOST_FORMS = 1024


@dataclass(frozen=True)
class _Form:
    """Of a zip that holds one tensor. The tensor's offset counts from the start of the zip."""

    head: bytes  # all that comes before the storage, the pickle included
    descriptor: bytes
    tensor: Stored
    storage: Member


_forms: dict[tuple[int, Shape], _Form] = {}  # by the zip's length and the chunk's shape


def open_chunk(file: Location, start: int, length: int, shape: Shape) -> tuple[object, list[Checksum]]:
    """Gives what the zip holds and, if that is a tensor, the checksum of its storage."""
    if (form := _forms.get((length, shape))) and (known := _in_form(form, file, start)):
        return known
    saved = read_torch_zip(file, start, length)
    if not isinstance(tensor := saved.content, Tensor):
        return tensor, []
    if isinstance(tensor, Stored):
        for member in saved.members:
            if member.offset <= tensor.offset < member.offset + member.size:
                _learn(tensor, member, file, start, length, shape)
    return tensor, saved.checksums(of=[tensor])


def _around(file: Location, start: int, head_bytes: int, storage_bytes: int) -> tuple[bytes, bytes]:
    head, descriptor = bytearray(head_bytes), bytearray(_DESCRIPTOR_BYTES)
    file.read_ranges(
        [(start, memoryview(head)), (start + head_bytes + storage_bytes, memoryview(descriptor))]
    )
    return bytes(head), bytes(descriptor)


def _learn(tensor: Stored, storage: Member, file: Location, start: int, length: int, shape: Shape) -> None:
    head_bytes = storage.offset - start
    if head_bytes > _LONGEST_HEAD or head_bytes + storage.size + _DESCRIPTOR_BYTES > length:
        return
    head, descriptor = _around(file, start, head_bytes, storage.size)
    if b"/data.pkl" in head and descriptor[:8] == _DESCRIPTOR + storage.crc.to_bytes(4, "little"):
        if len(_forms) >= _MOST_FORMS:
            _forms.clear()
        _forms[length, shape] = _Form(
            head, descriptor, replace(tensor, offset=tensor.offset - start), storage
        )


def _in_form(form: _Form, file: Location, start: int) -> tuple[Stored, list[Checksum]] | None:
    head, descriptor = _around(file, start, len(form.head), form.storage.size)
    if (head, descriptor[:4], descriptor[8:]) != (form.head, _DESCRIPTOR, form.descriptor[8:]):
        return None
    crc = int.from_bytes(descriptor[4:8], "little")
    storage = replace(form.storage, file=file, offset=start + len(head), crc=crc)
    # torch writes zeros when it is told not to compute checksums.
    return replace(form.tensor, source=file, offset=start + form.tensor.offset), [storage.check()] * bool(crc)
