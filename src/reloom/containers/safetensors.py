"""safetensors: an 8-byte length, a JSON header, then the tensors back to back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from reloom.containers.text import parse_json
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.dtypes import BY_NAME
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import Part, Payload
from reloom.tensor.stored import checked_shape, is_count, stored

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {label: BY_NAME[name] for label, name in _NAMES.items()}
_LABELS = {dtype: label for label, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Safetensors:
    tensors: dict[str, Tensor]
    metadata: dict[str, object]


def is_safetensors(file: Location) -> bool:
    return file.head(9)[8:] == b"{"


def read_safetensors(file: Location) -> Safetensors:
    size = file.size()
    length = int.from_bytes(file.head(8), "little")
    if not is_safetensors(file):
        raise ReloomError(
            f"{file} is not a safetensors file, or is cut short: it has no header.", code="damaged"
        )
    if length > MAX_HEADER_BYTES:
        raise ReloomError(
            f"{file} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}.", code="limit"
        )
    if 8 + length > size:
        raise ReloomError(
            f"{file} is cut short: its header needs {8 + length:,} bytes, and it has {size:,}.",
            code="damaged",
        )
    header = parse_json(file.read(8, length), f"The header of {file}")
    metadata = header.pop("__metadata__", None)
    tensors, ranges = {}, []
    for name, entry in header.items():
        try:  # A pattern would take several times as long, and there may be a hundred thousand.
            label, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
        except (KeyError, TypeError, ValueError):
            label = None
        if type(label) is not str or not is_count(start):
            raise ReloomError(f"{file}: the header's entry for {name} is malformed.")
        if label not in _DTYPES:
            raise ReloomError(f"{file}: {name} has the dtype {label}, which reloom does not read.")
        tensor = stored(file, 8 + length + start, checked_shape(shape, file), _DTYPES[label])
        if stop != (end := start + tensor.nbytes):
            raise ReloomError(f"{file}: the offsets of {name} do not match its shape {list(tensor.shape)}.")
        tensors[name] = tensor
        ranges.append((start, end, name))
    _require_back_to_back(file, ranges, size - 8 - length)
    return Safetensors(tensors, metadata if isinstance(metadata, dict) else {})


def _require_back_to_back(file: Location, ranges: list[tuple[int, int, str]], available: int) -> None:
    end = 0
    for start, stop, name in sorted(ranges):
        if start != end:
            raise ReloomError(
                f"{file}: {name} {'overlaps' if start < end else 'leaves a gap after'} another tensor."
            )
        end = stop
    if end != available:
        problem = "is cut short" if end > available else "has stray bytes at its end"
        raise ReloomError(
            f"{file} {problem}: its tensors need {end:,} bytes, and it holds {available:,}.", code="damaged"
        )


def safetensors_parts(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Part]:
    if "__metadata__" in tensors:
        raise ReloomError("A safetensors file cannot hold a tensor named __metadata__. Use --drop.")
    # Widest elements first, so that each tensor is aligned although the format allows no gaps.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    offset = 0
    for name, tensor in ordered:
        end = offset + tensor.nbytes
        header[name] = {"dtype": _LABELS[tensor.dtype], "shape": tensor.shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(Payload(tensor) for _, tensor in ordered)]
