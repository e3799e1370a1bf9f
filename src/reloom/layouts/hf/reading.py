"""Finds and reads the weights and config of a Hugging Face checkpoint."""

import re
from dataclasses import replace
from functools import partial

from reloom.containers.safetensors import is_safetensors
from reloom.containers.text import read_json
from reloom.containers.torch_file import is_torch_file
from reloom.errors import ReloomError, some
from reloom.families.hf_names import read_hf_names
from reloom.families.name_checks import has_reference_names, reference_refusal
from reloom.families.own_names import placement_of
from reloom.families.request import Request
from reloom.layouts import automodel
from reloom.layouts.base import Adapter
from reloom.layouts.optimizers.one_file import with_saved_state
from reloom.layouts.peft.in_saves import saved_adapter
from reloom.layouts.shards import INDEX, lack_refusal, read_shards, unlisted_refusal
from reloom.layouts.weight_files import read_weights_file
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.tokens import mapping
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

# In transformers' order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    f"model.safetensors{INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX}",
)
_SHARD = re.compile(r"(.+?)-\d+-of-\d+(\.\w+)")
_CANDIDATE = re.compile(
    r"(model|pytorch_model)([.-].*)?\.(safetensors|bin)(\.index.*\.json)?|.*\.safetensors"
)


def recognise(path: Location) -> Location | None:
    if path.is_file() and (is_safetensors(path) or is_torch_file(path) or path.name.endswith(INDEX)):
        return path.parent
    folder = _folder(path)
    return folder if any(map(_CANDIDATE.fullmatch, folder.names())) else None


def _folder(path: Location) -> Location:
    """Automodel's export is read where the save's own shards have been deleted."""
    if (save := automodel.save_at(path)) and automodel.CONSOLIDATED in (save / automodel.MODEL).names():
        return save / automodel.MODEL / automodel.CONSOLIDATED
    return path.parent if path.name == "config.json" else path


def read(path: Location, request: Request, ledger: Ledger) -> Model | Adapter:
    automodel.require_finished(path)
    weights = _weights(_folder(path), ledger)
    read_file = partial(read_weights_file, ledger=ledger, resumes=request.optimizer)
    lacking: dict[str, Location] = {}
    unlisted: dict[str, Location] = {}
    ledger.add(
        read_shards(weights, read_file, lacking, unlisted)
        if weights.name.endswith(".json")
        else read_file(weights)
    )
    ledger.remarks.facts["weights"] = weights.name
    if not ledger.tensors:
        raise ReloomError(f"{weights} holds no tensors.")
    if adapter := saved_adapter(request, ledger):
        return replace(
            adapter, resumed=partial(with_saved_state, weights=weights, request=request, ledger=ledger)
        )
    model = _read_model(weights, lacking, request, ledger)
    if strays := {name: file for name, file in unlisted.items() if name in ledger}:
        raise unlisted_refusal(weights, strays)
    return with_saved_state(model, weights, request, ledger) if request.optimizer else model


def _read_model(weights: Location, lacking: dict[str, Location], request: Request, ledger: Ledger) -> Model:
    config_file = weights.parent / "config.json"
    if not config_file.is_file() and not request.stated("model_type"):
        if has_reference_names(ledger):
            raise reference_refusal()
        raise ReloomError(f"{config_file} is missing. Name the model's config with --config.")
    recorded = read_json(config_file) if config_file.is_file() else {}
    if recorded:  # complete in itself: a key that its owner removed must not come back from reloom.json
        request = replace(request, saved={})
    # ModelOpt may state its scheme only there.
    if (own := weights.parent / "hf_quant_config.json").is_file():
        recorded.setdefault(
            "quantization_config", {"quant_method": "modelopt", **mapping(read_json(own).get("quantization"))}
        )
    config = request.resolve(recorded, ledger.remarks)
    if not (lacking := {name: file for name, file in lacking.items() if ledger.admits(name)}):
        return read_hf_names(ledger, config, request.by_name)
    try:
        model = read_hf_names(ledger, config, request.by_name)
    except ReloomError as refusal:
        raise lack_refusal(weights, lacking, f"\n{refusal}") from None
    if model.structure is None and not placement_of(model):  # Its own code may need them.
        raise lack_refusal(weights, lacking, " If the model does not need them, name them with --drop GLOB.")
    ledger.remarks.dropped |= dict.fromkeys(lacking, f"listed in {weights.name}, but in no shard")
    ledger.remarks.note(
        f"{weights.name} lists {some(lacking)}, which no shard has. The model is whole without them."
    )
    return model


def stored_tensors(folder: Location) -> dict[str, Tensor]:
    ledger = Ledger()
    weights, read_file = _weights(folder, ledger), partial(read_weights_file, ledger=ledger)
    return read_shards(weights, read_file, {}, {}) if weights.name.endswith(".json") else read_file(weights)


def _weights(path: Location, ledger: Ledger) -> Location:
    if not path.is_dir():
        shard = _SHARD.fullmatch(path.name)
        return _index_of(path.parent, shard) if shard else path
    usual = [name for name in WEIGHT_FILES if name in path.names()]
    if len(usual) > 1:
        ledger.remarks.facts["not read"] = usual[1:]
    if usual[:2] == list(WEIGHT_FILES[:2]):
        ledger.remarks.note(f"{path} has {usual[0]} and also shards. As in transformers, the former is read.")
    candidates = usual[:1] or list(filter(_CANDIDATE.fullmatch, path.names()))
    if shard := next(filter(None, map(_SHARD.fullmatch, candidates)), None):
        return _index_of(path, shard)
    if len(candidates) != 1:
        raise ReloomError(
            f"{path} has no {WEIGHT_FILES[0]}. Name the file to read: {some(candidates) or 'none fits'}."
        )
    return path / candidates[0]


def _index_of(folder: Location, shard: re.Match[str]) -> Location:
    index = folder / f"{shard[1]}{shard[2]}{INDEX}"
    if not index.is_file():
        raise ReloomError(f"{index} is missing, and {shard[0]} is only one shard of the model.")
    return index
