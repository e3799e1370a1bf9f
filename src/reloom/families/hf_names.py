"""Between a model and tensors under Hugging Face's names, which more than one layout stores."""

from collections import ChainMap
from collections.abc import Sequence, Set
from dataclasses import replace

from reloom.errors import Misfit, ReloomError, StorageError, Unmapped, some
from reloom.families.live_names import unfuse_experts, unwrapped
from reloom.families.name_checks import (
    has_reference_names,
    reference_refusal,
    refuse_adapters,
    require_values,
)
from reloom.families.own_names import Fit, as_in_memory, best_fit
from reloom.families.placing import UNUSED, Packed, pack, stored_name, take_tensors, with_stored_parts
from reloom.families.plugins import family_named
from reloom.families.wrappers import remove_attribute, take_picked, unwrap, value_head_as_classifier
from reloom.model.config import Config
from reloom.model.differences import describe_losses
from reloom.model.family import Family, declared_classes
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.packing import Rule
from reloom.model.remarks import Difference, Remarks
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS, Part
from reloom.model.rope import with_nested_sections
from reloom.model.schema import Schema
from reloom.model.structure import Structure
from reloom.quant import dequantise
from reloom.tensor.lazy import Tensor

RANDOM_HEAD = Difference(
    "random-head",
    "The model's class has a head, or a pooler before it, that the source lacks and that would be filled at random.",
    "Name the class without that head with `--set architectures=NAME`, or accept this if it is yet to be trained.",
)
LOST_HEAD = Difference(
    "lost-head",
    "The source has heads that no one class of transformers holds together, so one would be left out.",
    "Name the tensors of the head that may go with `--drop`.",
)

_CLASSIFIERS = {"sequence_head", "token_head", "span_head"}
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def read_hf_names(ledger: Ledger, config: Config, by_name: bool = False) -> Model:
    """Takes the model out of `ledger`. It keeps its names if it has no table, or is asked for `by_name`."""
    tidy_names(ledger)
    config, changes = dequantise(ledger, config)
    for change in changes:
        ledger.remarks.change(change)
    model_type = config.get("model_type")
    if not isinstance(model_type, str):
        raise ReloomError("The config has no model_type. Give it with --set model_type=NAME or --config.")
    family = family_named(model_type)
    obstacle = _obstacle(family, config)
    if by_name:
        if (fit := _fit(ledger, config, strict=False)) and fit.placement.is_whole:
            fit.apply(ledger, config)
        return _as_named(ledger, config, obstacle or "its tensors do not fit its settings.")
    require_values(ledger)
    if has_reference_names(ledger) and not ((fit := _fit(ledger, config)) and fit.placement.is_whole):
        raise reference_refusal()
    take_picked(ledger)
    if family is None or obstacle:
        fit = _fit(ledger, config)
        if fit and not fit.placement.is_whole:
            refuse_adapters(ledger)
            raise fit.refusal()
        if not fit:
            remove_attribute(ledger)
        return _as_named(ledger, fit.apply(ledger, config) if fit else config, obstacle)
    refuse_adapters(ledger)
    untouched = ledger.copy()
    try:
        model = _read_by_table(ledger, family, config)
        if ledger.tensors and family.may_not_fit:
            raise Unmapped(f"It has no place for {some(ledger.tensors)}, which --drop GLOB leaves out.")
        if ledger.tensors and (fit := _fit(untouched, config, strict=False)) and fit.placement.is_certain:
            ledger.require_empty()
    except (Unmapped, Misfit) as refusal:
        # A table leaves out some of the variants that transformers builds.
        fit = _fit(untouched, config, strict=False)
        if not fit or not _is_variant(fit, family, refusal):
            raise
        ledger.restore(untouched)
        return _as_named(ledger, fit.apply(ledger, config), f"its table cannot express it. {refusal}")
    return model


def _fit(ledger: Ledger, config: Config, strict: bool = True) -> Fit | None:
    try:
        return best_fit(ledger.tensors, config, ledger.origin)
    except ReloomError:
        if strict:
            raise
        return None


def _is_variant(fit: Fit, family: Family, refusal: ReloomError) -> bool:
    if isinstance(refusal, Unmapped) or family.may_not_fit:
        return fit.placement.is_whole
    return isinstance(refusal, Misfit) and fit.placement.is_certain


def _read_by_table(ledger: Ledger, family: Family, config: Config) -> Model:
    own_names = dict(ledger.tensors)
    model = replace(read_by_role(ledger, _with_fitting_names(family, ledger, config), config), family=family)
    origins = ChainMap(dict(model.origins), {name: ledger.origin(name) for name in own_names})
    return replace(model, own_names=own_names, origins=origins)


def _obstacle(family: Family | None, config: Config) -> str:
    if family is None:
        return f"reloom has no table for the model type {config['model_type']}."
    if declared_classes(config) and not family.declared_class(config):
        return f"reloom has no table for the class {declared_classes(config)[0]}."
    return ""


def tidy_names(ledger: Ledger) -> None:
    for name, tensor in list(ledger.tensors.items()):
        tidy = unwrapped(name, outermost=True)
        if "LayerNorm." in tidy:
            for old, new in _OLD_NORM_NAMES.items():
                tidy = tidy.removesuffix(old) + new if tidy.endswith(old) else tidy
        if tidy != name:
            ledger.replace([name], {tidy: tensor})


def _as_named(ledger: Ledger, config: Config, obstacle: str) -> Model:
    origins = {name: ledger.origin(name) for name in ledger.tensors}
    tensors = {name: ledger.take(name) for name in origins}
    config = with_nested_sections(config) if family_named(config["model_type"]) else config
    return Model(structure=None, weights=tensors, origins=origins, config=config, obstacle=obstacle)


def _with_fitting_names(family: Family, ledger: Ledger, config: Config) -> Family:
    """Chooses the names that transformers stores, or else those that it has in memory, which trainers save."""

    def places_all(named: Family) -> bool:
        try:
            read_by_role(trial := ledger.copy(), named, config)
        except StorageError:
            raise
        except ReloomError:
            return False
        return not trial.tensors

    # Fused experts are found under either, so most families need no trial.
    if all(rule.stacked for rule in family.live_rules) or places_all(family):
        return family
    live = replace(family, schema=family.live_schema)
    return live if places_all(live) else family


def read_by_role(ledger: Ledger, family: Family, config: Config) -> Model:
    unwrap(ledger, family)
    value_head_as_classifier(ledger, family)
    for glob in family.stale:
        ledger.drop_matching(glob, "stale: transformers ignores it")
    named = family if any(name.startswith(family.prefix) for name in ledger.tensors) else _bare(family)
    structure = _with_stored_predictions(family.structure(config), ledger, named)
    unfuse_experts(ledger, named, structure)
    declared = structure.parts
    if named is not family and _was_saved_bare(ledger, family):
        structure = structure.changed(parts=declared if structure.tied else declared - {"lm_head"})
        declared = frozenset()
    structure = with_stored_parts(structure, ledger, named.schema, "scale_decoder_outputs" in family.keys)
    _judge_declared_head(declared, structure, ledger, family)
    _drop_idle_bias(ledger, named.schema, structure)
    for name in filter(None, (stored_name(ledger, named.schema, role) for role in structure.unused_roles)):
        ledger.drop(name, UNUSED)
    model = take_tensors(ledger, named.schema.bind(structure, "hf"), structure)
    for name, role in _copies(family, structure).items():
        if name in ledger:
            ledger.drop_duplicate(name, model.origins[role][0], model.weights[role])
    return replace(model, family=family, config=config, centred=family.centred_roles(structure))


def _was_saved_bare(ledger: Ledger, family: Family) -> bool:
    """An embedding model is saved without its prefix or a head, often under the config of its language model."""
    words = family.schema.spellings(WORDS)[0]
    return not any(stored.endswith(words) for stored in ledger.origin(words.removeprefix(family.prefix)))


def _judge_declared_head(declared: Set[Part], found: Structure, ledger: Ledger, family: Family) -> None:
    for part in declared & _CLASSIFIERS if found.parts <= {"pooler"} else ():
        names = family.schema.spellings(f"{part}.weight")
        if not any(dropped.endswith(tuple(names)) for dropped in ledger.remarks.dropped):
            bare = family.nearest_class((), {})
            ledger.remarks.differ(
                RANDOM_HEAD,
                f"The config declares a classifier, but there is no {names[0]}. "
                f"If the model has no head, say so with --set architectures={bare}.",
            )


def _with_stored_predictions(structure: Structure, ledger: Ledger, family: Family) -> Structure:
    count = 0
    while any(name in ledger for name in family.prediction_names(structure["layers"], count)):
        count += 1
    return structure.changed(prediction_layers=count)


def _drop_idle_bias(ledger: Ledger, schema: Schema, structure: Structure) -> None:
    """An untied masked LM stores two output biases, and computes with the decoder's alone."""
    stored = [name for name in schema.spellings(OUTPUT_BIAS) if name in ledger]
    if len(stored) == 2 and not structure.tied:
        ledger.drop(stored[0], f"unused: an untied head computes with {stored[1]}")


def _bare(family: Family) -> Family:
    """Gives it the names of a model that has no head, which lack the prefix."""

    def unprefixed(rules: Sequence[Rule]) -> tuple[Rule, ...]:
        return Schema(*rules).renamed(lambda name: name.removeprefix(family.prefix)).rules

    schema = Schema(*unprefixed(family.schema.rules), *family.bare_rules)
    return replace(family, schema=schema, live_rules=unprefixed(family.live_rules))


def _copies(family: Family, structure: Structure) -> dict[str, str]:
    has_own_output = "lm_head" in structure.parts and not structure.tied
    return {
        name.format(layer): role if role != OUTPUT or has_own_output else WORDS
        for layer in range(structure["layers"], structure["layers"] + structure["prediction_layers"])
        for name, role in family.copies.items()
    }


def fit_to_class(model: Model, remarks: Remarks) -> Model:
    """Drops the parts that the nearest transformers class has no place for."""
    structure, family = model.structure, model.family
    if structure is None:
        return model
    if family is None:
        raise ReloomError(model.obstacle)
    name = family.nearest_class(structure.parts, model.config)
    for part in sorted(family.classes[name] - structure.parts):
        lack = f"{name} has a {part}, which the source lacks; transformers will initialise it."
        if family.classes[name] == {
            "pooler"
        }:  # The hidden states, which are all that the source gives, are kept.
            remarks.note(lack)
        else:
            remarks.differ(RANDOM_HEAD, lack)
    # A class without a pooler never calls one, and the next sentence is predicted only in pre-training.
    for part in sorted(structure.parts - family.classes[name] - {"pooler", "next_sentence"}):
        stored = (model.origins[role][0] for role in model.weights if role.startswith(f"{part}."))
        remarks.differ(LOST_HEAD, f"{name} has no place for {some(stored)}. --drop GLOB lets them go.")
    kept = structure.changed(parts=structure.parts & family.classes[name])
    return (
        model.reduced_to(kept, remarks, f"{name} has no place for it")
        if kept.parts != structure.parts
        else model
    )


def fit_to_transformers(model: Model, remarks: Remarks) -> Model:
    """Also refuses a model whose settings would not read back from its config."""
    model = fit_to_class(model, remarks)
    if model.family and model.structure and (losses := model.family.losses(model.structure)):
        raise ReloomError(
            f"A {model.family.model_type} config cannot express this model:{describe_losses(losses)}"
        )
    return model


def fit_to_memory(model: Model, remarks: Remarks) -> Model:
    """This is for a layout that torch loads straight into a model."""
    return as_in_memory(_without_unread_rows(fit_to_transformers(model, remarks), remarks))


def _without_unread_rows(model: Model, remarks: Remarks) -> Model:
    """A model in memory has no room for the rows of its head that give no logits, so they read back as zeros."""
    slot = model.structure and model.structure.slots.get(OUTPUT)
    if not slot or slot.used_rows in (0, slot.shape[0]):
        return model

    def zeroed(role: str, tensor: Tensor) -> Tensor:
        return tensor.narrow(0, 0, slot.used_rows).pad_rows(slot.shape[0]) if role == OUTPUT else tensor

    remarks.dropped[f"{model.origins[OUTPUT][0]}[{slot.used_rows}:{slot.shape[0]}]"] = "vocabulary padding"
    weights = {**model.weights, OUTPUT: zeroed(OUTPUT, model.weights[OUTPUT])}
    return replace(model, weights=weights, training=model.training and model.training.mapped(zeroed))


def hf_centred(model: Model) -> frozenset[str]:
    return model.family.centred_roles(model.structure) if model.family and model.structure else frozenset()


def hf_named(model: Model, live: bool = False) -> Packed:
    """Gives the tensors of a model that `fit_to_class` returned, as transformers stores them, or holds them in
    memory."""
    structure, family = model.structure, model.family
    if structure is None or family is None:
        return {name: (tensor, (name,)) for name, tensor in model.tensors.items()}
    is_bare = not family.classes[family.nearest_class(structure.parts, model.config)] - {"pooler"}
    named = _bare(family) if is_bare else family
    schema = named.live_schema if live else named.schema
    copies = _copies(family, structure)
    if OUTPUT_BIAS in model.weights and not structure.tied:  # untied, transformers keeps it under both names
        copies |= dict.fromkeys(schema.spellings(OUTPUT_BIAS)[1:], OUTPUT_BIAS)
    if (
        structure.tied
        and "lm_head" in structure.parts
        and family.config(structure).get("tie_word_embeddings") is False
    ):
        copies[schema.spellings(OUTPUT)[0]] = WORDS
    packed = pack(model, schema, "hf", hf_centred(model))
    return packed | {name: (model.weights[role], (role,)) for name, role in copies.items()}


def hf_stored(model: Model) -> Packed:
    """Gives `hf_named`, with the codes and scales of a quantised model in the place of its weights."""
    named, stored = hf_named(model), model.quantised.stored if model.quantised else {}
    return {
        own: (part, roles)
        for name, (tensor, roles) in named.items()
        for own, part in stored.get(name, {name: tensor}).items()
    }
