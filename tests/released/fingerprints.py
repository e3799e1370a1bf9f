"""Hashes of what reloom writes for each golden case and recipe.

Record one in `judged.json` with `python -m tests.released.fingerprints RECIPE`, and only once the real Megatron has
computed transformers' logits from it.
"""

import contextlib
import hashlib
import json
import sys
import tempfile
from pathlib import Path

import torch

import reloom
from tests.files import GOLDEN, editing_tensors
from tests.megatron.runs import load_written_file
from tests.models import saved

FILE = Path(__file__).parent / "judged.json"

TARGETS = {
    "hf": {},
    "hf bf16": {"dtype": "bf16"},
    "megatron": {},
    "megatron sharded": {"tp": 2, "pp": 2, "impl": "local"},
    "megatron-legacy": {"tp": 2, "pp": 2},
    "megatron-legacy local": {"impl": "local"},
    "megatron-legacy grouped": {"tp": 2, "ep": 2, "etp": 1, "grouped_gemm": True},
    "deepspeed-kernel": {},
    "deepspeed-torch": {},
    "libai": {},
    "paddle": {},
    "tf-bert": {},
}
_ACCEPTED = ["stock-builder"]  # The release that builds these judged them.


def source_of(name, folder):
    """A golden case, or a recipe saved in `folder`, with the options that reading it needs."""
    if (GOLDEN / name).exists():
        config = GOLDEN / name / "config.json"
        return GOLDEN / name / "checkpoint", {"config": config} if config.exists() else {}
    generator = torch.Generator().manual_seed(0)
    with editing_tensors(saved(folder, name)) as tensors:
        for key in sorted(tensors):  # whole numbers, since `randn` varies with the CPU
            tensors[key] = torch.randint(-1 << 15, 1 << 15, tensors[key].shape, generator=generator) / (
                1 << 16
            )
    return folder, {}


def fingerprint(source, options, target, folder):
    """Each written file's hash. LiBai's two files a tensor count as one."""
    reloom.convert(source, folder, target.split()[0], **options, **TARGETS[target], accept=_ACCEPTED)
    digests = {}
    for file in sorted(file for file in folder.rglob("*") if file.is_file() and file.name != "reloom.json"):
        name = file.relative_to(folder).as_posix()
        group = "model_final" if name.startswith("model_final/") else name
        digests.setdefault(group, hashlib.sha256()).update(name.encode() + _content(file, target))
    return {name: digest.hexdigest()[:12] for name, digest in digests.items()}


def _content(file, target):
    if target.startswith("megatron") and file.suffix == ".pt":
        state = load_written_file(file)
        args = sorted(vars(state.pop("args")).items())
        return repr((args, _described(state))).encode()
    return file.read_bytes()


def _described(value):
    if isinstance(value, dict):
        return {key: _described(value[key]) for key in sorted(value)}
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, hashlib.sha256(value.flatten().view(torch.uint8).numpy()).hexdigest()
    return value


def record(names):
    found = recorded()
    for name in names or list(found):
        found[name] = {}
        with tempfile.TemporaryDirectory() as scratch:
            source, options = source_of(name, Path(scratch, "source"))
            for target in TARGETS:
                with contextlib.suppress(reloom.ReloomError):
                    found[name][target] = fingerprint(source, options, target, Path(scratch, target))
    lines = [
        f'"{name} to {to}": {json.dumps(digests)}' for name in found for to, digests in found[name].items()
    ]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def recorded():
    """By source, then by target."""
    by_source = {}
    for conversion, digests in json.loads(FILE.read_text()).items():
        name, target = conversion.split(" to ")
        by_source.setdefault(name, {})[target] = digests
    return by_source


if __name__ == "__main__":
    record(sys.argv[1:])
