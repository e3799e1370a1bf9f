"""transformers 4 reads the families that have tests of their own, where it has them."""

from pathlib import Path

import pytest
import torch

import reloom
from tests.frameworks.environments import run_in
from tests.frameworks.transformers4.test_configs import TOLERANCE
from tests.models import loaded, saved, token_ids

RECIPES = [
    "deepseek_v2",
    "nemotron",
    "smollm3",
    "seed_oss",
    "ernie4_5",
    "gpt_neox",
    "olmoe",
    "olmo2",
    "olmo3",
    "flex_olmo",
    "exaone4",
    "falcon_h1",
    "ernie4_5_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gemma3",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "glm4v_moe",
    "mistral3-mistral",
]
# transformers 4 and 5 differ in these: in YaRN's scale of the softmax, and in whether SDPA caps the scores.
SETTINGS = {"deepseek_v2": {"rope_scaling": None}, "gemma2": {"attn_logit_softcapping": None}}
TOKENS = token_ids(90)  # which are no image's


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers4")
    for recipe in RECIPES:
        source = saved(folder / recipe / "source", recipe, **SETTINGS.get(recipe, {}))
        reloom.convert(source, folder / recipe / "written")
    torch.save(TOKENS, folder / "tokens.pt")
    run_in("transformers4", Path(__file__).with_name("run_and_save.py"), folder)
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_computes_the_same_and_saves_the_same_model(recipe, folder):
    wanted = loaded(folder / recipe / "source")(input_ids=TOKENS).logits
    assert (torch.load(folder / recipe / "output.pt") - wanted).abs().max() < TOLERANCE
    assert reloom.diff(folder / recipe / "saved", folder / recipe / "source").equal
