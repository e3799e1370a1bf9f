"""Between peft's modules and the base's roles, through which an adapter reaches a layout with other names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.peft.factors import Factors, alpha_for, fused
from reloom.layouts.peft.targets import PARAMETERS, factors_by_name, schema_for
from reloom.model.family import Family
from reloom.model.lora import AdapterConfig, Lora, Update
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.structure import Structure
from reloom.tensor.computed import cast
from reloom.tensor.lazy import Tensor, concat
from reloom.tensor.weaving import weave

FORM = "0.19.0"  # the peft from which on a stack of experts has this form


def tabled(base: Model) -> tuple[Structure, Family]:
    if base.structure is None or base.family is None:
        raise ReloomError(f"A Megatron adapter needs a base that reloom has a table for: {base.obstacle}")
    return base.structure, base.family


def factors_by_role(adapter: Lora, base: Model) -> dict[str, Factors]:
    structure, family = tabled(base)
    schema = schema_for(adapter, family)
    bindings = {binding.name: binding for binding in schema.bind(structure, "hf")}
    found: dict[str, Factors] = {}
    for name, matrices in factors_by_name(adapter, base).items():
        if name not in bindings:
            raise ReloomError(f"The adapter changes {name}, which is tied to the embedding.")
        binding = _unswapped(bindings[name])
        parts = (part for factors in matrices for part in factors.split(_rows(binding), binding.turns))
        found |= zip(binding.roles, parts, strict=True)
    return found


def adapter_of(
    factors: Mapping[str, Factors],
    whole: Mapping[str, tuple[str, Tensor]],
    base: Model,
    keys: Mapping[str, Any],
) -> Lora:
    """It is for the model as transformers holds it in memory. `whole` has the stored name and the tensor, by role."""
    structure, family = tabled(base)
    modules: dict[str, Factors] = {}
    parameters: dict[str, Factors] = {}
    replaced, has_conv1d = {}, False
    for binding in family.live_schema.bind(structure, "hf"):
        if given := [whole[role] for role in binding.roles if role in whole]:
            dtype = given[0][1].dtype
            parts = {r: cast(whole[r][1] if r in whole else base.weights[r], dtype, r) for r in binding.roles}
            replaced[binding.name] = given[0][0], binding.pack(parts)
        if not any(role in factors for role in binding.roles):
            continue
        if binding.rule.stacked or binding.roles[0].endswith(".moe.router.weight"):  # these are no nn.Linear
            parameters[binding.name] = stacked(binding, [factors.get(role) for role in binding.roles])
        else:
            parts_of = [factors.get(role) for role in binding.roles]
            modules[_unswapped(binding).name.removesuffix(".weight")] = fused(
                parts_of, _rows(binding), binding.turns
            )
            has_conv1d |= binding.rule.transposed
    sizes = {name: (own.rank, alpha_for(own.scale, own.rank)) for name, own in modules.items()}
    updates = [_update(name, 0, own) for name, own in modules.items()]
    for name, own in parameters.items():
        module, _, last = name.rpartition(".")
        outer = sum(f"{module}.{later}" in parameters for later in PARAMETERS[PARAMETERS.index(last) + 1 :])
        updates.append(_update(module, outer, own))
        experts = 1 if last == "weight" else structure["experts"]
        sizes[name] = own.rank // experts, alpha_for(own.scale, own.rank // experts)
    stated = {
        "target_modules": list(modules),
        "target_parameters": list(parameters) or None,
        "use_dora": any(own.magnitudes for own in factors.values()),
        "fan_in_fan_out": has_conv1d,
        "peft_version": FORM,
    }
    return Lora(AdapterConfig.stating(**keys, **stated, **_patterns(sizes)), updates, replaced)


def _unswapped(binding: Binding) -> Binding:
    if binding.rule.swapped:
        raise ReloomError(
            f"The adapter changes {binding.name}, whose inputs Megatron takes in another order. "
            "reloom does not move such factors between the two."
        )
    return binding


def _rows(binding: Binding) -> list[int]:
    return [slot.shape[0] for slot in binding.slots]


def stacked(binding: Binding, parts: Sequence[Factors | None], least_rank: int = 0) -> Factors:
    """An expert has neighbouring rows of `down`, but the experts take turns in the columns of `up`."""
    rows, each = _rows(binding), len(binding.slots)
    groups = [parts[first : first + each] for first in range(0, len(parts), each)]
    found = [fused(group, rows, binding.turns) if any(group) else None for group in groups]
    widest = max(filter(None, found), key=lambda factors: factors.rank)
    widest = widest.padded(max(widest.rank, least_rank))
    if widest.magnitudes:
        raise ReloomError(f"peft has no DoRA for {binding.name}, which is no linear layer.")
    experts = [
        own.padded(widest.rank) if own else widest.zeros(sum(rows), widest.down.shape[1]) for own in found
    ]
    return Factors(
        concat([own.down for own in experts]),
        weave([own.up.transpose() for own in experts], widest.rank).transpose(),
        widest.scale,
        tuple(dict.fromkeys(name for own in experts for name in own.origins)),
    )


def _update(module: str, depth: int, factors: Factors) -> Update:
    parts = {"A": factors.down, "B": factors.up}
    parts |= {"magnitude_vector": factors.magnitudes} if factors.magnitudes else {}
    return Update(module, depth, parts, dict.fromkeys(parts, factors.origins[0]), factors.origins)


def _patterns(sizes: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    [((rank, alpha), _)] = Counter(sizes.values()).most_common(1)
    return {
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, (own, _) in sizes.items() if own != rank},
        "alpha_pattern": {name: own for name, (_, own) in sizes.items() if own != alpha},
    }
