"""Reads one of torchtitan's `step-N` folders."""

import re
from dataclasses import replace

from reloom.containers.dcp import METADATA
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.placing import take_tensors, with_stored_parts
from reloom.families.request import Request
from reloom.layouts.dcp import folders
from reloom.layouts.dcp.keys import read_keys
from reloom.layouts.dcp.optimizer import training_in, under_keys
from reloom.layouts.dcp.reading import unnest
from reloom.layouts.nearby_config import config_near
from reloom.layouts.optimizers.attaching import with_state
from reloom.layouts.torchtitan.names import (
    FUSED_QKV,
    RELEASES,
    UNRECORDED_ROPE,
    Release,
    release_of,
    reordered,
    require_known,
    without_pair_axis,
)
from reloom.layouts.torchtitan.optimizer import with_stated_matrices
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.structure import Structure
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.weaving import unweave

# Of transformers models, ModernBERT has the first name within `embeddings`, and InternLM2 has both.
_MARKS = re.compile(rb"(?<!embeddings\.)tok_embeddings\.weight|\.attention\.wo\.weight")
_OF_INTERNLM = re.compile(rb"\.attention\.wqkv\.")


def recognise(path: Location) -> Location | None:
    root = folders.recognise(path)
    is_marked = root and METADATA in root.names() and folders.has_keys(root, _MARKS)
    return root if root and is_marked and not folders.has_keys(root, _OF_INTERNLM) else None


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    folder = folders.weights_folder(path)
    dcp = read_keys(folder, request, ledger)
    ledger.remarks.facts["release"] = release = release_of(ledger.tensors)
    stored, config = dict(ledger.tensors), config_near([folder, folder.parent], request, ledger)
    model = _model(ledger, config, RELEASES[release])
    if not request.saved:
        _judge_settings(model, request, ledger.remarks)
    if not request.optimizer:
        return model
    state = training_in(dcp, folder)
    if RELEASES[release].trained:
        state = _with_qkv_apart(state, model.described("torchtitan"))
    state = under_keys(state, dcp.tensors, folder)
    model = with_state(model, stored, state, lambda twin: _model(twin, config, RELEASES[release]), ledger)
    return with_stated_matrices(model, RELEASES[release], dcp, request, ledger.remarks)


def _judge_settings(model: Model, request: Request, remarks: Remarks) -> None:
    is_stated = request.overrides.keys() & {"rope_scaling", "rope_parameters"}
    if model.config["model_type"] == "llama" and not (
        is_stated or model.described("torchtitan")["rope_scaling"]
    ):
        remarks.differ(
            UNRECORDED_ROPE,
            "torchtitan's own Llama flavours scale their rope as Llama 3.1 does, and the config does not. "
            "Give the run's scaling with --set rope_scaling=JSON, or --set rope_scaling=null if it had none.",
        )
    else:
        remarks.note(
            "torchtitan records no settings, so the rope, norm epsilon and routing are the config's."
        )


def _with_qkv_apart(state: Training, structure: Structure) -> Training:
    """0.3 trains one fused projection, and takes it apart only for the weights that it saves."""
    groups, size = structure["kv_heads"], structure["head_size"]
    rows = [structure["heads"] * size, groups * size, groups * size]

    def names(name: str) -> list[str]:
        return [name.replace(".wqkv.", f".w{part}.") for part in "qkv"] if FUSED_QKV in name else [name]

    def parts(name: str, tensor: Tensor) -> list[Tensor]:
        if FUSED_QKV in name and tensor.shape[:1] != (sum(rows),):
            raise ReloomError(f"The optimizer's state for {name} does not have the {sum(rows):,} rows of it.")
        return unweave(tensor, rows, groups) if FUSED_QKV in name else [tensor]

    moments = {
        kind: {
            new: part for old, t in of.items() for new, part in zip(names(old), parts(old, t), strict=True)
        }
        for kind, of in state.moments.items()
    }
    return replace(state.taken({new: old for old in state.members for new in names(old)}), moments=moments)


def _model(ledger: Ledger, config: Config, release: Release) -> Model:
    unnest(ledger)
    ledger.tensors |= {name: without_pair_axis(name, tensor) for name, tensor in ledger.tensors.items()}
    require_known(model_type := config.get("model_type"))
    family, schema = FAMILIES[str(model_type)], release.schema(model_type)
    structure = with_stored_parts(family.structure(config).changed(prediction_layers=0), ledger, schema)
    require_known(model_type, structure)
    model = take_tensors(ledger, schema.bind(structure, "torchtitan"), structure)
    biases = (f"layers.{layer}.{release.expert_bias}" for layer in range(structure["layers"]))
    for name in filter(ledger.__contains__, biases):
        if any(block.any() for block in ledger.tensors[name].blocks()):
            raise ReloomError(
                f"{name} steers which experts run, and a {model_type} has no place for it. "
                "--drop '*.expert_bias*' gives a model that routes without it."
            )
        ledger.drop(name, "all zeros")
    weights = reordered(model.weights, structure, model_type, into_pairs=False)
    return replace(model, weights=weights, family=family, config=config)
