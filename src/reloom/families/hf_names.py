"""Between a model and tensors under Hugging Face's names, which more than one layout stores."""

import re
from dataclasses import replace

from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.family import Family, declared_classes
from reloom.families.placing import Packed, pack, stored_name, take_tensors, with_stored_parts
from reloom.model.architecture import Architecture
from reloom.model.config import Config
from reloom.model.ledger import Ledger, Remarks
from reloom.model.model import Model
from reloom.model.quantised import dequantise
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.model.schema import Schema

_WRAPPERS = re.compile(r"^(?:module\.)+|(?:(?<=\.)|^)(?:_orig_mod|_checkpoint_wrapped_module)\.(?:module\.)*")
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_FUSED_EXPERTS = re.compile(r".*layers\.(\d+)\.mlp\.experts\.(gate_up_proj|down_proj)")


def read_hf_names(ledger: Ledger, config: Config) -> Model:
    """The model in `ledger`, whether or not reloom has a table for it."""
    tidy_names(ledger)
    config = dequantise(ledger, config)
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ReloomError("The config has no model_type. Give it with --set model_type=NAME or --config.")
    family = FAMILIES.get(model_type)
    if family is None:
        return _as_named(ledger, config, f"reloom has no table for the model type {model_type}.")
    if ledger.by_name:
        return _as_named(ledger, config, "its tensors do not fit its settings.")
    if declared_classes(config) and not family.declared_class(config):
        return _as_named(ledger, config, f"reloom has no table for the class {declared_classes(config)[0]}.")
    return _by_role(ledger, family, config)


def tidy_names(ledger: Ledger) -> None:
    for name, tensor in list(ledger.tensors.items()):
        tidy = _WRAPPERS.sub("", name)
        for old, new in _OLD_NORM_NAMES.items():
            tidy = tidy.removesuffix(old) + new if tidy.endswith(old) else tidy
        if tidy != name:
            ledger.replace([name], {tidy: tensor})


def _as_named(ledger: Ledger, config: Config, obstacle: str) -> Model:
    origins = {name: ledger.origin(name) for name in ledger.tensors}
    tensors = {name: ledger.take(name) for name in origins}
    return Model(architecture=None, tensors=tensors, origins=origins, config=config, obstacle=obstacle)


def _by_role(ledger: Ledger, family: Family, config: Config) -> Model:
    _unwrap(ledger, family)
    for glob in family.stale:
        ledger.drop_matching(glob, "stale: transformers ignores it")
    has_prefix = any(name.startswith(family.prefix) for name in ledger.tensors)
    schema = family.schema if has_prefix else _without_prefix(family)
    arch = family.architecture(config)
    _split_fused_experts(ledger, schema, arch)
    arch = replace(with_stored_parts(arch, ledger, schema), prediction_layers=0)
    while stored_name(
        ledger, schema, f"layers.{arch.layers + arch.prediction_layers}.prediction.projection.weight"
    ):
        arch = replace(arch, prediction_layers=arch.prediction_layers + 1)
    _drop_idle_bias(ledger, schema, arch)
    model = take_tensors(ledger, schema.bind(arch, "hf"), arch)
    for name, role in _copies(family, arch).items():
        if name in ledger:
            ledger.drop_duplicate(name, model.origins[role][0], model.tensors[role])
    return replace(model, family=family, config=config)


def _unwrap(ledger: Ledger, family: Family) -> None:
    """Removes the attribute under which a training module, such as Lightning's, held the whole model."""
    words = family.schema.spellings(WORDS)[0]
    wrapped = [name for name in ledger.tensors if name.endswith(f".{words}")]
    if len(wrapped) != 1 or words in ledger:
        return
    attribute = wrapped[0].removesuffix(words)
    if all(name.startswith(attribute) for name in ledger.tensors):  # else the module has weights of its own
        for name in sorted(ledger.tensors, key=len):
            ledger.replace([name], {name.removeprefix(attribute): ledger.tensors[name]})


def _drop_idle_bias(ledger: Ledger, schema: Schema, arch: Architecture) -> None:
    """An untied masked LM stores two output biases, and computes with the decoder's alone."""
    stored = [name for name in schema.spellings(OUTPUT_BIAS) if name in ledger]
    if len(stored) == 2 and not arch.tied:
        ledger.drop(stored[0], f"unused: an untied head computes with {stored[1]}")


def _without_prefix(family: Family) -> Schema:
    renamed = family.schema.renamed(lambda name: name.removeprefix(family.prefix))
    return Schema(*renamed.rules, *family.bare_rules)


def _split_fused_experts(ledger: Ledger, schema: Schema, arch: Architecture) -> None:
    for fused in filter(None, map(_FUSED_EXPERTS.fullmatch, list(ledger.tensors))):
        tensor, kinds = ledger.tensors[fused[0]], ("down",) if fused[2] == "down_proj" else ("gate", "up")
        if len(tensor.shape) != 3 or tensor.shape[0] != arch.experts or tensor.shape[1] % len(kinds):
            raise ReloomError(
                f"{fused[0]} has the shape {list(tensor.shape)}, not one of {arch.experts} experts."
            )
        pieces = {
            schema.spellings(f"layers.{fused[1]}.moe.experts.{number}.{kind}.weight")[0]: piece
            for number, expert in enumerate(tensor.unstack())
            for kind, piece in zip(kinds, expert.chunk(len(kinds)), strict=True)
        }
        ledger.replace([fused[0]], pieces)


def _copies(family: Family, arch: Architecture) -> dict[str, str]:
    has_own_output = "lm_head" in arch.parts and not arch.tied
    return {
        name.format(layer): role if role != OUTPUT or has_own_output else WORDS
        for layer in range(arch.layers, arch.layers + arch.prediction_layers)
        for name, role in family.copies.items()
    }


def fit_to_class(model: Model, remarks: Remarks) -> Model:
    """Without the parts that the nearest transformers class has no place for."""
    arch, family = model.architecture, model.family
    if arch is None:
        return model
    if family is None:
        raise ReloomError(model.obstacle)
    name = family.nearest_class(arch.parts, model.config)
    for part in sorted(family.classes[name] - arch.parts):
        remarks.warnings.append(
            f"{name} has a {part}, which the source lacks; transformers will initialise it."
        )
    kept = replace(arch, parts=arch.parts & family.classes[name])
    return model.reduced_to(kept, remarks, f"{name} has no place for it") if kept != arch else model


def hf_named(model: Model) -> Packed:
    """The tensors of a model that `fit_to_class` returned, as transformers stores them."""
    arch, family = model.architecture, model.family
    if arch is None or family is None:
        return {name: (tensor, (name,)) for name, tensor in model.tensors.items()}
    is_bare = not family.classes[family.nearest_class(arch.parts, model.config)] - {"pooler"}
    schema = _without_prefix(family) if is_bare else family.schema
    copies = _copies(family, arch)
    if OUTPUT_BIAS in model.tensors and not arch.tied:  # untied, transformers keeps the bias under both names
        copies |= dict.fromkeys(schema.spellings(OUTPUT_BIAS)[1:], OUTPUT_BIAS)
    if arch.tied and "lm_head" in arch.parts and family.config(arch).get("tie_word_embeddings") is False:
        copies[schema.spellings(OUTPUT)[0]] = WORDS
    return pack(model, schema, "hf") | {name: (model.tensors[role], (role,)) for name, role in copies.items()}
