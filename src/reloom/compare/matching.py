"""Gives the tensors of two models the same keys: roles, or else Hugging Face's names."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from reloom.errors import ReloomError
from reloom.families.hf_names import fit_to_class, hf_named
from reloom.families.own_names import as_in_memory
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, WORDS
from reloom.quant.bands import InBands
from reloom.tensor.checks import same_bits
from reloom.tensor.computed import Dequantised, cast
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

_STALE = re.compile(r".*\.(position_ids|token_type_ids|inv_freq|masked_bias)")
_TIEABLE = re.compile(
    r"(.*\.)?(lm_head|decoder|embed_tokens|shared|embed_out|output_projection)\.(weight|bias)"
)


@dataclass
class Keyed:
    tensors: dict[str, Tensor]
    origins: dict[str, tuple[str, ...]]
    passed_over: dict[str, str] = field(default_factory=dict)  # name to reason


def without_idle_pooler(model: Model, other: Model) -> tuple[Model, dict[str, str]]:
    """A token tagger is often saved with a pooler that it never calls, and that converting drops."""
    poolers = [{role for role in side.tensors if role.startswith("pooler.")} for side in (model, other)]
    if model.family and poolers[0] and not poolers[1]:
        fitted = fit_to_class(model, remarks := Remarks())
        if model.tensors.keys() - fitted.tensors.keys() == poolers[0]:
            return fitted, remarks.dropped
    return model, {}


def keyed_alike(a: Model, b: Model) -> tuple[Keyed, Keyed]:
    if a.structure and b.structure:
        left, right = _by_role(a, b), _by_role(b, a)
    else:
        if not (a.structure or b.structure) and a.weights.keys() != b.weights.keys():
            with suppress(ReloomError):  # One side may have the names that transformers gives them in memory.
                a, b = as_in_memory(a), as_in_memory(b)
        left, right = _by_name(a), _by_name(b)
        _align_prefix(left, right)
        _align_prefix(right, left)
        _pass_over_redundant(left, right, a)
        _pass_over_redundant(right, left, b)
    _dequantise_alike(left, right)
    _dequantise_alike(right, left)
    return left, right


def _by_role(model: Model, other: Model) -> Keyed:
    keyed = Keyed(dict(model.tensors), dict(model.origins))
    # As they are stored: adding one to both would round a small difference away.
    keyed.tensors |= {role: model.weights[role] for role in model.centred & other.centred}
    structure = model.structure
    if structure and structure.tied and "lm_head" in structure.parts and OUTPUT in other.tensors:
        keyed.tensors[OUTPUT], keyed.origins[OUTPUT] = model.tensors[WORDS], model.origins[WORDS]
    return keyed


def _by_name(model: Model) -> Keyed:
    if model.family is None:
        return Keyed(dict(model.tensors), dict(model.origins))
    named = hf_named(fit_to_class(model, Remarks()))
    placed = {role for _, roles in named.values() for role in roles}
    named |= {role: (tensor, (role,)) for role, tensor in model.tensors.items() if role not in placed}
    origins = {
        name: tuple(dict.fromkeys(stored for role in roles for stored in model.origins[role]))
        for name, (_, roles) in named.items()
    }
    return Keyed({name: tensor for name, (tensor, _) in named.items()}, origins)


def _align_prefix(bare: Keyed, headed: Keyed) -> None:
    """A model with no head is saved without its base's prefix, such as `bert.`."""
    if bare.tensors.keys() & headed.tensors.keys():
        return
    for name in headed.tensors:
        prefix, _, rest = name.partition(".")
        if rest in bare.tensors:
            bare.tensors = {f"{prefix}.{key}": tensor for key, tensor in bare.tensors.items()}
            bare.origins = {f"{prefix}.{key}": stored for key, stored in bare.origins.items()}
            return


def _pass_over_redundant(side: Keyed, other: Keyed, model: Model) -> None:
    """torch files keep tied copies and old buffers that safetensors files leave out."""
    shared = [name for name in side.tensors if name in other.tensors]
    tied = model.config.get("tie_word_embeddings") is not False
    for name in [name for name in side.tensors if name not in other.tensors]:
        if _STALE.fullmatch(name):
            side.passed_over[name] = "stale: transformers ignores it"
        elif tied and _TIEABLE.fullmatch(name):
            for original in shared:
                if same_bits(side.tensors[name], side.tensors[original]):
                    side.passed_over[name] = f"a copy of {original}, to which it is tied"
                    break
        if name in side.passed_over:
            del side.tensors[name]


def _dequantise_alike(side: Keyed, other: Keyed) -> None:
    """FP8 weights have no dtype of their own once scaled, so they take the other side's."""
    for name, tensor in side.tensors.items():
        twin = other.tensors.get(name)
        if isinstance(tensor, Dequantised | InBands) and twin is not None and twin.dtype in FLOATS:
            side.tensors[name] = cast(tensor, twin.dtype, name)
