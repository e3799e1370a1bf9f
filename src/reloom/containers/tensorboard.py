"""The texts at the start of a TensorBoard event file, where a trainer logs its settings."""

import struct

from reloom.containers.tf_messages import parse
from reloom.storage.location import Location

_HEAD_BYTES = 4 << 20
_LENGTH = struct.Struct("<Q4x")  # A checksum follows it, and another follows the record.
_TEXT = "/text_summary"


def logged_texts(file: Location) -> dict[str, str]:
    """The run may still be writing, so a record that is cut short ends the reading."""
    head, at, found = file.head(_HEAD_BYTES), 0, {}
    while at + _LENGTH.size <= len(head):
        start = at + _LENGTH.size
        if (at := start + _LENGTH.unpack_from(head, at)[0] + 4) > len(head):
            break
        for value in parse("Event", head[start : at - 4], file).summary.values:
            if value.tag.endswith(_TEXT) and value.tensor.texts:
                found[value.tag.removesuffix(_TEXT)] = value.tensor.texts[0].decode(errors="replace")
    return found
