"""Reads the engine's folder, or a bare state dict, as DeepSpeed's BERT or under Hugging Face's names."""

from dataclasses import replace
from functools import partial

from reloom.errors import ReloomError, some
from reloom.families.hf_names import read_hf_names
from reloom.families.request import Request
from reloom.layouts.base import Adapter
from reloom.layouts.bert_config import recorded_config
from reloom.layouts.deepspeed.bert_reading import read_bert
from reloom.layouts.deepspeed.folders import bare_file, recognise_engine, root_of, tag_folder
from reloom.layouts.deepspeed.names import Layers, layers_in
from reloom.layouts.deepspeed.state import Engine, add_bare_file, add_engine_state
from reloom.layouts.optimizers.adapters import with_named_state
from reloom.layouts.optimizers.attaching import with_hf_state
from reloom.layouts.optimizers.live import muon_matrices
from reloom.layouts.optimizers.muon import is_by_head
from reloom.layouts.peft.in_saves import saved_adapter
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.storage.location import Location


def read(path: Location, request: Request, ledger: Ledger, layers: Layers | None = None) -> Model | Adapter:
    engine = Engine([])
    if recognise_engine(path):
        tag = tag_folder(path)
        folders = [tag, root_of(tag)]
        engine = add_engine_state(tag, request.optimizer, ledger)
    else:
        file = bare_file(path)
        folders = [file.parent]
        add_bare_file(file, ledger)
    found, state = layers_in(ledger.tensors), engine.training
    if layers and found != layers:
        instead = f"It is of the layout deepspeed-{found}." if found else f"It holds: {some(ledger.tensors)}."
        raise ReloomError(f"{path} is not a DeepSpeed BERT with {layers} layers. {instead}")
    if adapter := saved_adapter(request, ledger):
        resumed = partial(with_named_state, state=state, ledger=ledger) if state else None
        return replace(adapter, resumed=resumed)
    stored = dict(ledger.tensors)
    model = (partial(read_bert, found) if found else _with_hf_names)(folders, request, ledger)
    _require_tied(engine.valueless, model, ledger)
    if found or not state:
        return model
    model = with_hf_state(model, stored, state, model.config, ledger)
    assert model.training
    if is_by_head(model.training, engine.is_by_head, request, ledger.remarks):
        return replace(model, training=replace(model.training, matrices=muon_matrices(model, by_head=True)))
    return model


def _with_hf_names(folders: list[Location], request: Request, ledger: Ledger) -> Model:
    recorded = recorded_config(*folders)
    if not recorded and not request.stated("model_type"):
        raise ReloomError(
            f"{folders[-1] / 'config.json'} is missing, as DeepSpeed saves none. Name the model's config with --config."
        )
    if "model_type" not in recorded and "hidden_act" in recorded and not request.stated("model_type"):
        recorded["model_type"] = "bert"  # only BERT's config was ever written without one
    return read_hf_names(
        ledger, replace(request, saved={}).resolve(recorded, ledger.remarks), request.by_name
    )


def _require_tied(valueless: list[str], model: Model, ledger: Ledger) -> None:
    """Stage 3 once recorded neither tied nor frozen parameters. Only the config can vouch for the former."""
    tied: list[str] = []
    if model.family and model.structure and model.structure.tied:
        tied = [name for role in (WORDS, OUTPUT, OUTPUT_BIAS) for name in model.family.schema.spellings(role)]
    if lost := [name for name in valueless if name not in tied]:
        raise ReloomError(
            f"The checkpoint names {some(lost)}, but holds no values for them: no optimizer had them, or an old "
            "DeepSpeed saved them as tied or frozen. If they are tied to others, name them with --drop GLOB."
        )
    ledger.remarks.dropped |= dict.fromkeys(valueless, "not stored, and tied by the config")
