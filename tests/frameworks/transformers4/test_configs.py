"""transformers 4 reads what reloom writes as transformers 5 does, and reloom reads what it saves."""

from pathlib import Path

import pytest
import torch

import reloom
from tests.frameworks.environments import run_in
from tests.megatron.runs import DECODERS
from tests.models import first_output, loaded, saved, token_ids

RECIPES = [*DECODERS, "megatron-bert"]
TOLERANCE = 2e-5
SETTINGS = {"gpt_oss": {"swiglu_limit": 7.0}}  # which is a constant in transformers 4's code
LONGROPE = {
    "head_dim": 6,
    "partial_rotary_factor": 1.0,
    "original_max_position_embeddings": 8,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """By way of Megatron and without the report, so that reloom itself composes each config."""
    folder = tmp_path_factory.mktemp("transformers4")
    for recipe in RECIPES:
        source = saved(folder / recipe / "source", recipe, **SETTINGS.get(recipe, {}))
        reloom.convert(source, folder / recipe / "run", "megatron")
        (folder / recipe / "run" / "reloom.json").unlink()
        reloom.convert(folder / recipe / "run", folder / recipe / "written")
    reloom.convert(saved(folder / "longrope" / "source", "phi3", **LONGROPE), folder / "longrope" / "written")
    saved(folder / "control" / "written", "qwen2")
    torch.save(token_ids(), folder / "tokens.pt")
    run_in("transformers4", Path(__file__).with_name("run_and_save.py"), folder)
    return folder


@pytest.mark.parametrize("recipe", [*RECIPES, "longrope"])
def test_it_computes_the_same(recipe, folder):
    wanted = first_output(loaded(folder / recipe / "source"))
    assert (torch.load(folder / recipe / "output.pt") - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_it_saves_is_the_same_model(recipe, folder):
    assert reloom.diff(folder / recipe / "saved", folder / recipe / "source").equal


def test_control_it_misreads_the_rope_settings_that_transformers_5_saves(folder):
    wanted = first_output(loaded(folder / "control" / "written"))
    assert (torch.load(folder / "control" / "output.pt") - wanted).abs().max() > 100 * TOLERANCE
