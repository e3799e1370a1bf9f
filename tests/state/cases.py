"""The golden cases that come with their live optimizer's state."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from reloom.families.hf_names import hf_named
from reloom.opening.checkpoints import Opening

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = sorted(path.name for kind in ("fsdp", "state", "universal") for path in GOLDEN.glob(f"{kind}-*"))
# The runs decay other weights than some targets do, and only Megatron's record their samples.
RESUMING = {"optimizer": True, "accept": ["weight-decay", "schedule-restarts"]}
# Each way of reading the state, to one of the layouts that take it.
RELAYS = [
    ("fsdp-qwen3moe-w3", "megatron"),
    ("state-megatron-llama-dp-reshardable", "torchtitan"),
    ("state-megatron-llama-legacy-tp2", "deepspeed-universal"),
    ("state-zero3-qwen3-tied-w3", "hf"),
    ("state-trainer-llama", "dcp"),
]


def described(name):
    return json.loads((GOLDEN / name / "case.json").read_text())


def checkpoint(name):
    return GOLDEN / name / "checkpoint"


def unrecorded(name):
    case = described(name)
    if case.get("needs_config"):
        return {"config": GOLDEN / name / "config.json"}
    return {"set": {"vocab_size": case["vocab_size"]}} if "vocab_size" in case else {}


def assert_has_the_state_of(name, folder, **reading):
    model, run = Opening(optimizer=True, **reading).model(folder), described(name)["optimizer"]
    wanted = load_file(GOLDEN / name / "expected.safetensors")
    for kind, values in {"master": {}, **model.training.moments}.items():
        for stored, (tensor, _) in hf_named(model.holding(values)).items():
            assert np.array_equal(tensor.read(), wanted[f"{kind}.{stored}"]), (kind, stored)
    assert model.training.step == model.training.iteration == run["step"]
    for group in model.training.groups:
        assert np.allclose(
            [group.lr, *group.own["betas"], group.own["eps"]], [run["lr"], *run["betas"], run["eps"]], atol=0
        )
