"""`reloom merge` against what the real mergekit writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reloom
from tests.frameworks.environments import ENVIRONMENTS
from tests.making.conftest import moved
from tests.models import loaded, saved

RECIPES = ("llama", "phi3", "qwen3_moe")
# Each has reloom's keywords, and mergekit's method, weights and parameters.
CASES = {
    "mean": ({"weights": [1, 2, 5]}, "linear", [1, 2, 5], {}),
    "ema": ({"decay": 0.6}, "linear", [0.36, 0.24, 0.4], {}),
    "slerp": ({"weights": [7, 3]}, "slerp", [None, None], {"t": 0.3}),
    "task-arithmetic": (
        {"weights": [0.5, -1, 2], "scale": 0.7},
        "task_arithmetic",
        [0.5, -1, 2],
        {"lambda": 0.7},
    ),
    "ties": ({"weights": [1, 2, 0.5], "density": 0.3}, "ties", [1, 2, 0.5], {"density": 0.3}),
    "dare": ({"weights": [1, 0.5, 0.5], "density": 0.3}, "dare_linear", [1, 0.5, 0.5], {"density": 0.3}),
}
AGAINST_A_BASE = ("task-arithmetic", "ties", "dare")


def run_mergekit(configs):
    env = os.environ | {"PYTHONPATH": str(ENVIRONMENTS / "mergekit"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, Path(__file__).with_name("judge.py"), json.dumps(configs)], env=env, check=True
    )


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    root, configs = tmp_path_factory.mktemp("mergekit"), {}
    for recipe in RECIPES:
        base = (
            saved(root / recipe / "base", recipe, mlp_only_layers=[])
            if "moe" in recipe
            else saved(root / recipe / "base", recipe)
        )
        tuned = [moved(base, root / recipe / f"tuned-{n}", n) for n in range(3)]
        for name, (keywords, method, weights, parameters) in CASES.items():
            against = {"base": base} if name in AGAINST_A_BASE else {}
            reloom.merge(tuned[: len(weights)], root / recipe / name, method=name, **keywords, **against)
            models = [
                {"model": str(folder), "parameters": {"weight": weight} if weight else {}}
                for folder, weight in zip(tuned, weights, strict=False)
            ]
            config = {"merge_method": method, "models": models, "parameters": parameters, "dtype": "float32"}
            config |= {"base_model": str(against.get("base", tuned[0]))} if method != "linear" else {}
            configs[str(root / recipe / f"{name}-by-mergekit")] = config
    run_mergekit(configs)
    return root


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("method", [name for name in CASES if name != "dare"])
def test_the_same_values(merged, recipe, method):
    theirs = merged / recipe / f"{method}-by-mergekit"
    assert reloom.diff(merged / recipe / method, theirs, atol=5e-7).equal
    other = "ema" if method == "mean" else "mean"
    assert not reloom.diff(merged / recipe / other, theirs, atol=1e-3).equal


@pytest.mark.parametrize("recipe", RECIPES)
def test_dare_has_the_same_statistics(merged, recipe):
    def change_in(name):
        base, tensors = (loaded(merged / recipe / each).state_dict() for each in ("base", name))
        return torch.cat([(tensors[key] - base[key]).flatten() for key in sorted(base)])

    def statistics(name):
        change, first = change_in(name), change_in("tuned-0")
        return [
            float(each)
            for each in ((change != 0).float().mean(), change.std(), change @ first / (first @ first))
        ]

    assert statistics("dare") == pytest.approx(statistics("dare-by-mergekit"), rel=0.05)
    assert statistics("ties") != pytest.approx(statistics("dare-by-mergekit"), rel=0.2)
