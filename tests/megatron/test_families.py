"""The families that have tests of their own, between Hugging Face and Megatron, with no Megatron installed."""

import pytest

import reloom
from tests.files import editing_json
from tests.megatron.runs import FORMATS, assert_holds, written
from tests.models import MORE_RECIPES

# Megatron's args do not tell these from an earlier family, which computes the same.
READ_AS_ANOTHER = {"hy_v3", "qwen3_5_moe_text"}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", MORE_RECIPES)
def test_the_checkpoint_alone_gives_the_model_back(recipe, to, hf_folder):
    source = hf_folder(recipe)
    named = {"set": {"model_type": recipe}} if recipe in READ_AS_ANOTHER else {}
    assert_holds(written(source, to, tp=2, pp=2), source, **named)


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("deepseek_v2", {"num_experts_per_tok": 4}, "router_group_score_experts is 1, but would become 2"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("gpt_neox", {"use_parallel_residual": True}, "use_parallel_residual"),
    ],
)
def test_a_setting_with_no_counterpart_is_refused(recipe, settings, cause, hf_folder, tmp_path):
    source = hf_folder(recipe)
    with editing_json(source / "config.json") as config:
        config |= settings
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(source, tmp_path / "run", "megatron")
