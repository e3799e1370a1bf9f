"""Writes a model as `save_pretrained` would."""

from functools import partial
from typing import Any

from reloom.containers.safetensors import safetensors_parts
from reloom.containers.text import json_bytes
from reloom.errors import ReloomError
from reloom.families.hf_names import fit_to_class, hf_named
from reloom.layouts.base import Options, Written
from reloom.layouts.hf.quantising import as_read_back, quantised
from reloom.layouts.hf.recipes import Recipe, recipe_like, usual_recipe
from reloom.layouts.optimizers.trainer import trainer_files
from reloom.layouts.shards import shard_files
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    model = fit_to_class(model, remarks)
    named = hf_named(model)
    tensors = {name: tensor for name, (tensor, _) in named.items()}
    config = _with_older_rope_keys(model)
    if dtype := model.dtype:
        config["dtype"] = config["torch_dtype"] = dtype.name  # transformers 5 and 4
    if config.get("eos_token_id", 0) is None and _generates_by_config(model):
        remarks.warnings.append(
            "The source does not record its end-of-text token, so `generate` will not stop by itself. "
            "--config or --set eos_token_id=N settles it."
        )
    roles = {name: roles for name, (_, roles) in named.items()}
    if recipe := recipe_for(options, tensors, config):
        if model.training:
            raise ReloomError(
                "A run cannot resume from quantised weights. Leave out --optimizer.", code="usage"
            )
        results = quantised(tensors, recipe, remarks)
        model = as_read_back(
            model, tensors | {name: result.values for name, result in results.items()}, config
        )
        pieces = {name: results[name].stored if name in results else {"": t} for name, t in tensors.items()}
        tensors = {recipe.stored_name(name, end): t for name in pieces for end, t in pieces[name].items()}
        roles = {recipe.stored_name(name, end): roles[name] for name in pieces for end in pieces[name]}
        config = recipe.described(config)
    parts = partial(safetensors_parts, metadata={"format": "pt"})
    files = shard_files("model.safetensors", tensors, options.max_shard_size, parts)
    if model.training:
        model, state = trainer_files(model, remarks)
        files += state
    files.append(OutputFile("config.json", [json_bytes(config)], makes_loadable=True))
    return Written(model, files, roles)


def recipe_for(options: Options, tensors: dict[str, Tensor], config: dict[str, Any]) -> Recipe | None:
    if options.like is None:
        return usual_recipe(options.quantize, tensors, config) if options.quantize else None
    recipe = recipe_like(options.like, tensors)
    if options.quantize not in (None, method := recipe.config["quant_method"]):
        raise ReloomError(
            f"--quantize is {options.quantize}, but --like names a model in {method}.", code="usage"
        )
    return recipe


def _with_older_rope_keys(model: Model) -> dict[str, Any]:
    """DeepSeek's code and serving engines find YaRN under `type`. Phi-3 of transformers 4 allows no other key."""
    config = model.hf_config()
    match config.get("rope_scaling") if model.family else None:
        case {"rope_type": "yarn"}:
            config["rope_scaling"] = {**config["rope_scaling"], "type": "yarn"}
        case {"rope_type": "longrope" | "su" as kind, **rest} if config["model_type"] == "phi3":
            length = "original_max_position_embeddings"
            if length in rest:
                config.setdefault(length, rest.pop(length))
            config["rope_scaling"] = {**rest, "type": kind}
    return config


def _generates_by_config(model: Model) -> bool:
    structure = model.structure
    is_language_model = structure is not None and structure.kind == "decoder" and "lm_head" in structure.parts
    return is_language_model and "generation_config.json" not in model.companions
