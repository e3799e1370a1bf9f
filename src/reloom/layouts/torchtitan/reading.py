"""Reads one of torchtitan's `step-N` folders."""

import re
from dataclasses import replace

from reloom.containers.dcp import METADATA
from reloom.errors import ReloomError, some
from reloom.families import FAMILIES
from reloom.families.placing import take_tensors, with_stored_parts
from reloom.families.settings import Settings
from reloom.layouts.dcp import folders
from reloom.layouts.dcp.keys import read_keys, training_in, under_keys
from reloom.layouts.dcp.reading import config_near, unnest
from reloom.layouts.optimizers.attaching import with_state
from reloom.layouts.torchtitan.names import EXPERT_BIAS, SCHEMA, reordered, require_known
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location

_MARKS = re.compile(rb"tok_embeddings\.weight|\.attention_norm\.weight|\.attention\.wo\.weight")
_NEWER = re.compile(r"qkv_linear|lm_head\.|routed_experts|\.w13\b|_EFD|inner_attention")


def recognise(path: Location) -> Location | None:
    root = folders.recognise(path)
    return root if root and METADATA in root.names() and folders.has_keys(root, _MARKS) else None


def read(path: Location, settings: Settings, ledger: Ledger) -> Model:
    folder = folders.weights_folder(path)
    dcp = read_keys(folder, ledger)
    if newer := list(filter(_NEWER.search, ledger.tensors)):
        raise ReloomError(
            f"{folder} has the names of torchtitan 0.3 or later, such as {some(newer, 1)}, and reloom reads those "
            "of 0.2. Export it with torchtitan's convert_to_hf.py."
        )
    stored, config = dict(ledger.tensors), config_near([folder, folder.parent], settings, ledger)
    model = _model(ledger, config)
    if not settings.saved:
        ledger.warnings.append(
            "torchtitan records no settings, and only the sizes can be checked. The config must have the run's "
            "rope, norm epsilon and routing."
        )
    if not ledger.optimizer:
        return model
    state = under_keys(training_in(dcp, folder), dcp.tensors, folder)
    return with_state(model, stored, state, lambda twin: _model(twin, config), ledger)


def _model(ledger: Ledger, config: Config) -> Model:
    unnest(ledger)
    require_known(model_type := config.get("model_type"))
    family = FAMILIES[str(model_type)]
    structure = with_stored_parts(family.structure(config).changed(prediction_layers=0), ledger, SCHEMA)
    require_known(model_type, structure)
    model = take_tensors(ledger, SCHEMA.bind(structure, "torchtitan"), structure)
    for name in filter(ledger.__contains__, map(EXPERT_BIAS.format, range(structure["layers"]))):
        if any(block.any() for block in ledger.tensors[name].blocks()):
            raise ReloomError(
                f"{name} steers which experts run, and a {model_type} has no place for it. "
                "--drop '*.expert_bias' gives a model that routes without it."
            )
        ledger.drop(name, "all zeros")
    weights = reordered(model.weights, structure, model_type, into_pairs=False)
    return replace(model, weights=weights, family=family, config=config)
