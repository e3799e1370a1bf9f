"""Describes each tensor of a merge. No weight is read here, but for norms that are stored with another offset."""

from collections.abc import Sequence
from dataclasses import replace

from reloom.errors import ReloomError
from reloom.families.hf_names import hf_centred
from reloom.families.own_names import as_in_memory
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.model.remarks import Remarks
from reloom.steps.combining.agreement import judge_settings, judge_tokens, require_same_tensors
from reloom.steps.combining.recipe import Recipe
from reloom.tensor.checks import Check, Duplicate
from reloom.tensor.combined import Combined, unrounded
from reloom.tensor.dtypes import FLOAT32, FLOATS, DType
from reloom.tensor.lazy import Tensor


def lead_of(sources: Sequence[Model]) -> int:
    """The output has this source's settings and files. It is the last, of those that know most about their tokens."""

    def knowledge(number: int) -> tuple[bool, bool, bool, int]:
        model = sources[number]
        return model.tokens.has_vocabulary, bool(model.tokens.chat_template), bool(model.companions), number

    return max(range(len(sources)), key=knowledge)


def combine(sources: Sequence[Model], base: Model | None, recipe: Recipe, labels: Sequence[str]) -> Model:
    """`labels` name the base, if there is one, and then the sources."""
    models, remarks = alike([base, *sources] if base else sources), Remarks()
    chosen = lead_of(sources) + bool(base)
    lead = models[chosen]
    for number, model in enumerate(models):
        pair = labels[number], labels[chosen]
        require_same_tensors(model, lead, pair)
        judge_settings(model, lead, pair, labels[chosen], remarks)
        judge_tokens(model, lead, pair, bool(base) and not number, remarks)
        include_remarks(remarks, model.remarks, labels[number])
    weights, checks = dict(lead.weights), list[Check]()
    for roles in held_together(lead):
        group = {role: [model.weights[role] for model in models] for role in roles}
        if all(term == terms[0] for terms in group.values() for term in terms):
            continue  # They are the same bytes, as where adapters leave their base alone.
        if any(term.dtype not in FLOATS for terms in group.values() for term in terms):
            checks += [
                Duplicate(
                    term, weights[role], f"{role} of {label} differs, and whole numbers cannot be merged."
                )
                for role, terms in group.items()
                for label, term in zip(labels, terms, strict=True)
            ]
            continue
        wide = {role: tuple(unrounded(term, role) for term in terms) for role, terms in group.items()}
        for role, rule in recipe.method.rules(wide, recipe.weights, **recipe.options).items():
            shape, dtype = weights[role].shape, _widest(group[role][bool(base) :])
            weights[role] = Combined(shape, dtype, wide[role], rule, role, labels, (0,) * len(shape))
    remarks.change(f"{recipe.method.summary} of {len(sources):,} {'models' if sources[1:] else 'model'}")
    if training := models[-1].training:
        remarks.note(
            f"The master weights are merged, and the optimizer's other state is that of {labels[-1]}."
        )
    return replace(
        lead,
        weights=weights,
        own_names={},
        origins={
            role: tuple(dict.fromkeys(name for model in models for name in model.origins[role]))
            for role in weights
        },
        companions=lead.companions or models[0].companions,
        training=training,
        source=replace(lead.source, checks=checks),
        remarks=remarks,
    )


def alike(models: Sequence[Model]) -> list[Model]:
    """Gives all the same names and the same offsets of their norms, which are those of transformers."""
    if all(model.structure for model in models):
        centred = next((hf_centred(model) for model in models if model.family), frozenset())
        return [recentred(model, centred.intersection(model.weights)) for model in models]
    if other := next((model for model in models if model.structure), None):
        odd = next(model for model in models if not model.structure)
        raise ReloomError(f"{odd.source.name} does not fit {other.source.name}, since {odd.obstacle}")
    if all(model.weights.keys() == models[0].weights.keys() for model in models):
        return list(models)
    return list(map(as_in_memory, models))


def held_together(model: Model) -> list[Sequence[str]]:
    """A method that measures a tensor measures the one that transformers holds in memory, as mergekit does."""
    if not (model.family and model.structure):
        return [[role] for role in model.weights]
    groups = [binding.used_roles for binding in model.family.live_schema.bind(model.structure, "hf")]
    return [roles for roles in groups if roles]


def include_remarks(remarks: Remarks, own: Remarks, label: str) -> None:
    remarks.notes += own.notes
    remarks.changes += [
        change for change in own.changes if change.text not in {c.text for c in remarks.changes}
    ]
    remarks.differences += [(kind, f"{label}: {text}") for kind, text in own.differences]
    remarks.dropped |= own.dropped


def _widest(terms: Sequence[Tensor]) -> DType:
    dtypes = {term.dtype for term in terms}
    return dtypes.pop() if len(dtypes) == 1 else max((*dtypes, FLOAT32), key=lambda dtype: dtype.itemsize)
