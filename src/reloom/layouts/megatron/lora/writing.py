"""Writes an adapter for Megatron-Bridge or ms-swift, which have one rank and one alpha, and adapt fused matrices."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.containers.inert import Global, Object
from reloom.containers.text import json_bytes
from reloom.containers.torch_file import torch_file_parts
from reloom.errors import ReloomError, some
from reloom.layouts.base import Options, Written
from reloom.layouts.megatron.formats.dist_writing import BACKENDS, NO_STATE, extra_state
from reloom.layouts.megatron.formats.folders import tracker_file
from reloom.layouts.megatron.formats.stacking import stacked_key, stacks_layers
from reloom.layouts.megatron.lora.reading import ends_in_a_norm, stored_adapter, turns_of_up
from reloom.layouts.megatron.lora.runs import Run
from reloom.layouts.megatron.placement.names import schema
from reloom.layouts.megatron.settings.args import args_for
from reloom.layouts.megatron.settings.bridge_reading import RUN_CONFIG
from reloom.layouts.megatron.settings.caveats import STOCK_BUILDER
from reloom.layouts.megatron.settings.consumers import CONSUMERS
from reloom.layouts.peft.by_role import factors_by_role, tabled
from reloom.layouts.peft.factors import Factors, alpha_for, fused, of_one_scale
from reloom.layouts.peft.writing import adapter_in, unmerged
from reloom.layouts.shards import DEFAULT_SHARD_BYTES
from reloom.model.lora import Lora
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.model.vision import VISION
from reloom.tensor.lazy import Tensor, mosaic
from reloom.tensor.output import OutputFile

_ADAPTABLE = re.compile(r".*\.(linear_\w+|router|out_proj)\.weight")
_FACTORS = {
    "bridge": ("adapter.linear_in", "adapter.linear_out"),
    "ms-swift": ("lora_A.default", "lora_B.default"),
}


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    assert model.base
    base, who, tp = model.base, options.for_ or "bridge", options.tp or 1
    if who not in ("bridge", "ms-swift") or (who == "bridge" and options.tp):
        raise ReloomError(
            "A Megatron adapter is --for bridge, which loads it at any TP, or --for ms-swift with its --tp.",
            code="usage",
        )
    structure, is_swift = tabled(base)[0], who == "ms-swift"
    by_role = of_one_scale(factors_by_role(_plain_adapter(model), base), remarks)
    bindings = [
        binding
        for binding in schema(structure, is_local=False, is_dist=True).bind(structure, "megatron")
        if _ADAPTABLE.fullmatch(binding.name)
        and not binding.roles[0].startswith(VISION)
        and not ends_in_a_norm(binding, structure)
    ]
    if homeless := by_role.keys() - {role for binding in bindings for role in binding.roles}:
        raise ReloomError(
            f"A Megatron adapter has no place for {some(by_role[role].origins[0] for role in sorted(homeless))}. "
            "Merge it, with --to megatron."
        )
    targets = {_target(binding) for binding in bindings if any(role in by_role for role in binding.roles)}
    adapted = [(b, _fused(b, by_role, is_swift, tp)) for b in bindings if _target(b) in targets]
    widest = max((factors for _, factors in adapted if factors), key=lambda factors: factors.rank)
    rank, alpha = widest.rank, alpha_for(widest.scale, widest.rank)
    if rank > max(factors.rank for factors in by_role.values()):
        remarks.change(
            f"the rank raised to {rank} with zeros, as the parts of a fused matrix share one adapter"
        )

    tensors: dict[str, Chunked] = {}
    objects: dict[str, Any] = {}
    sources: dict[str, list[str]] = defaultdict(list)
    with_layers = stacks_layers(args_for(structure))
    for binding, own in adapted:
        factors = own.padded(rank) if own else widest.zeros(*binding.shape)
        key, place, counts = stacked_key(binding, structure, with_layers)
        for ending, tensor in zip(_FACTORS[who], (factors.down, factors.up), strict=True):
            module = f"{key.removesuffix('.weight')}.{ending}"
            chunked = tensors.setdefault(f"{module}.weight", Chunked((*counts, *tensor.shape), []))
            chunked.chunks.append(((*place, 0, 0), tensor))
            objects[extra_state(module, place, counts)] = NO_STATE
            sources[f"{module}.weight"] += [
                stored for name in factors.origins for stored in model.origins[name]
            ]

    run = Run(
        is_swift,
        alpha,
        base=model.config.get("base_model_name_or_path"),
        args={"tensor_model_parallel_size": tp},
    )
    files, flags = _files(run, rank, sorted(targets), tensors, objects)
    if not is_swift and any("experts." in target and target.endswith("fc2") for target in targets):
        remarks.differ(
            STOCK_BUILDER,
            "Bridge computes the update of the experts' linear_fc2 as peft does only with ETP 1 and without "
            "moe_shared_expert_overlap. Load it so, or merge it with --to megatron.",
        )
    remarks.facts |= {"rank": rank, "alpha": alpha} | ({"tp": tp} if is_swift else {})
    stored = stored_adapter(run, {key: _assembled(chunked) for key, chunked in tensors.items()})
    read_back = unmerged(stored.on(base, Remarks()), base)
    roles: dict[str, list[str]] = defaultdict(list)
    for name, keys in read_back.origins.items():
        for key in keys:
            roles[key].append(name)
    origins = {name: tuple(sources[keys[0]]) for name, keys in read_back.origins.items()}
    return Written(replace(read_back, companions=model.companions, origins=origins), files, roles, flags)


def _plain_adapter(model: Model) -> Lora:
    adapter = adapter_in(model)
    others = [name for u in adapter.updates for part, name in u.names.items() if part not in ("A", "B")]
    if others := others + [stored for stored, _ in adapter.whole.values()]:
        raise ReloomError(
            f"A Megatron adapter is a plain LoRA of linear layers, with no place for {some(others)}. "
            "Merge this one, with --to megatron."
        )
    return adapter


def _target(binding: Binding) -> str:
    """Gives a pattern for the module in every layer and expert, grouped or not."""
    return binding.rule.name.replace("local_experts.{}.", "*").replace("{}", "*")


def _fused(binding: Binding, by_role: Mapping[str, Factors], is_swift: bool, tp: int) -> Factors | None:
    parts, rows = [by_role.get(role) for role in binding.roles], [slot.shape[0] for slot in binding.slots]
    turns = turns_of_up(binding, is_swift, tp)
    if any(count % turns for count in rows):
        raise ReloomError(f"--tp {tp} does not divide the rows of {binding.name}.")
    return fused(parts, rows, turns) if any(parts) else None


def _assembled(chunked: Chunked) -> Tensor:
    sizes = chunked.sizes()
    tiles = [(starts, chunk.reshape(sizes[chunk.shape])) for starts, chunk in chunked.chunks]
    return mosaic(chunked.shape, tiles[0][1].dtype, tiles)


def _files(
    run: Run, rank: int, targets: list[str], tensors: Mapping[str, Chunked], objects: Mapping[str, Any]
) -> tuple[list[OutputFile], list[str]]:
    """Also gives ms-swift's flags. Bridge's settings are in run_config.yaml."""
    import yaml

    consumer = CONSUMERS["ms-swift" if run.is_swift else "bridge"]
    header: dict[str, Any] = {"checkpoint_version": 3.0, "iteration": consumer.iteration}
    files, flags = [], []
    if run.is_swift:
        args = {"tuner_type": "lora", "lora_rank": rank, "lora_alpha": run.alpha, **run.args}
        args["target_regex"] = "|".join(target.replace(".", r"\.").replace("*", ".*") for target in targets)
        flags = [word for name, value in args.items() for word in (f"--{name}", str(value))]
        args |= {
            "model": run.base,
            "pipeline_model_parallel_size": 1,
            "no_save_optim": True,
            "no_save_rng": True,
        }
        header["args"] = Object(Global("argparse", "Namespace"), state=args, is_instance=True)
    else:
        peft = {"_target_": "megatron.bridge.peft.lora.LoRA", "dim": rank, "alpha": run.alpha}
        peft |= {"target_modules": targets} | (
            {"share_expert_adapters": False} if "experts.*" in str(targets) else {}
        )
        config = {"peft": peft, "checkpoint": {"pretrained_checkpoint": run.base}}
        files.append(OutputFile(f"{consumer.folder}/{RUN_CONFIG}", [yaml.safe_dump(config).encode()]))
    files += [
        OutputFile(f"{consumer.folder}/common.pt", torch_file_parts(header)),
        *dcp_files(consumer.folder, tensors, objects, DEFAULT_SHARD_BYTES),
        OutputFile(f"{consumer.folder}/metadata.json", [json_bytes(BACKENDS)], makes_loadable=True),
        tracker_file(consumer.tracked),
    ]
    return files, flags
