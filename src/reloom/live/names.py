"""A checkpoint's tensors under the names that a live module has for them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.placing import Packed
from reloom.layouts.bert_config import GELUS
from reloom.layouts.deepspeed import names as deepspeed
from reloom.layouts.deepspeed.arithmetic import as_deepspeed_bert
from reloom.model.architecture import Architecture, describe_losses
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, VOCABULARY_ROLES, WORDS
from reloom.model.rope import with_flat_rope
from reloom.model.schema import Schema
from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import concat, stack

_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_EXPERTS = re.compile(r".*layers\.(\d+)\.mlp\.experts\.(gate_up_proj|down_proj)")


def unwrapped(name: str) -> str:
    """Without what compiling and activation checkpointing put into a name."""
    return _WRAPPER.sub("", name)


def for_module(
    module: nn.Module, shapes: Mapping[str, Shape], model: Model, remarks: Remarks
) -> tuple[Packed, str]:
    """What `model` has for each of the unwrapped names in `shapes`, and the prefix of the module's base model."""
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
    model = as_deepspeed_bert(model, layers, remarks)
    arch = model.described("deepspeed")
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
            found["heads"] = heads
        if hasattr(config, "pre_layer_norm"):
            found["norm_place"] = "pre" if config.pre_layer_norm else "post"  # type: ignore[union-attr]
    _require_same(arch, replace(arch, **found), remarks)

    rows = max(arch.vocab_size, *shapes.get(f"{base}embeddings.word_embeddings.weight", (0,))[:1])
    padded = {role: t.pad_rows(rows) if role in VOCABULARY_ROLES else t for role, t in model.tensors.items()}
    offered = _by_any_spelling(replace(model, tensors=padded), deepspeed.schema(layers, arch.norm_place))
    usual = _usual_names(shapes, re.sub(r"[^.]+\.$", "", base), base, deepspeed.PREFIX)
    return {name: offered[key] for name, key in usual.items() if key in offered}, base


def _for_transformers(
    live: PreTrainedModel, top: str, shapes: Mapping[str, Shape], model: Model, remarks: Remarks
) -> tuple[Packed, str]:
    prefix, family = f"{live.base_model_prefix}.", FAMILIES.get(live.config.model_type)
    base = top if live.base_model is live else top + prefix
    if model.architecture is None or family is None:
        if live.config.model_type != model.config.get("model_type"):
            raise ReloomError(
                f"The module is of the model type {live.config.model_type}, "
                f"but the checkpoint of {model.config.get('model_type')}."
            )
        offered: Packed = {name: (tensor, (name,)) for name, tensor in model.tensors.items()}
        if not any(name.startswith(prefix) for name in offered):
            offered |= {prefix + name: entry for name, entry in offered.items()}
    else:
        arch, prefix = model.architecture, family.prefix
        found = family.architecture(with_flat_rope(live.config.to_dict()))
        heads = ("parts", "labels", "tied", "prediction_layers")  # which either side may lack
        _require_same(arch, replace(found, **{name: getattr(arch, name) for name in heads}), remarks)
        offered = _by_any_spelling(model, family.schema)
    usual = _usual_names(shapes, top, base, prefix)
    if model.architecture:
        offered |= _fused_experts(model, model.architecture, list(usual.values()))
    return {name: offered[key] for name, key in usual.items() if key in offered}, base


def _require_same(stored: Architecture, live: Architecture, remarks: Remarks) -> None:
    differences = stored.differences(live)
    if "activation" in differences and {stored.activation, live.activation} <= GELUS.keys():
        del differences["activation"]
        remarks.warnings.append(
            f"The checkpoint has the {GELUS[stored.activation]} GELU, but the module computes the "
            f"{GELUS[live.activation]} form, which moves the outputs slightly."
        )
    if differences:
        raise ReloomError(
            f"The module computes another model than the checkpoint's:{describe_losses(differences)}\n"
            "If that is meant, give the module's settings with set=."
        )


def _usual_names(shapes: Mapping[str, Shape], top: str, base: str, prefix: str) -> dict[str, str]:
    """Each name as it would be with no wrapper around the model, and with its base model under `prefix`."""
    return {
        name: prefix + name.removeprefix(base) if name.startswith(base) else name.removeprefix(top)
        for name in shapes
        if name.startswith(top)
    }


def _by_any_spelling(model: Model, schema: Schema) -> Packed:
    arch = model.described("module")
    parts = frozenset(p for p in arch.parts if p == "lm_head" or schema.spellings(f"{p}.weight"))
    offered: Packed = {}
    for binding in schema.bind(replace(arch, parts=parts), "module's"):
        offered |= dict.fromkeys(binding.spellings, (binding.pack(model.tensors), tuple(binding.roles)))
    if arch.tied and "lm_head" in parts:
        offered |= dict.fromkeys(schema.spellings(OUTPUT), (model.tensors[WORDS], (WORDS,)))
    return offered


def _fused_experts(model: Model, arch: Architecture, names: list[str]) -> Packed:
    """transformers keeps a layer's experts in two tensors."""
    fused: Packed = {}
    for found in filter(None, map(_EXPERTS.fullmatch, names)):
        kinds = ("down",) if found[2] == "down_proj" else ("gate", "up")
        experts = [
            [f"layers.{found[1]}.moe.experts.{n}.{kind}.weight" for kind in kinds]
            for n in range(arch.experts)
        ]
        roles = tuple(role for expert in experts for role in expert)
        if len({model.tensors[role].dtype for role in roles}) > 1:
            raise ReloomError(f"{found[0]} holds one dtype, but the checkpoint's experts have several.")
        fused[found[0]] = (
            stack([concat([model.tensors[role] for role in expert]) for expert in experts]),
            roles,
        )
    return fused
