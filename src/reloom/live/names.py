"""A checkpoint's tensors under the names that a live module has for them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from reloom.errors import ReloomError
from reloom.families.live_names import unwrapped
from reloom.families.placing import Packed
from reloom.families.plugins import family_named
from reloom.layouts.bert_config import GELUS
from reloom.layouts.deepspeed import names as deepspeed
from reloom.layouts.deepspeed.arithmetic import as_deepspeed_bert
from reloom.model.differences import describe_losses, differences
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, VOCABULARY_ROLES, WORDS
from reloom.model.rope import with_flat_rope
from reloom.model.schema import Schema
from reloom.model.structure import Structure
from reloom.tensor.boxes import Shape


def for_module(
    module: nn.Module, shapes: Mapping[str, Shape], model: Model, remarks: Remarks
) -> tuple[Packed, str]:
    """Gives what `model` has for each of the unwrapped names in `shapes`, and the prefix of the module's base model."""
    if layers := deepspeed.layers_in(shapes):
        return _for_deepspeed(module, shapes, model, layers, remarks)
    for path, inner in module.named_modules():
        if isinstance(inner, PreTrainedModel):
            return _for_transformers(inner, unwrapped(f"{path}." if path else ""), shapes, model, remarks)
    raise ReloomError(
        f"{type(module).__name__} neither is nor holds a DeepSpeed BERT or a transformers model."
    )


def _for_deepspeed(
    module: nn.Module, shapes: Mapping[str, Shape], model: Model, layers: deepspeed.Layers, remarks: Remarks
) -> tuple[Packed, str]:
    mark = deepspeed.MARKS[layers]
    base = next(name for name in shapes if name.endswith(mark)).removesuffix(mark)
    model = as_deepspeed_bert(recentred(model, ()), layers, remarks)
    structure = model.described("deepspeed")
    layer = next(
        inner for path, inner in module.named_modules() if unwrapped(path) == f"{base}encoder.layer.0"
    )
    found: dict[str, Any] = {"norm_place": deepspeed.norm_place_in(shapes)}
    found["layers"] = sum(
        name.startswith(base) and name.endswith(mark.partition(".0.")[2]) for name in shapes
    )
    for inner in layer.modules():  # the settings that no shape shows
        config = getattr(inner, "config", None)
        if heads := getattr(inner, "num_attention_heads", None) or getattr(config, "heads", None):
            found["heads"] = found["kv_heads"] = heads
        if hasattr(config, "pre_layer_norm"):
            found["norm_place"] = "pre" if config.pre_layer_norm else "post"  # type: ignore[union-attr]
    _require_same(structure, structure.changed(**found), remarks)

    rows = max(structure["vocab_size"], *shapes.get(f"{base}embeddings.word_embeddings.weight", (0,))[:1])
    padded = {role: t.pad_rows(rows) if role in VOCABULARY_ROLES else t for role, t in model.weights.items()}
    offered = _by_any_spelling(
        replace(model, weights=padded), deepspeed.schema(layers, structure["norm_place"])
    )
    usual = _usual_names(shapes, re.sub(r"[^.]+\.$", "", base), base, deepspeed.PREFIX)
    return {name: offered[key] for name, key in usual.items() if key in offered}, base


def _for_transformers(
    live: PreTrainedModel, top: str, shapes: Mapping[str, Shape], model: Model, remarks: Remarks
) -> tuple[Packed, str]:
    prefix, family = f"{live.base_model_prefix}.", family_named(live.config.model_type)
    base = top if live.base_model is live else top + prefix
    if model.structure is None or family is None:
        if live.config.model_type != model.config.get("model_type"):
            raise ReloomError(
                f"The module is of the model type {live.config.model_type}, "
                f"but the checkpoint of {model.config.get('model_type')}."
            )
        offered: Packed = {name: (tensor, (name,)) for name, tensor in model.tensors.items()}
        if not any(name.startswith(prefix) for name in offered):
            offered |= {prefix + name: entry for name, entry in offered.items()}
    else:
        structure, prefix = model.structure, family.prefix
        found = family.structure(with_flat_rope(live.config.to_dict()))
        heads = ("parts", "labels", "tied", "prediction_layers")  # which either side may lack
        _require_same(structure, found.changed(**{name: structure[name] for name in heads}), remarks)
        centred = family.centred_roles(structure)
        offered = _by_any_spelling(recentred(model, centred), family.live_schema)
    usual = _usual_names(shapes, top, base, prefix)
    return {name: offered[key] for name, key in usual.items() if key in offered}, base


def _require_same(stored: Structure, live: Structure, remarks: Remarks) -> None:
    losses = differences(stored, live)
    if "activation" in losses and set(losses["activation"]) <= GELUS.keys():
        own, computed = losses.pop("activation")
        remarks.note(
            f"The checkpoint has the {GELUS[own]} GELU, but the module computes the "
            f"{GELUS[computed]} form, which is within bfloat16's rounding of it."
        )
    if losses:
        raise ReloomError(
            f"The module computes another model than the checkpoint's:{describe_losses(losses)}\n"
            "If that is meant, give the module's settings with set=."
        )


def _usual_names(shapes: Mapping[str, Shape], top: str, base: str, prefix: str) -> dict[str, str]:
    """Gives each name as it would be with no wrapper around the model, and with its base model under `prefix`."""
    return {
        name: prefix + name.removeprefix(base) if name.startswith(base) else name.removeprefix(top)
        for name in shapes
        if name.startswith(top)
    }


def _by_any_spelling(model: Model, schema: Schema) -> Packed:
    structure = model.described("module")
    parts = frozenset(p for p in structure.parts if p == "lm_head" or schema.spellings(f"{p}.weight"))
    offered: Packed = {}
    for binding in schema.bind(structure.changed(parts=parts), "module's"):
        offered |= dict.fromkeys(binding.spellings, (binding.pack(model.weights), tuple(binding.roles)))
    if structure.tied and "lm_head" in parts:
        offered |= dict.fromkeys(schema.spellings(OUTPUT), (model.weights[WORDS], (WORDS,)))
    return offered
