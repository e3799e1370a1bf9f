"""Writes a model as one GGUF file or its splits, with a second file for a vision tower."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.containers.gguf import Gguf, gguf_files, gguf_parts
from reloom.families.placing import Packed
from reloom.families.request import Request
from reloom.layouts.base import Options, Written
from reloom.layouts.gguf import beside
from reloom.layouts.gguf.architecture import HAS, HINT, Table
from reloom.layouts.gguf.file_types import (
    FILE_TYPES,
    FileType,
    chosen_types,
    counted,
    plain_file_type,
    plain_types,
)
from reloom.layouts.gguf.fitting import architecture_for, fitted
from reloom.layouts.gguf.folders import PROJECTOR_FILE, STEM
from reloom.layouts.gguf.reading import model_in
from reloom.layouts.gguf.settings import Keys
from reloom.layouts.gguf.tables import rope
from reloom.layouts.gguf.tokenizer.writing import tokenizer_keys
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.quant.ggml import MXFP4, GgmlType, decoded_from, encode
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import from_array


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    architecture, plain = architecture_for(model), plain_file_type(model.dtype)
    model = fitted(model, architecture, remarks)
    structure = model.described("gguf")
    keys = Keys.of(structure, architecture)
    packed = [_packed(model, *each) for each in keys.bindings(structure)]
    tensors, *towers = ({name: tensor for name, (tensor, _) in each.items()} for each in packed)
    tensors |= {name: from_array(keys.text[name]) for name in rope.TENSORS if name in keys.text}

    asked = FILE_TYPES.get(options.quantize or "")
    types = chosen_types(tensors, asked, architecture.name, structure)
    file_type = asked or (FILE_TYPES["mxfp4"] if MXFP4 in types.values() else plain)
    if rounded := [kind for name, kind in types.items() if not _holds(kind, tensors[name])]:
        remarks.change(f"tensors stored as {counted(rounded)}")
    stated = {
        key: value for key, value in keys.text.items() if not key.startswith(HAS) and key not in tensors
    }
    stated |= {HINT + "model_type": model.hf_config()["model_type"], "general.quantization_version": 2}
    stated |= beside.keys_from(model, architecture.name, remarks)
    stated |= tokenizer_keys(model, architecture.name, remarks)
    content, tower = _content(stated, tensors, types, file_type), None
    files = gguf_files(STEM, content, options.max_shard_size)
    for own in towers:  # A type of blocks leaves the tower as it is.
        stated = {**keys.tower, **beside.colour_keys(model, keys.projector, remarks)}
        tower = _content(stated, own, plain_types(own, asked), file_type if file_type.usual.dtype else plain)
        files.append(OutputFile(PROJECTOR_FILE, gguf_parts(tower)))

    remarks.facts |= {"architecture": architecture.name, "types": counted(types.values())}
    back = model_in(content, tower, Request(), Ledger())
    roles = {name: own for each in packed for name, (_, own) in each.items()}
    licences = {name: file for name, file in model.companions.items() if beside.is_licence(name)}
    return Written(replace(back, origins=model.origins, companions=licences), files, roles)


def _packed(model: Model, table: Table, bindings: list[Binding]) -> Packed:
    packed: Packed = {}
    for binding in bindings:
        parts = {role: model.weights[role] for role in binding.roles}
        if len({part.dtype for part in parts.values()}) > 1:
            parts = {role: cast(part, FLOAT32, role) for role, part in parts.items()}
        stored = table.stored(binding.name, binding.pack(parts), model.described("gguf"))
        packed |= {name: (tensor, tuple(binding.roles)) for name, tensor in stored.items()}
    return packed


def _content(
    keys: Mapping[str, Any], tensors: Mapping[str, Tensor], types: Mapping[str, GgmlType], file_type: FileType
) -> Gguf:
    encoded = {name: encode(tensor, types[name], name) for name, tensor in tensors.items()}
    return Gguf({**keys, "general.file_type": file_type.number}, encoded)


def _holds(kind: GgmlType, tensor: Tensor) -> bool:
    if kind.dtype is None:
        return kind == MXFP4 == decoded_from(tensor)
    return kind.dtype == tensor.dtype or kind.dtype.itemsize > tensor.dtype.itemsize
