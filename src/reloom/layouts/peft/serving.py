"""`--for vllm` and `--for sglang`: the same updates with one rank and one scale, under the engine's names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError, some
from reloom.layouts.peft.by_role import FORM, factors_by_role, stacked, tabled
from reloom.layouts.peft.engines import Engine
from reloom.layouts.peft.factors import Factors, alpha_for, of_one_scale
from reloom.layouts.peft.targets import Targets, schema_for
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.lora import AdapterConfig, Lora, Update
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.tensor.checks import same_bits
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32

_ROUTED = ".moe.experts."
_LAYER = re.compile(r"layers\.(\d+)\.")
_KEPT = ("base_model_name_or_path", "revision", "task_type")


def for_engine(adapter: Lora, base: Model, engine: Engine, remarks: Remarks) -> Lora:
    targets, model_type = Targets(adapter, base), base.config.get("model_type")
    _require_plain(adapter, targets, engine, remarks)
    of_experts = [update for update in adapter.updates if "experts" in update.module.split(".")]
    found = _linears([u for u in adapter.updates if "experts" not in u.module.split(".")], targets, engine)
    by_role = factors_by_role(replace(adapter, updates=of_experts), base) if of_experts else {}
    alike = of_one_scale(found | by_role, remarks)
    found, by_role = {name: alike[name] for name in found}, {role: alike[role] for role in by_role}
    stacks: list[Binding] = []
    if by_role and model_type in engine.stacks_experts_of:
        stacks = _of_adapted_layers(tabled(base)[1].live_schema.bind(tabled(base)[0], "hf"), by_role)
    elif by_role:
        found |= _each_expert(by_role, base, engine)
    _require_ordinary_layers([*found, *by_role], base, engine)
    some_factors = next(iter(alike.values()))
    parts = {binding.name: _parts_of(binding, by_role, some_factors) for binding in stacks}
    ranks = [stacked(binding, parts[binding.name]).rank // binding.shape[0] for binding in stacks]
    rank = max(*ranks, *(factors.rank for factors in alike.values()), 0)
    if any(factors.rank < rank for factors in alike.values()):
        remarks.change(f"the rank raised to {rank} with zeros, as {engine.name} gets one rank for all")
    _judge_rank(rank, engine, remarks)
    for name in _lacking_siblings(found, targets, engine):
        found[name] = some_factors.zeros(*targets.tensors[name].shape)
    found |= _for_copied_keys(found, base)
    updates = [
        _update(name.removesuffix(".weight"), 0, factors.padded(rank), name == targets.words)
        for name, factors in found.items()
    ]
    keys: dict[str, Any] = {key: adapter.config.keys.get(key) for key in _KEPT}
    keys |= {"r": rank, "lora_alpha": alpha_for(some_factors.scale, rank)}
    keys["target_modules"] = sorted({update.module.rpartition(".")[2] for update in updates})
    for binding in stacks:
        module, _, last = binding.name.rpartition(".")
        updates.append(_update(module, last != "down_proj", stacked(binding, parts[binding.name], rank)))
    if stacks:
        keys |= {"target_parameters": [binding.name for binding in stacks], "peft_version": FORM}
    return Lora(AdapterConfig.stating(**keys), updates, {})


def _refusal(engine: Engine, what: str) -> ReloomError:
    return ReloomError(f"{engine.name} {what}. Merge this adapter, with --to hf.")


def _require_plain(adapter: Lora, targets: Targets, engine: Engine, remarks: Remarks) -> None:
    if adapter.config.has("use_dora"):
        raise _refusal(engine, "does not serve DoRA")
    if (family := targets.base.family) and schema_for(adapter, family) is family.live_schema:
        raise _refusal(
            engine, "is not known to apply an adapter to the matrices that transformers fuses as it loads"
        )
    if others := beyond_factors(adapter, targets, remarks):
        raise _refusal(engine, f"is given a plain LoRA, which has no place for {some(others)}")


def beyond_factors(adapter: Lora, targets: Targets, remarks: Remarks) -> list[str]:
    """Gives the stored names of the adapter's biases, and of its whole tensors that the base does not have."""
    others = [update.names["B.bias"] for update in adapter.updates if "B.bias" in update.parts]
    for given, (stored, tensor) in adapter.whole.items():
        own = targets.tensors.get(targets.find(given) or "")
        # peft saves the embedding and the head whole beside their factors.
        if own and own.shape == tensor.shape and same_bits(cast(own, FLOAT32, ""), cast(tensor, FLOAT32, "")):
            remarks.dropped[stored] = "the base has the same values"
        else:
            others.append(stored)
    return others


def _linears(updates: Iterable[Update], targets: Targets, engine: Engine) -> dict[str, Factors]:
    found, base = {}, targets.base
    has_vocabulary = engine.vocabularies is None or base.config.get("model_type") in engine.vocabularies
    for update in updates:
        key, name = targets.target(update)
        is_vocabulary = name in (targets.words, targets.head)
        if not (has_vocabulary if is_vocabulary else engine.adapts(name.removesuffix(".weight"))):
            raise _refusal(engine, f"is not known to apply an adapter to {name}")
        [found[name]], _ = targets.merger.factors(update, key, name, targets.tensors[name])
    return found


def _require_ordinary_layers(names: Iterable[str], base: Model, engine: Engine) -> None:
    for name in names if base.structure else ():
        if (layer := _LAYER.search(name)) and int(layer[1]) >= tabled(base)[0]["layers"]:
            raise _refusal(engine, f"applies no adapter to a prediction layer, such as that of {name}")


def _for_copied_keys(found: Mapping[str, Factors], base: Model) -> dict[str, Factors]:
    """Where a layer's values are its keys, the engine projects them with a second copy of that matrix."""
    if not (base.structure and base.structure.has(SharingAttention)):
        return {}
    layers = [layer for layer, is_same in enumerate(base.structure.each("values_are_keys")) if is_same]
    endings = tuple(f"layers.{layer}.self_attn.k_proj.weight" for layer in layers)
    return {name.replace("k_proj", "v_proj"): found[name] for name in found if name.endswith(endings)}


def _of_adapted_layers(bindings: Iterable[Binding], by_role: Mapping[str, Factors]) -> list[Binding]:
    """An engine takes all matrices of all experts in a layer, or none."""
    layers = {role.partition(_ROUTED)[0] for role in by_role}
    return [
        binding
        for binding in bindings
        if binding.roles[0].partition(_ROUTED)[0] in layers and binding.roles[0].endswith(".weight")
    ]


def _parts_of(binding: Binding, by_role: Mapping[str, Factors], like: Factors) -> list[Factors | None]:
    parts = [by_role.get(role) for role in binding.roles]
    return parts if any(parts) else [like.zeros(*binding.slots[0].shape), *parts[1:]]


def _each_expert(by_role: Mapping[str, Factors], base: Model, engine: Engine) -> dict[str, Factors]:
    (structure, family), like, found = tabled(base), next(iter(by_role.values())), {}
    for binding in _of_adapted_layers(family.schema.bind(structure, "hf"), by_role):
        is_joined = engine.joins and not structure["gated"]  # It would seek their gates.
        if is_joined or (binding.rule.stacked and (binding.turns > 1 or ".mlp." not in binding.name)):
            raise _refusal(engine, f"is not known to apply an adapter to {binding.name}")
        for role in binding.roles:
            within = role.partition(_ROUTED)[2].replace(".weight", "_proj.weight")
            name = f"{binding.name.rpartition('.')[0]}.{within}" if binding.rule.stacked else binding.name
            found[name] = by_role.get(role) or like.zeros(*structure.slots[role].shape)
    return found


def _lacking_siblings(found: Mapping[str, Factors], targets: Targets, engine: Engine) -> list[str]:
    lacking: dict[str, None] = {}
    for name in found:
        parent, _, last = name.removesuffix(".weight").rpartition(".")
        for sibling in (
            f"{parent}.{word}.weight" for group in engine.joins if last in group for word in group
        ):
            if sibling not in found and sibling not in targets.tensors:
                raise _refusal(engine, f"adapts {name} only together with {sibling}, which the base lacks")
            lacking |= {} if sibling in found else {sibling: None}
    return list(lacking)


def _judge_rank(rank: int, engine: Engine, remarks: Remarks) -> None:
    if engine.ranks and rank > engine.ranks[-1]:
        raise _refusal(engine, f"serves no rank above {engine.ranks[-1]}, and this one is {rank}")
    if engine.ranks and rank > engine.ranks[0]:
        remarks.note(
            f"Start {engine.name} with --max-lora-rank {next(n for n in engine.ranks if n >= rank)}."
        )


def _update(module: str, depth: int, factors: Factors, is_embedding: bool = False) -> Update:
    kind = "embedding_" if is_embedding else ""
    parts = {f"{kind}A": factors.down, f"{kind}B": factors.up}
    return Update(module, int(depth), parts, dict.fromkeys(parts, ""), factors.origins)
