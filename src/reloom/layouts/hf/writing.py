"""Writes a model as `save_pretrained` would."""

from functools import partial

from reloom.containers.safetensors import safetensors_parts
from reloom.containers.text import json_bytes
from reloom.families.hf_names import hf_stored
from reloom.layouts.base import Options, Written
from reloom.layouts.optimizers.trainer import trainer_files
from reloom.layouts.shards import shard_files
from reloom.model.model import Model, common_dtype
from reloom.model.remarks import Remarks
from reloom.model.tokens import NO_TOKENIZER, lacks_tokenizer
from reloom.quant import SCHEME
from reloom.tensor.output import OutputFile

_NO_END = (
    "The source does not record its end-of-text token, so `generate` will not stop by itself. "
    "--config or --set eos_token_id=N settles it."
)


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    named = hf_stored(model)
    tensors = {name: tensor for name, (tensor, _) in named.items()}
    config = model.family.as_written(model.hf_config()) if model.family else model.hf_config()
    if dtype := common_dtype(model.quantised.plain if model.quantised else model.weights):
        config["dtype"] = config["torch_dtype"] = dtype.name  # transformers 5 and 4
    is_endless = config.get("eos_token_id", 0) is None and _generates_by_config(model)
    found = [
        *([NO_TOKENIZER] if lacks_tokenizer(model.tokens, config) else []),
        *([_NO_END] if is_endless else []),
    ]
    if found:
        remarks.note(" ".join(found))
    if model.quantised:
        config |= {SCHEME: model.quantised.recipe.scheme, **model.quantised.recipe.beside}
    parts = partial(safetensors_parts, metadata={"format": "pt"})
    files = shard_files("model.safetensors", tensors, options.max_shard_size, parts)
    if model.training:
        model, state = trainer_files(model, remarks)
        files += state
    files.append(OutputFile("config.json", [json_bytes(config)], makes_loadable=True))
    return Written(model, files, {name: roles for name, (_, roles) in named.items()})


def _generates_by_config(model: Model) -> bool:
    structure = model.structure
    is_language_model = structure is not None and structure.kind == "decoder" and "lm_head" in structure.parts
    return is_language_model and "generation_config.json" not in model.companions
