"""The experiment's config.json: the family that its model is, and what it says of the tokens."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.plugins import family_named
from reloom.families.request import Request
from reloom.layouts.olmo_core import MODEL_TYPES
from reloom.layouts.olmo_core.sections import Keys
from reloom.model.config import Config
from reloom.model.differences import describe_losses
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.model.tokens import listed, mapping

_TOKENIZER = Keys("data.tokenizer.TokenizerConfig")
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_USUAL_LENGTH = 4096


def is_experiment(config: Config) -> bool:
    return isinstance(config.get("model"), dict) and "model_type" not in config


def tokenizer_of(experiment: Config) -> Config:
    """It lies with the data set, or with the data loader where that composes its sources."""
    holders = (mapping(experiment.get("dataset")), mapping(experiment.get("data_loader")), experiment)
    return next((found for each in holders if (found := mapping(each.get("tokenizer")))), {})


def sequence_length(experiment: Config) -> int | None:
    lengths = (
        mapping(experiment.get("dataset")).get("sequence_length"),
        mapping(experiment.get("train_module")).get("max_sequence_length"),
    )
    return next((length for length in lengths if type(length) is int and length > 0), None)


def max_positions(experiment: Config) -> int:
    """The rope has no end, so this changes no output."""
    return sequence_length(experiment) or _USUAL_LENGTH


def hf_config(structure: Structure, experiment: Config, request: Request) -> dict[str, Any]:
    """Gives what the experiment records, in the keys of the family that is asked for or else the first that fits."""
    stated, found = request.stated("model_type"), {}
    for name in [stated] if stated else MODEL_TYPES:
        if (family := family_named(name)) is None:
            raise ReloomError(
                f"reloom has no table for {name!s:.80}, so it cannot read OLMo-core's names as that."
            )
        if losses := family.losses(structure):
            found[family.model_type] = losses
            continue
        config = family.config(structure)
        # What the run says of these is only a fallback: a model's own config knows its length and all its end tokens.
        tokenizer = {} if request.saved else tokenizer_of(experiment)
        config |= {key: tokenizer.get(key) for key in _IDS if tokenizer and request.stated(key) is None}
        return {
            key: value
            for key, value in config.items()
            if key not in ("vocab_size", "max_position_embeddings") or request.stated(key) is None
        }
    nearest = min(found, key=lambda name: ("the architecture" in found[name], len(found[name])))
    start = (
        f"The run's model is no {stated}" if stated else f"No family computes the run's model. In {nearest}"
    )
    raise ReloomError(f"{start}:{describe_losses(found[nearest])}")


def dataset_section(model: Model) -> dict[str, Any]:
    """OLMo-core's own generator and exporter look here for the tokenizer."""
    structure = model.described("olmo-core")
    ids = {key: next((n for n in listed(model.config.get(key)) if type(n) is int), None) for key in _IDS}
    section: dict[str, Any] = {"sequence_length": structure["max_positions"]}
    if ids["eos_token_id"] is not None:
        ids["pad_token_id"] = ids["eos_token_id"] if ids["pad_token_id"] is None else ids["pad_token_id"]
        section["tokenizer"] = _TOKENIZER.written(vocab_size=structure["vocab_size"], **ids)
    return section
