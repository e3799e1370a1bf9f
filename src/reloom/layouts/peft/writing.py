"""An adapter that stays unmerged: as a model whose tensors have peft's names, and as peft's files."""

from collections import Counter
from dataclasses import replace

from reloom.containers.safetensors import safetensors_parts
from reloom.containers.text import json_bytes
from reloom.errors import ReloomError
from reloom.layouts.base import Options, Written
from reloom.layouts.optimizers.trainer import trainer_files
from reloom.layouts.peft.engines import ENGINES, Engine
from reloom.layouts.peft.reading import ADAPTER_CONFIG, ADAPTER_FILES, PREFIX, adapter_from
from reloom.layouts.peft.serving import for_engine
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.ledger import Ledger
from reloom.model.lora import AdapterConfig, Lora
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.tensor.output import OutputFile


def unmerged(adapter: Lora, base: Model | None) -> Model:
    """It has the names that `save_pretrained` gives, and adapter_config.json for a config."""
    weights, origins = {}, {}
    for update in adapter.updates:
        for part, tensor in update.parts.items():
            ending = ".weight" if part in ("A", "B") else ""
            name = f"{PREFIX}{update.module}{'.base_layer' * update.depth}.lora_{part}{ending}"
            weights[name], origins[name] = tensor, update.origins or (update.names[part],)
    wrappers = Counter(update.module for update in adapter.updates)
    for given, (stored, tensor) in adapter.whole.items():
        module, _, last = given.rpartition(".")
        name = f"{PREFIX}{module}{'.base_layer' * wrappers[module]}.{last}" if module else PREFIX + last
        weights[name], origins[name] = tensor, (stored,)
    return Model(
        structure=None,
        weights=weights,
        origins=origins,
        config=adapter.config.keys,
        obstacle="it is an unmerged adapter.",
        base=base,
    )


def adapter_in(model: Model) -> Lora:
    """Undoes `unmerged`."""
    ledger = Ledger()
    ledger.add(model.weights)
    return adapter_from(ledger, AdapterConfig(model.config))


def _served(model: Model, engine: Engine, remarks: Remarks) -> Model:
    assert model.base
    served = unmerged(for_engine(adapter_in(model), model.base, engine, remarks), model.base)
    origins = {
        name: tuple(stored for own in names for stored in model.origins.get(own, ()))
        for name, names in served.origins.items()
    }
    return replace(model, weights=served.weights, config=served.config, origins=origins)


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    if options.for_ and model.training:
        raise ReloomError(f"--for {options.for_} is for serving, and takes no --optimizer.", code="usage")
    if options.for_:
        model = _served(model, ENGINES[options.for_], remarks)
    structure = model.base.structure if model.base else None
    if structure and structure.has(Mamba2) and any(".out_proj.lora_" in name for name in model.weights):
        raise ReloomError("peft loads no adapter on a Mamba layer's out_proj. Merge this one, with --to hf.")
    if model.config.get("target_parameters") and not options.for_:
        remarks.note(
            "Experts and routers are adapted as `target_parameters`, which needs transformers 5 and peft 0.19."
        )
    model, state = trainer_files(model, remarks) if model.training else (model, [])
    files = [
        *state,
        OutputFile(ADAPTER_FILES[0], safetensors_parts(model.weights, metadata={"format": "pt"})),
        OutputFile(ADAPTER_CONFIG, [json_bytes(model.config)], makes_loadable=True),
    ]
    return Written(model, files, {name: (name,) for name in model.weights})
