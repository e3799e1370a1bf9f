"""The source of a model that was made from others: all their files and checks, and a record of how."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reloom.conversion.identity import fingerprint
from reloom.model.model import Model
from reloom.model.source import Source
from reloom.steps.base import Target
from reloom.steps.cast import cast_weights
from reloom.steps.merge import judge_rounding


def made_by(
    step: Mapping[str, Any], lead: Source, sources: Sequence[Source], base: Source | None = None
) -> Source:
    """`step` and the sources' fingerprints decide the output, so `--resume` holds to them too."""
    everyone = [*sources, *([base] if base else [])]
    records = [
        {"source": each.name, "layout": each.layout, "fingerprint": fingerprint(each, each.options)}
        | ({"iteration": each.iteration} if each.iteration else {})
        | ({"base": True} if number == len(sources) else {})
        for number, each in enumerate(everyone)
    ]
    return replace(
        lead,
        files={
            file: any(each.files.get(file) for each in everyone)
            for source in everyone
            for file in source.files
        },
        other_folders=[folder for each in everyone for folder in (each.root, *each.other_folders)],
        options={**lead.options, **step, "sources": [record["fingerprint"] for record in records]},
        checks=[check for each in everyone for check in each.checks],
        thorough_checks=[check for each in everyone for check in each.thorough_checks],
        is_adapter=False,
        adapters=list(dict.fromkeys(mark for each in sources for mark in each.adapters)),
        made_from=records,
        steps=[step],
    )


def with_rounding_judged(model: Model, target: Target) -> Model:
    """Once an adapter's sums lie within other tensors, no step can find them. So they are judged first."""
    if not model.source.is_adapter:
        return model
    as_written = cast_weights(replace(model, remarks=model.remarks.copy()), target)
    model = replace(model, remarks=model.remarks.copy())
    judge_rounding(replace(as_written, remarks=model.remarks), target)
    return model
