"""vLLM loads `--to consolidated` in Mistral's format. It alone of the makers' loaders has YaRN."""

import pytest

import reloom
from tests.files import editing_json
from tests.frameworks.engines.judge import gap, log_probabilities
from tests.frameworks.engines.sizes import TOKENS, in_transformers, wide
from tests.frameworks.engines.test_families import TOLERANCE
from tests.models import YARN

_OPTIONS = {"dtype": "float32", "config_format": "mistral", "load_format": "mistral"}
_YARN = YARN | {"original_max_position_embeddings": 8, "factor": 16.0, "beta_fast": 4.0, "beta_slow": 0.5}
_GROWING = _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
CASES = {
    "window": ("mistral", {"tie_word_embeddings": True}),
    "yarn": ("mistral", {"rope_scaling": _YARN, "sliding_window": None}),
    "growing": ("ministral3", {"rope_parameters": _GROWING}),
}


@pytest.mark.parametrize("name", CASES)
def test_vllm_computes_what_transformers_does_in_both_directions(name, vllm, tmp_path):
    model, out = wide(CASES[name][0], **CASES[name][1]), tmp_path / "out"
    model.save_pretrained(tmp_path / "in")
    reloom.convert(
        tmp_path / "in", out, "consolidated", check=True, max_shard_size="1MB" if name == "yarn" else None
    )
    (out / "reloom.json").unlink()
    wanted = log_probabilities(model, TOKENS)
    assert gap(vllm.log_probabilities(out, TOKENS, **_OPTIONS), wanted).max() < TOLERANCE
    if name == "growing":
        with editing_json(out / "params.json") as params:
            del params["yarn"]["apply_scale"]
        before, wanted = wanted, vllm.log_probabilities(out, TOKENS, **_OPTIONS)
        assert gap(before, wanted).max() > 10 * TOLERANCE
    reloom.convert(out, tmp_path / "back")
    assert gap(in_transformers(tmp_path / "back"), wanted).max() < TOLERANCE
