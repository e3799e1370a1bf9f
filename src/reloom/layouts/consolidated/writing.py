"""Writes the files that Meta's or Mistral's own code loads."""

from dataclasses import replace
from functools import partial
from typing import Any

from reloom.containers.safetensors import safetensors_parts
from reloom.containers.text import json_bytes
from reloom.containers.torch_file import torch_file_parts
from reloom.errors import ReloomError, some
from reloom.families import FAMILIES
from reloom.layouts.base import Options, Written
from reloom.layouts.consolidated import MODEL_TYPES, meta_params, mistral_params
from reloom.layouts.consolidated.folders import PARAMS, SAFETENSORS, rank_file
from reloom.layouts.consolidated.names import HEAD, SCHEMA, reordered
from reloom.layouts.consolidated.ranks import cut
from reloom.layouts.consolidated.settings import stated_config
from reloom.layouts.consolidated.tokenizer import native_file
from reloom.layouts.shards import shard_files
from reloom.model.differences import describe_losses, differences, same
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.roles import WORDS
from reloom.model.rope import effective_scaling
from reloom.model.structure import Structure
from reloom.tensor.output import OutputFile

FIXED_ROPE = Difference(
    "fixed-rope",
    "Meta's params.json only turns the rope's scaling on, and Meta's code then scales otherwise than the model does.",
    "Accept it if the code that loads the files has the model's factor, as Llama 3.2's needs 32.",
)


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    structure, model_type = model.described("consolidated"), model.family and model.family.model_type
    if model_type not in MODEL_TYPES:
        raise ReloomError(f"The consolidated layout holds {', '.join(MODEL_TYPES)}, not {model_type}.")
    if structure.parts != {"lm_head"}:
        raise ReloomError("Meta's and Mistral's models have an LM head and no other, unlike the source.")
    if structure.other and model_type != "mistral":  # Only there does transformers obey layer_types.
        raise ReloomError(
            f"params.json has no counterpart for the {some(structure.other)} of a {model_type}."
        )
    loader = remarks.facts["for"] = options.for_ or ("llama3" if model_type == "llama" else "mistral")
    is_mistrals, count = loader == "mistral", options.tp or 1
    if count > 1 if is_mistrals else options.max_shard_size:
        raise ReloomError(
            "Meta's files are divided by --tp, and Mistral's by --max-shard-size.", code="usage"
        )
    params = (
        mistral_params.params_for(structure)
        if is_mistrals
        else meta_params.params_for(structure, loader == "llama2")
    )
    model = replace(model, structure=_as_read_back(structure, params, loader, remarks))
    bindings, weights = (
        SCHEMA.bind(structure, "consolidated"),
        reordered(model.weights, structure, into_pairs=True),
    )
    tensors = {binding.name: binding.pack(weights) for binding in bindings}
    if structure.tied:  # Neither firm's own code ties it.
        tensors[HEAD] = weights[WORDS]
    if is_mistrals:
        size = options.max_shard_size or sum(tensor.nbytes for tensor in tensors.values())
        files = shard_files(SAFETENSORS, tensors, size, partial(safetensors_parts, metadata={"format": "pt"}))
    else:
        shares = cut(tensors, structure, count, embedding_axis=int(loader == "llama2"))
        files = [OutputFile(rank_file(rank), torch_file_parts(share)) for rank, share in enumerate(shares)]
        params["n_kv_heads"], remarks.facts["tp"] = max(structure["kv_heads"], count), count
    if "yarn" in params:
        remarks.note("Load this model with vLLM: mistral-inference 1.6 passes over the yarn of params.json.")
    if not native_file(model.tokens):
        remarks.note(
            "Meta's and Mistral's code needs a tokenizer.model or a tekken.json, and the source has none."
        )
    files.append(OutputFile(PARAMS, [json_bytes(params)], makes_loadable=True))
    return Written(model, files, {binding.name: binding.roles for binding in bindings})


def _as_read_back(structure: Structure, params: dict[str, Any], loader: str, remarks: Remarks) -> Structure:
    """Refuses a model whose settings `params` does not give back."""
    scaling = structure["rope_scaling"]
    text = {
        "rope_theta": meta_params.FIRST_THETA,
        "tie_word_embeddings": structure.tied,
        "rope_scaling": scaling,
    }
    config = mistral_params.with_tower(text | stated_config(params), params)
    nearest = FAMILIES[config["model_type"]].structure(config)
    if params.get("use_scaled_rope") and not same(effective_scaling(scaling), meta_params.SCALING):
        remarks.differ(
            FIXED_ROPE, f"The model's rope_scaling is {scaling}, but Meta's code has {meta_params.SCALING}."
        )
    if "yarn" in params and same(_rotation(structure), _rotation(nearest)):
        structure = structure.changed(rope_scaling=nearest["rope_scaling"])
    if len(set(structure.other.get("layer_types") or ())) == 1 and loader == "mistral":
        structure = structure.changed(window=nearest["window"], other={})
    if losses := differences(structure, nearest):
        hint = (
            "" if loader == "mistral" else "\n--for mistral has a size of heads, windows, YaRN and experts."
        )
        raise ReloomError(
            f"The params.json of {loader} cannot express this model:{describe_losses(losses)}{hint}"
        )
    return structure


def _rotation(structure: Structure) -> dict[str, Any]:
    """Outside latent attention, `mscale_all_dim` acts only through the attention factor."""
    return {**(effective_scaling(structure["rope_scaling"]) or {}), "mscale_all_dim": None}
