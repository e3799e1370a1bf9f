"""How the functions that return no report deal with a model's remarks."""

import warnings
from collections.abc import Collection

from reloom.model.model import Model


def settled(model: Model, accept: Collection[str]) -> Model:
    """Refuses the differences that are not accepted, and warns the caller of the rest."""
    model.remarks.require_accepted(accept)
    for warning in model.remarks.warnings:
        warnings.warn(warning, stacklevel=3)
    return model
