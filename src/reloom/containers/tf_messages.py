"""The few of TensorFlow's protobuf messages that checkpoints need, declared without TensorFlow."""

from functools import cache
from typing import Any

from reloom.errors import ReloomError

# Message to fields, each a number and a type; a list marks a repeated field. Other fields are skipped.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Header": {"shards": (1, "int32"), "byte_order": (2, "int32"), "version": (3, "Version")},
    "Version": {"producer": (1, "int32"), "min_consumer": (2, "int32")},
    "Entry": {
        "dtype": (1, "int32"),
        "shape": (2, "Shape"),
        "shard": (3, "int32"),
        "offset": (4, "int64"),
        "size": (5, "int64"),
        "crc": (6, "fixed32"),
        "slices": (7, ["Slice"]),
    },
    "Shape": {"dims": (2, ["Dim"])},
    "Dim": {"size": (1, "int64")},
    "Slice": {"extents": (1, ["Extent"])},
    "Extent": {"start": (1, "int64"), "length": (2, "int64")},
    "MetaGraph": {"graph": (2, "Graph")},
    # A graph repeats its nodes. Declared as single, they merge into one that lists every operation.
    "Graph": {"nodes": (1, "Nodes")},
    "Nodes": {"operations": (2, ["bytes"])},
    "Event": {"summary": (5, "Summary")},
    "Summary": {"values": (1, ["Value"])},
    "Value": {"tag": (1, "string"), "tensor": (8, "Texts")},
    "Texts": {"texts": (8, ["bytes"])},
    "CheckpointState": {"model_checkpoint_path": (1, "string")},
}


@cache
def message(name: str) -> Any:
    from google.protobuf.message_factory import GetMessageClass

    return GetMessageClass(_descriptors().FindMessageTypeByName(name))


@cache
def _descriptors() -> Any:
    from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
    from google.protobuf.descriptor_pb2 import FileDescriptorProto
    from google.protobuf.descriptor_pool import DescriptorPool

    file = FileDescriptorProto(name="tensorflow.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = described.field.add(name=field_name, number=number, label=Field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = Field.LABEL_REPEATED, kind[0]
            if kind in _MESSAGES:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    pool = DescriptorPool()
    pool.Add(file)
    return pool


def parse(name: str, data: bytes, where: object) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message(name).FromString(data)
    except DecodeError:
        raise ReloomError(
            f"{where} is damaged: it is not the protobuf message that it should be.", code="damaged"
        ) from None


def parse_text(name: str, text: str, where: object) -> Any:
    from google.protobuf import text_format

    try:
        return text_format.Parse(text, message(name)(), allow_unknown_field=True)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ReloomError(f"{where} is not in protobuf's text format: {str(error)[:200]}") from None
