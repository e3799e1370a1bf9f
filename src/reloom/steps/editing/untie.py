"""`--untie`: the head gets its own copy of the embedding."""

from reloom.errors import ReloomError
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, WORDS
from reloom.steps.editing.base import rebuilt, structure_for


def untied(model: Model) -> Model:
    structure = structure_for(model, "--untie")
    if "lm_head" not in structure.parts:
        raise ReloomError("--untie needs a language model's head, and this model has none.")
    if not structure.tied:
        model.remarks.note("The head is already untied, so --untie changes nothing.")
        return model
    model.remarks.change("the head untied, as a copy of the embedding")
    return rebuilt(model, structure.changed(tied=False), lambda role: WORDS if role == OUTPUT else role)
