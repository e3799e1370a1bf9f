"""A small, sound example of each container and each layout, with a way to read all of it."""

import pickle
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint
import yaml

import reloom
from reloom.compare.inspection import describe
from reloom.containers.dcp import read_dcp
from reloom.containers.gguf import Gguf, gguf_parts, read_splits
from reloom.containers.inert import Global, Object
from reloom.containers.numpy_pickle import array_record
from reloom.containers.oneflow import oneflow_files, read_oneflow
from reloom.containers.pdparams import read_pdparams
from reloom.containers.pickling import pickle_parts
from reloom.containers.safetensors import read_safetensors
from reloom.containers.text import json_bytes, read_json, read_yaml
from reloom.containers.tf_bundle import bundle_files, read_bundle
from reloom.containers.tf_messages import message, parse
from reloom.containers.torch_file import flatten, read_torch_file
from reloom.layouts.shards import read_shards
from reloom.opening.checkpoints import Opening
from reloom.quant.ggml import F32, Q8_0, encode
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import from_array
from tests.damage.surfaces import surfaces_of
from tests.files import GOLDEN, write_files

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)
LAZY = {"a": from_array(GRID), "b": from_array(GRID[0])}


@dataclass
class Specimen:
    folder: Path
    read: Callable[[], object]

    @cached_property
    def files(self):
        return sorted(file for file in self.folder.rglob("*") if file.is_file())

    @cached_property
    def surfaces(self):
        return [surface for file in self.files for surface in surfaces_of(file)]


# Each of these writes a container into a folder, and returns what gives its tensors and its checks.


def _safetensors(folder):
    safetensors.torch.save_file({"a": torch.tensor(GRID), "b": torch.tensor(2)}, folder / "f.safetensors")
    (folder / "index.json").write_text('{"weight_map": {"a": "f.safetensors", "b": "f.safetensors"}}')
    return lambda at: (read_shards(at / "index.json", lambda file: read_safetensors(file).tensors), [])


def _torch(as_zip, folder):
    grid = torch.tensor(GRID)
    state = {"a": torch.nn.Parameter(grid), "b": {"c": grid.T[1:]}}
    torch.save(state, folder / "f", _use_new_zipfile_serialization=as_zip)

    def read(at):
        saved = read_torch_file(at / "f")
        return flatten(saved.content, at / "f"), saved.checksums()

    return read


def _dcp(folder):
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        torch.distributed.checkpoint.save({"a": torch.tensor(GRID)}, checkpoint_id=folder, no_dist=True)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = None  # a random id and this folder's path
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    def read(at):
        found = read_dcp(at, skip=lambda key: False)
        return found.tensors, found.chunks

    return read


def _tf_bundle(folder):
    write_files(folder, bundle_files("f", [LAZY]))

    def read(at):
        bundle = read_bundle(at / "f.index")
        return bundle.tensors, [check for checks in bundle.checksums.values() for check in checks]

    return read


def _tf_graph(folder):
    graph = message("MetaGraph")(graph={"nodes": {"operations": [b"Erf", b"Tanh"]}})
    (folder / "f.meta").write_bytes(graph.SerializeToString())
    return _without_tensors(
        lambda at: list(parse("MetaGraph", (at / "f.meta").read_all(), at).graph.nodes.operations)
    )


def _pdparams(protocol, folder):
    splits = {"UnpackBigParamInfor@@": {"w": {"OriginShape": (2, 3), "slices": ["p"]}}}
    (folder / "f").write_bytes(pickle.dumps({"a": GRID.T, "p": GRID.ravel(), **splits}, protocol))
    return lambda at: (read_pdparams(at / "f"), [])


def _oneflow_pickled(folder):
    write_files(folder, [OutputFile(f.name.removeprefix("m/"), f.parts) for f in oneflow_files("m", LAZY)])
    return lambda at: (read_oneflow(at), [])


def _oneflow_named(folder):
    read = _oneflow_pickled(folder)
    (folder / "pickled_data").unlink()
    for number in range(len(LAZY)):
        (folder / f"tensor_{number}").rename(folder / f"{number}.weight")
    return read


def _oneflow_file(folder):
    dtype = Object(Global("oneflow", "dtype"), state=2, is_instance=True)
    state = {"data": array_record(LAZY["a"], GRID.dtype), "dtype": dtype}
    data = {"a": Object(Global("oneflow", "Tensor"), state=state, is_instance=True)}
    write_files(folder, [OutputFile("f", pickle_parts({"protocol_version": 1, "data": data}))])
    return lambda at: (read_oneflow(at / "f"), [])


def _gguf(folder):
    blocks = encode(from_array(np.ones((2, 1, 32), np.float32)), Q8_0, "")
    keys = {"a": 1, "b": 0.5, "c": "x", "d": ["y", "z"], "e": np.array([True]), "general.alignment": 32}
    # The last tensor fills its alignment, since a file is whole without the padding after it.
    tensors = {"q": blocks, "f": encode(from_array(np.ones((2, 4), np.float32)), F32, "")}
    write_files(folder, [OutputFile("f.gguf", gguf_parts(Gguf(keys, tensors)))])
    return lambda at: ({name: t.values(name) for name, t in read_splits(at / "f.gguf").tensors.items()}, [])


def _json(folder):
    (folder / "f.json").write_text('{"a": [1, 2.5e3, null, true], "b": {"c": "\\u00e9"}}')
    return _without_tensors(lambda at: json_bytes(read_json(at / "f.json")))


def _yaml(folder):
    (folder / "f.yaml").write_text(
        "a: &a {b: 1, c: [0x1f, 1:30, 2001-01-01, !!float 2]}\nd:\n  <<: *a\n  e: !!python/tuple [*a]\n"
        "  f: !!python/object:x.y {g: &g 1}\n  h: |\n    text\n  ? i\n  : *g\n"
    )
    return _without_tensors(lambda at: json_bytes(read_yaml(at / "f.yaml")))


def _without_tensors(read):
    return lambda at: (read(at), ({}, []))[1]


CONTAINERS = {
    "safetensors": _safetensors,
    "torch-zip": partial(_torch, True),
    "torch-stream": partial(_torch, False),
    "dcp": _dcp,
    "tf-bundle": _tf_bundle,
    "tf-graph": _tf_graph,
    "pdparams-2": partial(_pdparams, 2),
    "pdparams-4": partial(_pdparams, 4),
    "oneflow-pickled": _oneflow_pickled,
    "oneflow-named": _oneflow_named,
    "oneflow-file": _oneflow_file,
    "gguf": _gguf,
    "json": _json,
    "yaml": _yaml,
}


def container(name, folder):
    opened = CONTAINERS[name](folder)

    def read():
        tensors, checks = opened(Location.of(folder))
        for tensor in tensors.values():
            tensor.read()
        for check in checks:
            check.run()

    return Specimen(folder, read)


def _golden(case, folder):
    shutil.copytree(GOLDEN / case / "checkpoint", folder, dirs_exist_ok=True)


def _converted(case, to, folder, **options):
    reloom.convert(GOLDEN / case / "checkpoint", folder, to, **options)


def _bridge(folder):
    _converted("megatron-llama-legacy-tp2", "megatron", folder)
    arch = reloom.open(folder).architecture
    model = {"num_layers": arch.layers, "hidden_size": arch.hidden_size, "ffn_hidden_size": arch.ffn_size}
    model |= {"num_attention_heads": arch.heads, "num_query_groups": arch.kv_heads, "seq_length": 64}
    model |= {"kv_channels": arch.head_size, "normalization": "RMSNorm", "add_bias_linear": False}
    model |= {"activation_func": {"_target_": "silu"}, "gated_linear_unit": True}
    model |= {"position_embedding_type": "rope", "share_embeddings_and_output_weights": arch.tied}
    (folder / "release/common.pt").unlink()
    (folder / "release/run_config.yaml").write_text(yaml.dump({"model": model}))


# What makes each, and the layouts that it is converted to.
LAYOUTS = {
    "hf-bert": (partial(_converted, "paddle-bert", "hf", max_shard_size="30kB"), "tf-bert paddle"),
    "hf-gpt2": (partial(_converted, "deepspeed-zero3-gpt2", "hf"), "megatron-legacy"),
    "hf-t5": (partial(_converted, "libai-t5", "hf"), "libai"),
    "hf-moe": (partial(_converted, "megatron-deepseekv3-legacy", "hf"), "megatron"),
    "maxtext": (partial(_converted, "megatron-mixtral-legacy-ep2", "maxtext"), "hf"),
    "megatron-bridge": (_bridge, "hf"),
    **{
        case: (partial(_golden, case), targets)
        for case, targets in {
            "megatron-llama-dist-v019": "hf",
            "megatron-mixtral-dist-tp2-ep2": "megatron-legacy",
            "megatron-mixtral-legacy-tp2-ep2-etp1": "hf",
            "megatron-gpt2-precore-tp2": "hf",
            "deepspeed-zero2-bert": "hf",
            "deepspeed-zero3-gpt2": "hf",
            "deepspeed-kernel-squad": "hf deepspeed-torch",
            "tf-bert-partitioned": "hf deepspeed-kernel",
            "paddle-ernie": "hf paddle",
            "paddle-llama-fused-bf16": "hf",
            "libai-t5": "hf",
            "libai-mt5-file": "hf libai",
        }.items()
    },
}


def layout(name, folder):
    make, targets = LAYOUTS[name]
    make(folder := folder / "checkpoint")

    def read():
        json_bytes(describe(Opening().model(folder)))
        for target in targets.split():
            reloom.convert(folder, folder.parent / "out", target, dry_run=True)

    specimen = Specimen(folder, read)
    # Opening reads no tensor's bytes, and the containers' own specimens cover the outer layers.
    files = [f for f in specimen.files if f.suffix != ".distcp" and ".data-" not in f.name]
    files = [f for f in files if f.name not in ("out", "meta") or f.parent.name.endswith("_0")]
    specimen.surfaces = [surfaces_of(file)[-1] for file in files]
    return specimen
