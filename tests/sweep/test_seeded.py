"""A seeded part of the sweep. `python -m tests.sweep` runs all of it."""

from collections import Counter

import pytest

from tests.sweep import blueprints, saves

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "model_type", ["phimoe", "opt", "llava", "bart", "roberta", "qwen2_vl", "inkling2_text", "gemma3"]
)
def test_a_save_gives_the_sources_outputs_or_is_refused(model_type, tmp_path):
    counts = Counter()
    assert not list(saves.check(model_type, 1, 4, tmp_path, counts))
    assert counts["converted"] + counts["damage refused"] == 4, counts


@pytest.mark.parametrize(
    "model_type", ["falcon", "jamba", "llama4", "umt5", "whisper", "resnet", "parakeet_ctc"]
)
def test_the_catalogue_has_the_tensors_that_transformers_builds(model_type):
    counts = Counter()
    assert not list(blueprints.check(model_type, 1, 3, counts))
    assert counts["tensors"] > counts["tensors left open"]
