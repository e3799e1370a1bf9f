"""Google's bert_config.json, and the BERT that it describes. DeepSpeed's BERT descends from the same code."""

from dataclasses import replace
from typing import Any

from reloom.containers.text import json_bytes, read_json
from reloom.errors import ReloomError, some
from reloom.families.placing import stored_name
from reloom.families.request import Request
from reloom.model.config import Config
from reloom.model.differences import describe_losses, differences
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import TOKEN_TYPES, WORDS, Part
from reloom.model.schema import Schema
from reloom.model.structure import Structure
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile

CONFIG = "bert_config.json"
CONFIGS = (CONFIG, "config.json")
POSITIONS = "embedding.positions.weight"
GELUS = {"gelu": "exact", "gelu_new": "tanh"}

_NORM_EPS = 1e-12  # a constant of the code
_SIZES = {
    "vocab_size": WORDS,
    "hidden_size": "embedding.norm.bias",
    "intermediate_size": "layers.0.mlp.up.bias",
    "max_position_embeddings": POSITIONS,
    "type_vocab_size": TOKEN_TYPES,
}
_WRITTEN_KEYS = (
    *_SIZES,
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "initializer_range",
)


def recorded_config(*folders: Location) -> dict[str, Any]:
    files = (folder / name for name in CONFIGS for folder in folders)
    return next((read_json(file) for file in files if file.is_file()), {})


def read_given_config(file: Location) -> dict[str, Any]:
    """--config may name the folder of a released BERT."""
    google = file.parent / CONFIG
    return read_json(google if file.name in CONFIGS and not file.is_file() and google.is_file() else file)


def implied_sizes(ledger: Ledger, schema: Schema) -> dict[str, Any]:
    """Gives every size but the number of heads, which is in no shape."""
    sizes = {"num_hidden_layers": 0}
    for key, role in _SIZES.items():
        name = stored_name(ledger, schema, role)
        if name is None or not ledger.tensors[name].shape:
            raise ReloomError(
                f"The checkpoint is not a whole BERT: it lacks {schema.spellings(role)[0]}. "
                f"It holds: {some(ledger.tensors) or 'nothing'}."
            )
        sizes[key] = ledger.tensors[name].shape[0]
    while stored_name(ledger, schema, f"layers.{sizes['num_hidden_layers']}.mlp.up.bias"):
        sizes["num_hidden_layers"] += 1
    return sizes


def of_family(config: Config, family: Family) -> dict[str, Any]:
    """Gives `config` as one of `family`, which the tensors decide."""
    classes = config.get("architectures")
    fits = config.get("model_type") in (None, family.model_type) and family.declared_class(config)
    rest = {key: value for key, value in config.items() if key != "architectures"}
    return rest | {"model_type": family.model_type} | ({"architectures": classes} if fits else {})


def within_family(request: Request, family: Family) -> Request:
    if (stated := request.overrides.get("model_type", family.model_type)) != family.model_type:
        raise ReloomError(f"The tensors are those of the model type {family.model_type}, not {stated}.")
    return replace(request, given=of_family(request.given, family))


def as_family(model: Model, family: Family, activation: str, target: str) -> Model:
    """Gives `model` as `target`'s code would build it, given the nearest activation that it has; or a refusal."""
    structure = model.described(target)
    if structure.kind != "encoder":
        raise ReloomError(f"The {target} layout holds BERT only, not {model.config.get('model_type')}.")
    nearest = structure.changed(activation=activation, norm_eps=_NORM_EPS, tied=True, other={})
    if losses := differences(structure, nearest) | family.losses(nearest):
        raise ReloomError(f"The {target} layout cannot express this model:{describe_losses(losses)}")
    foreign = model.family.keys - family.keys if model.family else set()
    config = {key: value for key, value in model.config.items() if key not in foreign}
    return replace(model, structure=nearest, family=family, config=of_family(config, family), obstacle="")


def note_lacking(structure: Structure, part: Part, schema: Schema, owner: str, remarks: Remarks) -> None:
    if part not in structure.parts:
        names = some(schema.spellings(f"{part}.{kind}")[0] for kind in ("weight", "bias"))
        remarks.note(f"{owner} has a {part}, which the source lacks. Not written: {names}.")


def config_file(model: Model, **more: Any) -> OutputFile:
    config = model.hf_config()
    return OutputFile(
        CONFIG, [json_bytes({key: config[key] for key in _WRITTEN_KEYS if key in config} | more)]
    )
