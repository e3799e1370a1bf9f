"""Checks what the user asked a model to become."""

from collections.abc import Iterable

from reloom.layouts.base import Options
from reloom.layouts.registry import layout_named, options_for
from reloom.model.remarks import accepted_names
from reloom.opening.hub import locate
from reloom.steps.base import Target
from reloom.tensor.dtypes import parse_float_dtype


def target_for(to: str, dtype: object = None, accept: Iterable[str] = (), **options: object) -> Target:
    given = options_for(layout := layout_named(to), options)
    if "like" in given:
        given["like"] = locate(given["like"], download=False)
    return Target(
        layout=layout,
        options=Options(**given),
        dtype=None if dtype is None else parse_float_dtype(dtype),
        accept=accepted_names(accept),
    )
