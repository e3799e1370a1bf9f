"""The lines of the RL guide that hand a stream to vLLM."""

import pytest

import reloom
from tests.frameworks.engines.judge import gap
from tests.frameworks.engines.sizes import TOKENS, in_transformers, wide
from tests.frameworks.guides.test_guides import blocks

_FP8 = ', "quantize": "fp8-row"'


@pytest.mark.parametrize(("recipe", "quantize"), [("llama-tied", None), ("qwen3", "fp8-row")])
def test_the_engine_serves_the_trained_weights(recipe, quantize, vllm, tmp_path):
    [_, (_, code)] = blocks("docs/guides/hand-over-in-rl.md")
    assert _FP8 in code
    wide(recipe, num_hidden_layers=4).save_pretrained(source := tmp_path / "source")
    code = code if quantize else code.replace(_FP8, "")
    got = vllm.call("following_the_guide", code=code, source=source, folder=tmp_path, tokens=TOKENS)
    reloom.convert(tmp_path / "trained", tmp_path / "sent", dtype="bf16", quantize=quantize)
    reloom.convert(tmp_path / "sent", tmp_path / "plain", dtype="fp32")
    assert gap(got, in_transformers(tmp_path / "plain")).mean() < 0.1
    assert gap(got, in_transformers(source)).mean() > 1
