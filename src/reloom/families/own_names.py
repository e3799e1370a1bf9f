"""A model that keeps its own names is held to what the catalogue says that transformers builds for its config."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

from reloom.errors import ReloomError, some
from reloom.families.catalogue.blueprint import blueprint
from reloom.families.catalogue.entries import classes_of
from reloom.families.catalogue.placement import POOLER, Placement
from reloom.model.config import Config
from reloom.model.family import declared_classes
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Difference
from reloom.tensor.lazy import Tensor

UNKNOWN_MODEL = Difference(
    "unknown-model",
    "The model has code of its own or is newer than reloom, so reloom cannot know which tensors it must have.",
    "Load the output once with the model's own code, and accept this if nothing is missing.",
)
UNUSED_TENSORS = Difference(
    "unused-tensors",
    "The checkpoint has tensors that transformers would not load for this config, so it would compute without them.",
    "Correct the config with `--config` or `--set`, or name the tensors with `--drop`.",
)

_DEEPEST_WRAPPER = 4


@dataclass(frozen=True)
class Fit:
    placement: Placement
    names: Mapping[str, str]  # from each stored name, to the same without the attributes of a training module

    def refusal(self) -> ReloomError:
        placement = self.placement
        if not placement.missing:
            return ReloomError(
                f"{placement.misshapen[0]}\nIf a setting is wrong, correct it with --set KEY=VALUE or --config."
            )
        advice = f"\nIt has no place for these: {some(placement.extra)}." if placement.extra else ""
        if placement.missing == ["lm_head.weight"]:
            advice += (
                "\nIf the LM head was tied to the embedding, say so with --set tie_word_embeddings=true."
            )
        return ReloomError(
            f"The checkpoint lacks {len(placement.missing):,} of the tensors that {placement.blueprint.name} has "
            f"with these settings, and transformers would fill them at random: {some(placement.missing)}.{advice}"
        )

    def apply(self, ledger: Ledger, config: Config) -> Config:
        """Renames the ledger's tensors, and gives the config with the class that they are."""
        in_memory = {name: live for live, name in self.placement.stored.items() if live.endswith(f".{name}")}
        names = {}
        for stored, name in self.names.items():
            # A reader may have taken the base model's prefix for what the script nested the model in.
            had_prefix = name in in_memory and ledger.origin(stored)[0].endswith(in_memory[name])
            names[stored] = in_memory[name] if had_prefix else name
        ledger.rename(names)
        declared, name = _declared(config), self.placement.blueprint.name
        if declared and declared != name:
            ledger.remarks.note(f"The config declares a {declared}, but the tensors are those of a {name}.")
            return {**config, "architectures": [name]}
        return config


def _declared(config: Config) -> str | None:
    known = {name.lower(): name for name in classes_of(config.get("model_type"))}
    return next((known[name.lower()] for name in declared_classes(config) if name.lower() in known), None)


def best_fit(
    tensors: Mapping[str, Tensor],
    config: Config,
    origin: Callable[[str], Iterable[str]] = lambda name: (name,),
) -> Fit | None:
    """Gives one that is whole if there is any, and None if the model is not one of transformers'."""
    classes, declared = classes_of(config.get("model_type")), _declared(config)
    blueprint_of = cache(lambda name: blueprint(classes[name], config, len(tensors)))

    def fits(name: str) -> Iterator[Fit]:
        for names in _unwrappings(tensors):
            yield Fit(Placement(blueprint_of(name), {new: tensors[old] for old, new in names.items()}), names)

    def best(name: str) -> Fit:
        tried: list[Fit] = []
        for fit in fits(name):
            # transformers forgives one prefix, but engines do not.
            if tried and tried[-1].placement.is_whole:
                now, before = fit.placement, tried[-1].placement
                return (
                    fit
                    if now.is_whole
                    and now.has_head
                    and (len(before.extra), now.unrenamed) > (len(now.extra), before.unrenamed)
                    else tried[-1]
                )
            if fit.placement.is_whole and fit.placement.unrenamed == len(tensors):
                return fit
            tried.append(fit)
        return min(tried, key=lambda fit: (not fit.placement.is_whole, len(fit.placement.missing)))

    own = best(declared) if declared else None
    if own and own.placement.is_whole:
        return own
    others = sorted(
        (best(name) for name in classes if name != declared),
        key=lambda fit: (len(fit.placement.missing + fit.placement.extra), len(fit.placement.misshapen)),
    )
    whole = (fit for fit in others if fit.placement.is_whole and (fit.placement.stored or not own))
    if found := next((fit for fit in whole if not own or _stands_in(fit, own, origin)), None):
        has_own_class = not own and declared_classes(config)
        return None if has_own_class and found.placement.extra else found
    if config.get("auto_map") or (declared_classes(config) and not own):
        return None
    return own or next(iter(others), None)


def _unwrappings(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, str]]:
    """Yields the names, and then those without each further attribute that most of them begin with."""
    names = {name: name for name in tensors}
    for _ in range(_DEEPEST_WRAPPER):
        yield names
        firsts = Counter(name.partition(".")[0] for name in names.values() if "." in name)
        for attribute, count in firsts.most_common(1):
            names = {stored: name.removeprefix(f"{attribute}.") for stored, name in names.items()}
            if 2 * count > len(names) == len(set(names.values())):
                break
        else:
            return


def _stands_in(other: Fit, declared: Fit, origin: Callable[[str], Iterable[str]]) -> bool:
    """Another class is believed if it has a head that the checkpoint holds, or if the names are a bare model's."""
    own = declared.placement
    stored = {name: stored for stored, name in declared.names.items()}
    left = set(other.placement.extra)
    if not left and any(not POOLER.search(name) for name in own.extra):
        return bool(other.placement.groups or set(other.placement.stored.values()) & set(own.extra))
    start = f"{own.blueprint.prefix}."
    was_bare = all(
        live.startswith(start) and not any(f".{start}" in f".{first}" for first in origin(stored[name]))
        for live, name in own.stored.items()
    )
    return own.has_head and was_bare and not other.placement.has_head and not left


def placement_of(model: Model, may_lack: bool = False) -> Placement | None:
    """This is for a model that was read under its own names. One that `may_lack` is yet to get its class's head."""
    if may_lack and (name := _declared(model.config)) and not model.config.get("auto_map"):
        return Placement(blueprint(classes_of(model.config["model_type"])[name], model.config), model.weights)
    fit = best_fit(model.weights, model.config)
    return (
        fit.placement
        if fit and fit.placement.is_whole and fit.names.keys() == set(fit.names.values())
        else None
    )


def judge_names(model: Model, was_loadable: bool, keeps_config: bool) -> None:
    """If the source `was_loadable` as it lay, the output is loaded just as it was, whatever code that takes."""
    if was_loadable and keeps_config:
        return
    placement = placement_of(model)
    if not was_loadable and (placement is None or placement.unchecked):
        what = (
            f"for {some(placement.unchecked, 2)}"
            if placement
            else f"of this {model.config.get('model_type')}"
        )
        model.remarks.differ(
            UNKNOWN_MODEL,
            f"reloom does not know the code {what}, so it cannot tell that no tensor is missing.",
        )
    if placement and not keeps_config and (extra := _of_no_class(placement, model.config)):
        model.remarks.differ(
            UNUSED_TENSORS,
            f"With these settings, {placement.blueprint.name} has no place for {some(extra)}. "
            "Correct them with --config or --set, or name the tensors with --drop GLOB.",
        )


def _of_no_class(placement: Placement, config: Config) -> list[str]:
    """Published models often hold the pooler or a head of another class, which changes nothing."""
    extra = placement.extra
    for key in classes_of(config["model_type"]).values() if extra else ():
        extra = Placement(blueprint(key, config), {name: placement.tensors[name] for name in extra}).extra
    return extra


def as_in_memory(model: Model) -> Model:
    """Gives a model without a table the names of its `state_dict`, by which torch's own loaders look for them."""
    if model.structure or model.training or not (placement := placement_of(model)):
        return model
    weights = {live: model.weights[name] for live, name in placement.stored.items()}
    origins = {live: model.origins[name] for live, name in placement.stored.items()}
    kept = dict.fromkeys(name for name in model.weights)
    for group in placement.groups.values():
        if (
            not group.knows_shapes
            and {name: model.weights[name].shape for name in group.stored} == group.shapes
        ):
            weights |= {name: model.weights[name] for name in group.stored}  # There is no padding to cut.
            continue
        if not group.knows_values or len({model.weights[name].dtype for name in group.stored}) > 1:
            raise ReloomError(
                f"transformers rearranges {some(group.stored, 2)} as it loads them, in a way that reloom does not "
                "follow. Write this model with --to hf."
            )
        weights |= group.rearranged(model.weights)[0]
        origins |= dict.fromkeys(group.shapes, tuple(o for name in group.stored for o in model.origins[name]))
    for name in (
        *placement.stored.values(),
        *(n for group in placement.groups.values() for n in group.stored),
    ):
        del kept[name]
    held = {placement.original(name): name for name in weights}
    for name in placement.blueprint.shapes:
        if name not in weights and (twin := held.get(placement.original(name))):
            weights[name], origins[name] = weights[twin], origins[twin]
    weights |= {name: model.weights[name] for name in kept if name not in weights}
    return replace(model, weights=weights, origins={**model.origins, **origins})
