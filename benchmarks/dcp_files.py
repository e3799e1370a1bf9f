"""Checkpoints of any size in the forms that FSDP2, verl and ZeRO 3 save, without running their ranks."""

import json
import pickle
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.synthetic import hf_shapes
from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.layouts.optimizers.records import group_record
from reloom.model.optimizers import ADAMW
from reloom.model.training import Group
from reloom.tensor.stored import from_array
from tests.files import write_files

RANKS = 8
GROUP = group_record(
    Group(
        members=(),
        optimizer=ADAMW,
        lr=1e-4,
        peak_lr=1e-4,
        weight_decay=0.0,
        own={"betas": (0.9, 0.95), "eps": 1e-8},
    )
)
MUON_GROUP = {"lr": 1e-4, "weight_decay": 0.0, "momentum": 0.95, "use_muon": True}
_ZIP_BYTES = 1577  # around a chunk's values


def _start(folder: Path, config) -> dict[str, torch.Size]:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return {name: torch.Size(tensor.shape) for name, tensor in hf_shapes(config).items()}


def _keys(name: str, with_state: bool) -> list[str]:
    return [f"model.{name}", *(f"optim.state.{name}.{kind}" for kind in ADAMW.moments if with_state)]


def write_fsdp(folder: Path, config, with_state: bool, with_muon: bool = False) -> None:
    """Each tensor is cut into a chunk of rows for each rank."""
    shapes = _start(folder, config)
    noise = from_array(
        np.random.default_rng(0).random(max(map(torch.Size.numel, shapes.values())), np.float32)
    )
    matrices = [name for name in shapes if with_muon and name.endswith("_proj.weight")]
    tensors = {}
    for name, shape in shapes.items():
        parts = noise.narrow(0, 0, shape.numel()).reshape(tuple(shape)).chunk(RANKS)
        rest = (0,) * (len(shape) - 1)
        chunked = Chunked(tuple(shape), [((n * part.shape[0], *rest), part) for n, part in enumerate(parts)])
        if name in matrices:
            tensors |= dict.fromkeys((f"model.{name}", f"optim.state.{name}.momentum_buffer"), chunked)
            continue
        tensors |= dict.fromkeys(_keys(name, with_state), chunked)
        if with_state:
            tensors[f"optim.state.{name}.step"] = Chunked((), [((), from_array(np.array(9, np.float32)))])
    groups = [GROUP | {"params": [name for name in shapes if name not in matrices]}] if with_state else []
    groups += [MUON_GROUP | {"params": matrices}] if with_muon else []
    objects = {f"optim.param_groups.{n}.{k}": v for n, group in enumerate(groups) for k, v in group.items()}
    write_files(folder, dcp_files("", tensors, objects, 500_000_000), 64 << 20)


def write_sparse_fsdp(folder: Path, config, ranks: int) -> None:
    """torch saves the steps and the groups, and pickles the metadata. The chunks are holes in each rank's file."""
    shapes = _start(folder, config)
    steps = {name: {"step": torch.tensor(9.0)} for name in shapes}
    small = {"optim": {"state": steps, "param_groups": [GROUP | {"params": list(shapes)}]}}
    metadata = dcp.save(small, checkpoint_id=folder, no_dist=True)
    for rank in range(ranks):
        file, end = f"__{rank}_1.distcp", 0
        for name, shape in shapes.items():
            most = -(-shape[0] // ranks)
            first = min(rank * most, shape[0])
            sizes = (min(most, shape[0] - first), *shape[1:])
            for key in _keys(name, with_state=True):
                starts = (first, *[0] * (len(shape) - 1))
                entry = dcp.TensorStorageMetadata(TensorProperties(torch.float32), shape, [])
                entry = metadata.state_dict_metadata.setdefault(key, entry)
                entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(starts), torch.Size(sizes)))
                length = 4 * torch.Size(sizes).numel() + _ZIP_BYTES
                metadata.storage_data[MetadataIndex(key, starts, rank)] = _StorageInfo(file, end, length)
                end += length
        with open(folder / file, "wb") as holes:
            holes.truncate(end)
    with open(folder / ".metadata", "wb") as listing:
        pickle.dump(metadata, listing)


def write_verl(folder: Path, config) -> None:
    """Each rank is played in turn."""
    import tokenizers
    import transformers

    shapes = _start(folder / "huggingface", config)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "huggingface")
    (folder / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": RANKS}))
    parts = {name: torch.rand(shape[0] // RANKS, *shape[1:]) for name, shape in shapes.items()}
    for rank in range(RANKS):
        dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
        mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",))
        shares = {name: DTensor.from_local(part, mesh, [Shard(0)]) for name, part in parts.items()}
        torch.save(shares, folder / f"model_world_size_{RANKS}_rank_{rank}.pt")
        dist.destroy_process_group()


def write_zero3(folder: Path, config) -> None:
    shapes = _start(folder, config)
    share = sum(-(-shape.numel() // RANKS) for shape in shapes.values())
    (tag := folder / "global_step9").mkdir()
    (folder / "latest").write_text(tag.name)
    header = {"module": dict.fromkeys(shapes, torch.empty(0)), "param_shapes": [shapes], "global_steps": 9}
    header |= {"buffer_names": [], "shared_params": {}}
    moments = {"step": torch.tensor(9.0), **{kind: torch.rand(share) for kind in ADAMW.moments}}
    state = {"zero_stage": 3, "partition_count": RANKS}
    state["optimizer_state_dict"] = {"state": {0: moments}, "param_groups": [GROUP | {"params": [0]}]}
    for rank in range(RANKS):
        state["fp32_flat_groups"] = [torch.rand(share)]
        torch.save({"optimizer_state_dict": state}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(header, tag / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
