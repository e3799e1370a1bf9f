"""Writes a folder for PaddleNLP's `from_pretrained`."""

from dataclasses import replace
from typing import Any

from reloom.containers.pdparams import pdparams_parts
from reloom.containers.text import json_bytes
from reloom.errors import ReloomError, some
from reloom.families import FAMILIES
from reloom.families.placing import Packed, pack
from reloom.layouts.base import Options, Written
from reloom.layouts.paddle.config import flattened, in_hf_keys, in_own_keys
from reloom.layouts.paddle.folders import CONFIGS, PDPARAMS
from reloom.layouts.paddle.names import CLASSES, encoder_schema, llama_schema
from reloom.layouts.paddle.padding import with_zero_padding
from reloom.layouts.plain_bert import as_plain_bert
from reloom.layouts.shards import shard_files
from reloom.model.differences import describe_losses, differences
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.model.structure import Structure
from reloom.tensor.output import OutputFile

# Functions of `paddle.nn.functional` that compute what transformers does under the same name.
_ACTIVATIONS = ("gelu", "relu", "silu", "tanh", "sigmoid", "mish", "relu6", "leaky_relu")


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    model = as_plain_bert(model, "paddle", remarks)
    model_type = _model_type(model)
    model = _in_family(model, model_type)
    model = _with_own_head(model, remarks) if model_type == "llama" else _with_exact_gelu(model, remarks)
    structure = model.described("paddle")
    config = in_own_keys(model.hf_config(), model_type)
    _require_expressible(structure, config, model_type)
    name = _class_name(model, model_type, remarks)
    config["architectures"] = [name]
    if dtype := model.dtype:
        config["dtype"] = dtype.name
    if config.get("rope_scaling"):
        remarks.note("llama3 rope scaling needs PaddleNLP 3. PaddleNLP 2 refuses to build this model.")
    if model_type == "ernie":
        model = with_zero_padding(model, config["pad_token_id"], remarks)
    remarks.facts["class"] = name
    packed = _packed(model, model_type, "" if name.endswith("Model") else f"{model_type}.")
    tensors = {name: tensor for name, (tensor, _) in packed.items()}
    files = shard_files(PDPARAMS, tensors, options.max_shard_size, pdparams_parts)
    files.append(OutputFile(CONFIGS[0], [json_bytes(config)], makes_loadable=True))
    return Written(model, files, {name: roles for name, (_, roles) in packed.items()})


def _model_type(model: Model) -> str:
    structure, stated = model.described("paddle"), model.config.get("model_type")
    if structure.kind == "encoder-decoder":
        raise ReloomError(f"The paddle layout holds BERT, ERNIE and Llama only, not {stated}.")
    return "llama" if structure.kind == "decoder" else "ernie" if stated == "ernie" else "bert"


def _in_family(model: Model, model_type: str) -> Model:
    """A model of another family may compute the same, as a Mistral without a window does."""
    family, structure = FAMILIES[model_type], model.described("paddle")
    _refuse(family.losses(structure), model_type)
    former = model.family.keys if model.family else set()
    config = {key: value for key, value in model.config.items() if key not in former}
    return replace(model, family=family, config=config | family.config(structure))


def _with_own_head(model: Model, remarks: Remarks) -> Model:
    structure = model.described("paddle")
    untied = replace(model, structure=structure.changed(tied=False))
    if not structure.tied or "lm_head" not in structure.parts:
        return untied
    remarks.note("PaddleNLP 2 cannot tie a Llama's LM head, so it gets a copy of the embedding.")
    return replace(
        untied,
        weights={**model.weights, OUTPUT: model.weights[WORDS]},
        origins={**model.origins, OUTPUT: model.origins[WORDS]},
    )


def _with_exact_gelu(model: Model, remarks: Remarks) -> Model:
    structure = model.described("paddle")
    if structure["activation"] != "gelu_new":
        return model
    remarks.note(
        "The model uses GELU's tanh form, and PaddleNLP has the exact one, within bfloat16's rounding."
    )
    return replace(model, structure=structure.changed(activation="gelu"))


def _require_expressible(structure: Structure, config: dict[str, Any], model_type: str) -> None:
    nearest = FAMILIES[model_type].structure(in_hf_keys(flattened(config), model_type, Remarks()))
    losses = differences(structure, nearest.changed(parts=structure.parts, labels=structure["labels"]))
    if structure["activation"] not in _ACTIVATIONS:
        losses["activation"] = (structure["activation"], None)
    _refuse(losses, model_type)


def _refuse(losses: dict[str, tuple[Any, Any]], model_type: str) -> None:
    if losses:
        raise ReloomError(f"PaddleNLP's {model_type} cannot express this model:{describe_losses(losses)}")


def _class_name(model: Model, model_type: str, remarks: Remarks) -> str:
    parts, classes = model.described("paddle").parts, CLASSES[model_type]
    fitting = [name for name in classes if parts <= classes[name]]
    if not fitting:
        raise ReloomError(
            f"No class of PaddleNLP's {model_type} has {some(sorted(parts))}. Leave a head out with --drop."
        )
    name = min(fitting, key=lambda name: len(classes[name]))
    for part in sorted(classes[name] - parts):
        remarks.note(f"{name} has a {part}, which the source lacks and none of its outputs depends on.")
    return name


def _packed(model: Model, model_type: str, base: str) -> Packed:
    if model_type == "llama":
        return pack(model, llama_schema(base, ""), "paddle")
    structure = model.described("paddle")
    schema = encoder_schema(base, "", "span_head" in structure.parts)
    copies = {}  # PaddleNLP stores a shared parameter under each of its names, and reports any that is absent
    if "lm_head" in structure.parts:
        copies[schema.spellings(OUTPUT_BIAS)[1]] = OUTPUT_BIAS
        copies[schema.spellings(OUTPUT)[0]] = WORDS if structure.tied else OUTPUT
    return pack(model, schema, "paddle") | {
        name: (model.weights[role], (role,)) for name, role in copies.items()
    }
