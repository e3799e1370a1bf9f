"""Reads one of OLMo-core's `stepN` folders, or a bare `model_and_optim`."""

from dataclasses import replace
from functools import partial

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.families.placing import take_tensors, with_stored_parts
from reloom.families.plugins import family_named
from reloom.families.request import Request
from reloom.families.vocabulary import held_to_tokens
from reloom.layouts.dcp.keys import read_keys
from reloom.layouts.dcp.reading import unnest
from reloom.layouts.olmo_core import experiment as experiments
from reloom.layouts.olmo_core import folders, names
from reloom.layouts.olmo_core.model_reading import described
from reloom.layouts.olmo_core.model_writing import model_config
from reloom.layouts.olmo_core.optimizer import training_of
from reloom.layouts.optimizers.attaching import with_state
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.structure import Structure
from reloom.model.training import TRAINING_SETTING
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

EXPERT_CAPACITY = Difference(
    "expert-capacity",
    "OLMo-core's experts had a capacity and dropped the tokens past it, and the output's drop none.",
    "Accept it: the two compute the same for every token that found room.",
)

_USUAL_MULTIPLE = 128  # to which OLMo-core pads a vocabulary


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    folder = folders.weights_folder(path)
    top, dcp = folders.top_of(folder), read_keys(folder, request, ledger)
    if experiments.is_experiment(request.given):
        own, request = request.given, replace(request, given={})
    else:
        own = read_json(top / folders.CONFIG) if (top / folders.CONFIG).is_file() else {}
    experiment = own if experiments.is_experiment(own) else {}
    stored = dict(ledger.tensors)
    if experiment:
        found = described(experiment["model"], experiments.max_positions(experiment))
        recorded, has_capacity = (
            experiments.hf_config(found.structure, experiment, request),
            found.has_capacity,
        )
        config = request.resolve(recorded, ledger.remarks)
    elif "model_type" in own or request.stated("model_type"):
        config = request.resolve(own if "model_type" in own else {}, ledger.remarks)
        has_capacity = _has_capacity(stored, _structure(config))
        ledger.remarks.note("The save has no config of its experiment, so only the sizes could be checked.")
    else:
        raise ReloomError(
            f"{top / folders.CONFIG} is missing or describes no model. Name the experiment's config, or the model's "
            "in Hugging Face's keys, with --config."
        )
    if has_capacity:
        ledger.remarks.differ(
            EXPERT_CAPACITY,
            "The run's experts dropped the tokens past their capacity, and the output's drop none.",
        )
    words = next((t for name, t in stored.items() if f".{name}".endswith(f".{names.EMBEDDING}")), None)
    if words is not None and words.shape:
        config["vocab_size"] = _vocabulary_size(words, config, experiment, request, ledger.remarks)
    as_model = partial(_model, config=config, has_capacity=has_capacity)
    model = as_model(ledger)
    if not experiment:  # It refuses a config whose model OLMo-core cannot have run.
        model_config(model.described("olmo-core"))
    if not request.optimizer:
        return model
    return with_state(model, stored, training_of(dcp, folder, experiment, ledger.remarks), as_model, ledger)


def _structure(config: Config) -> Structure:
    if (family := family_named(config.get("model_type"))) is None:
        raise ReloomError(
            f"reloom has no table for {config.get('model_type')!s:.80}, so it cannot read OLMo-core's names as that."
        )
    return family.structure(config).changed(prediction_layers=0)


def _has_capacity(stored: dict[str, Tensor], structure: Structure) -> bool:
    """Without the experiment's config, only the shapes tell the two kinds of experts apart."""
    first = next((tensor for name, tensor in stored.items() if name.endswith(names.FIRST_OF_EXPERTS)), None)
    if first is not None and structure["expert_size"] == structure["hidden_size"]:
        raise ReloomError(
            "The experts' matrices are square, so only the experiment's config says which way round they lie. "
            "Name it with --config."
        )
    return first is not None and first.shape[-1:] == (structure["expert_size"],)


def _vocabulary_size(
    words: Tensor, config: Config, experiment: Config, request: Request, remarks: Remarks
) -> int:
    rows, size = words.shape[0], setting(config, "vocab_size", int, words.shape[0])
    is_set = "vocab_size" in request.overrides
    if experiment and (built := experiment["model"]["vocab_size"]) != rows:
        raise ReloomError(f"{names.EMBEDDING} has {rows:,} rows, but the experiment's model has {built:,}.")
    if request.optimizer:  # OLMo-core does not mask the padding, so every row has a share in the loss.
        if is_set and size < rows:
            remarks.differ(
                TRAINING_SETTING, f"The run's loss is over {rows:,} rows, and --set cuts them to {size:,}."
            )
        return size if is_set or size > rows else rows
    if not is_set and (recorded := setting(experiments.tokenizer_of(experiment), "vocab_size", int, 0)):
        # A config may be that of the run's base, from before tokens were added.
        size = min(rows, recorded if request.stated("vocab_size") is None else max(size, recorded))
    elif not is_set and "vocab_size" in request.given and rows - size >= _USUAL_MULTIPLE:
        remarks.note(
            f"--config has {size:,} tokens, but the run's {rows:,} rows are more than its usual padding explains. "
            "All are kept; --set vocab_size=N trims them."
        )
        size = rows
    return held_to_tokens(size, words, config, request, remarks)


def _model(ledger: Ledger, config: Config, has_capacity: bool) -> Model:
    unnest(ledger)
    structure, is_fused = _structure(config), any(name.endswith(names.FUSED_QKV) for name in ledger.tensors)
    schema = names.schema(structure, is_fused=is_fused, has_capacity=has_capacity)
    ledger.tensors |= {
        n: names.with_expert_axis(n, t, structure["experts"]) for n, t in ledger.tensors.items()
    }
    structure = with_stored_parts(structure, ledger, schema)
    bindings = schema.bind(structure, "olmo-core")
    model = take_tensors(ledger, bindings, structure, padded_vocabulary=True)
    return replace(model, family=family_named(config["model_type"]), config=config)
