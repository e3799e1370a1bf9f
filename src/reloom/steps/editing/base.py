"""What the edits share: new roles from old ones, for the weights and the optimizer's state alike."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.model.family import Family
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.tensor.lazy import Tensor


def structure_for(model: Model, flag: str) -> Structure:
    if model.structure is None:
        raise ReloomError(f"{flag} needs to know the model's parts, but {model.obstacle}")
    return model.structure


def rebuilt(
    model: Model,
    structure: Structure,
    former: Callable[[str], str] = lambda role: role,
    change: Callable[[str, Tensor], Tensor] = lambda role, tensor: tensor,
    fresh: Mapping[str, Tensor] = {},
) -> Model:
    """Each role that is not `fresh` is its `former` role's tensor, after `change`."""
    sources = {role: former(role) for role in structure.slots if role not in fresh}
    weights = {
        role: fresh[role] if role in fresh else change(role, model.weights[sources[role]])
        for role in structure.slots
    }
    return replace(
        model,
        structure=structure,
        weights=weights,
        centred=frozenset(role for role, old in sources.items() if old in model.centred),
        origins={role: model.origins[sources[role]] if role in sources else () for role in weights},
        own_names={},
        training=model.training and model.training.taken(sources).mapped(change),
    )


def record_dropped(before: Model, kept: Iterable[str], reason: str) -> None:
    """A stored tensor may hold several roles, and is left out only if none of them is kept."""
    used = {name for role in kept for name in before.origins[role]}
    lost = (name for role in before.weights for name in before.origins[role] if name not in used)
    before.remarks.dropped |= dict.fromkeys(lost, reason)


def in_family(model: Model, family: Family, config: Mapping[str, Any]) -> Model:
    """Gives it another family, which states the settings in keys of its own."""
    former = {"architectures", "model_type", "auto_map", *(model.family.keys if model.family else ())}
    kept = {key: value for key, value in config.items() if key not in former}
    model = replace(model, family=family, config=kept | {"model_type": family.model_type}, obstacle="")
    return replace(model, config=model.hf_config())
