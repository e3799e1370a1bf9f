"""`--experts`: upcycles a dense model (Komatsuzaki et al., 2022).

Every expert starts as a copy of its layer's MLP, and the chosen experts' weights add up to one. So the mixture
computes what the dense model did, whichever experts its new router chooses.
"""

import re
from collections.abc import Iterator
from functools import partial

import numpy as np

from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.differences import describe_losses
from reloom.model.family import Family
from reloom.model.layering import PREDICTED, per_layer
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.steps.editing.base import in_family, rebuilt, structure_for
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import FLOAT32, DType
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.stored import Deferred, from_array

_COPIED = re.compile(r"\.moe\.(?:experts\.[0-9]+\.|shared\.(?!down)|(?=norm\.))")
_ROUTER_SPREAD = 0.02  # Were it zero, every token would choose the same experts.


def upcycled(model: Model, experts: int, per_token: int) -> Model:
    dense = structure_for(model, "--experts")
    if dense.has(Experts) or not dense.has(Mlp):
        raise ReloomError("--experts copies the MLPs of a dense model, and this one has experts, or no MLP.")
    if model.training:
        raise ReloomError(
            "--optimizer has no meaning with --experts: the router has no state, and each expert will get other "
            "gradients than the MLP did.",
            code="usage",
        )
    family, structure = _mixture(model, dense, experts, per_token)
    dtype, fresh = model.dtype or FLOAT32, dict[str, Tensor]()
    for role, slot in structure.slots.items():
        if role.endswith(".moe.router.weight"):
            fresh[role] = Deferred(slot.shape, dtype, partial(_router, slot.shape, dtype, len(fresh)), (0, 0))
        # A shared expert adds nothing until it has learnt.
        elif ".moe." in role and not _COPIED.search(role):
            fresh[role] = Zeros(slot.shape, dtype if slot.trained else FLOAT32)
    model.remarks.change(
        f"each MLP copied to {experts:,} experts, {per_token:,} for a token, as {family.model_type}"
    )
    mixture = rebuilt(model, structure, lambda role: _COPIED.sub(".mlp.", role), fresh=fresh)
    return in_family(mixture, family, model.config)


def _router(shape: Shape, dtype: DType, seed: int) -> Tensor:
    # NumPy keeps this generator's stream from release to release, so every machine draws the same.
    return from_array(np.random.RandomState(seed).normal(0, _ROUTER_SPREAD, shape).astype(dtype))


def _mixture(model: Model, dense: Structure, experts: int, per_token: int) -> tuple[Family, Structure]:
    own, nearest = str(model.config.get("model_type")), []
    for family in _kin(own):
        structure = _as_experts(dense, family, experts, per_token)
        if not (losses := family.losses(structure)):
            return family, structure
        nearest.append((len(losses), family.model_type, describe_losses(losses)))
    _, name, described = min(nearest)
    raise ReloomError(
        f"No mixture of experts is {own} but for its MLPs. The nearest, {name}, differs:{described}"
    )


def _kin(model_type: str) -> Iterator[Family]:
    named = (f"{model_type}_moe", model_type.replace("_text", "_moe_text"), model_type, "mixtral")
    return (FAMILIES[name] for name in dict.fromkeys(named) if name in FAMILIES)


def _as_experts(dense: Structure, family: Family, experts: int, per_token: int) -> Structure:
    settings = {
        name: value for name, value in family.fixed.items() if name.startswith(("router_", "shared_"))
    }
    settings |= {
        "feed": per_layer(Experts if feed is Mlp else feed for feed in dense.each("feed")),
        "experts": experts,
        "experts_per_token": per_token,
        "expert_size": dense.settings["ffn_size"],
        "router_normalised": True,
    }
    if dense.settings.get(PREDICTED + "feed"):
        settings[PREDICTED + "feed"] = Experts
    for name in ("text_extras", "vision_extras"):
        if extras := dense.settings.get(name):
            settings[name] = {key: value for key, value in extras.items() if key != "model_type"}
    has_shared = bool(family.schema.spellings("layers.0.moe.shared.up.weight"))
    return dense.changed(**settings, shared_expert_size=dense["ffn_size"] if has_shared else 0)
