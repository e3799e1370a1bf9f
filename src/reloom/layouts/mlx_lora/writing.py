"""Writes the folder that mlx-lm takes as `--adapter-path`, which has one rank and one scale."""

from collections.abc import Mapping
from dataclasses import replace

from reloom.containers.safetensors import safetensors_parts
from reloom.containers.text import json_bytes
from reloom.errors import ReloomError, some
from reloom.layouts.base import Options, Written
from reloom.layouts.mlx_lora.folders import WEIGHTS
from reloom.layouts.mlx_lora.names import ADAPTED_TYPES, MODEL_TYPES, Modules, module_name, modules_of
from reloom.layouts.mlx_lora.reading import as_peft
from reloom.layouts.peft.by_role import factors_by_role, tabled
from reloom.layouts.peft.factors import Factors, of_one_scale
from reloom.layouts.peft.reading import ADAPTER_CONFIG
from reloom.layouts.peft.serving import beyond_factors
from reloom.layouts.peft.targets import Targets
from reloom.layouts.peft.writing import adapter_in, unmerged
from reloom.model.lora import Lora
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor, stack
from reloom.tensor.output import OutputFile


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    base, adapter = model.base, adapter_in(model)
    assert base
    modules, targets = modules_of(base, ADAPTED_TYPES, "the layers"), Targets(adapter, base)
    if others := beyond_factors(adapter, targets, remarks):
        raise _refusal(f"has no place for {some(others)} in an adapter")
    linears, by_role = _factors(adapter, targets, base)
    alike = of_one_scale(linears | by_role, remarks)
    rank, first = max(factors.rank for factors in alike.values()), next(iter(alike.values()))
    if any(factors.rank < rank for factors in alike.values()):
        remarks.change(f"the rank raised to {rank} with zeros, as mlx-lm has one rank for all")
    alike = {name: factors.padded(rank) for name, factors in alike.items()}
    placed = {module_name(name.removesuffix(".weight"), base): [alike[name]] for name in linears}
    stacks = _of_mixtures({role: alike[role] for role in by_role}, modules, base)
    tensors: dict[str, Tensor] = {}
    for module, own in (placed | stacks).items():
        if module in stacks and not module.endswith(f".{modules.router}"):
            a, b = stack([factors.down for factors in own]), stack([factors.up for factors in own])
        else:
            a, b = own[0].down.transpose(), own[0].up.transpose()
        tensors |= {f"{module}.lora_a": a, f"{module}.lora_b": b}
        tensors |= {f"{module}.m": own[0].magnitudes} if own[0].magnitudes else {}
    # A key that is a module's whole path adapts that module alone, whatever num_layers says.
    parameters = {"rank": rank, "scale": first.scale, "dropout": 0.0, "keys": [*placed, *stacks]}
    keys = {
        "fine_tune_type": "dora" if adapter.config.has("use_dora") else "lora",
        "model": adapter.config.keys.get("base_model_name_or_path"),
        "num_layers": tabled(base)[0]["layers"],
        "lora_parameters": parameters,
    }
    found = unmerged(as_peft(tensors, keys, {}, base), base)
    origins = {
        name: tuple(stored for factors in own for given in factors.origins for stored in model.origins[given])
        for module, own in (placed | stacks).items()
        for name in (f"{module}.lora_a", f"{module}.lora_b", f"{module}.m")
    }
    files = [
        OutputFile(WEIGHTS, safetensors_parts(tensors, metadata={"format": "mlx"})),
        OutputFile(ADAPTER_CONFIG, [json_bytes(keys)], makes_loadable=True),
    ]
    written = replace(model, weights=found.weights, config=found.config, origins=origins)
    return Written(written, files, {name: (name,) for name in tensors})


def _refusal(what: str) -> ReloomError:
    return ReloomError(f"mlx-lm {what}. Merge this adapter, with --to hf.")


def _factors(adapter: Lora, targets: Targets, base: Model) -> tuple[dict[str, Factors], dict[str, Factors]]:
    """Gives those of linear layers by their stored names, and those of experts and routers by role."""
    structure, family = tabled(base)
    roles = {binding.name: binding.roles[0] for binding in family.schema.bind(structure, "hf")}
    linears, of_mixtures = {}, []
    for update in adapter.updates:
        key, name = targets.target(update)
        role = roles.get(name, "")
        if ".experts." in name or role.endswith("moe.router.weight"):
            of_mixtures.append(update)
            continue
        is_in_text = role.startswith("layers.") and int(role.split(".")[1]) < structure["layers"]
        is_folded = (
            ".kv_up." in role and family.model_type not in MODEL_TYPES
        )  # It becomes two other modules.
        if name not in (targets.words, targets.head) and (is_folded or not is_in_text):
            raise _refusal(f"has no module for {name}")
        [linears[name]], _ = targets.merger.factors(update, key, name, targets.tensors[name])
    words, head = linears.get(targets.words), linears.get(targets.head)
    if words and words.magnitudes:
        raise _refusal("has another kind of DoRA on an embedding")
    if targets.is_tied and (words or head):
        is_one = words and head and words.scale == head.scale and same_bits(words.down, head.up.transpose())
        if not (is_one and words and head and same_bits(words.up, head.down.transpose())):
            raise _refusal(
                "has one adapter for a tied embedding and head, and this one changes them differently"
            )
        del linears[targets.head]
    return linears, factors_by_role(replace(adapter, updates=of_mixtures), base) if of_mixtures else {}


def _of_mixtures(by_role: Mapping[str, Factors], modules: Modules, base: Model) -> dict[str, list[Factors]]:
    """Gives each router's factors, and each stack's for all of its experts."""
    structure, found, left = tabled(base)[0], {}, dict(by_role)
    endings = [modules.router, *(f"{modules.experts}.{part}" for part in modules.parts.values())]
    for layer in range(structure["layers"]):
        for module in (module_name(f"model.layers.{layer}.{ending}", base) for ending in endings):
            roles = [f"{role}.weight" for role in modules.roles(module, base)]
            if like := next((by_role[role] for role in roles if role in by_role), None):
                found[module] = [
                    left.pop(role) if role in left else like.zeros(*structure.slots[role].shape)
                    for role in roles
                ]
    if left or any(factors.magnitudes for factors in by_role.values()):
        raise _refusal(f"has no such adapter for {some(left or by_role)}")
    return found
