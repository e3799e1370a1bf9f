"""Each written form in vLLM and mlx-lm, against the values that it stands for."""

import pytest

import reloom
from tests.files import editing_tensors
from tests.frameworks.engines.judge import gap
from tests.frameworks.engines.sizes import TOKENS, in_transformers, wide
from tests.models import YARN

ALIGNED = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 2}
# As in SmolLM2, the keys begin within a block of the joined matrix, which has as many blocks as its parts.
UNALIGNED = ALIGNED | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}


def source_of(folder, recipe, sizes):
    """Its rows differ much in size, so that a scale on the wrong rows shows."""
    wide(recipe, **sizes).save_pretrained(folder)
    with editing_tensors(folder) as tensors:
        for name in tensors:
            tensors[name] *= 0.2 if "k_proj.w" in name else 1
    return folder


def served_gap(vllm, folder):
    reloom.convert(folder, plain := folder.with_name("plain"), dtype="fp32")
    return gap(
        vllm.log_probabilities(folder, TOKENS, language_model_only=True), in_transformers(plain)
    ).mean()


@pytest.mark.parametrize("method", ["fp8", "fp8-row", "int4", "nvfp4"])
@pytest.mark.parametrize(
    ("recipe", "sizes"), [("llama", UNALIGNED), ("gemma3", ALIGNED)], ids=["unaligned", "tower"]
)
def test_vllm_serves_the_values_that_reloom_reads(recipe, sizes, method, vllm, tmp_path):
    reloom.convert(source_of(tmp_path / "in", recipe, sizes), tmp_path / "out", quantize=method, dtype="bf16")
    assert served_gap(vllm, tmp_path / "out") < 0.1


def test_control_vllm_misreads_the_short_blocks_that_like_refuses(vllm, tmp_path):
    reloom.convert(source_of(tmp_path / "aligned", "llama", ALIGNED), tmp_path / "blocks", quantize="fp8")
    source = source_of(tmp_path / "in", "llama", UNALIGNED)
    with pytest.raises(reloom.ReloomError, match="misread-form"):
        reloom.convert(source, tmp_path / "out", like=tmp_path / "blocks")
    reloom.convert(source, tmp_path / "out", like=tmp_path / "blocks", dtype="bf16", accept=["misread-form"])
    assert served_gap(vllm, tmp_path / "out") > 0.3


def test_mlx_serves_mxfp4(mlx, tmp_path):
    wide("gpt_oss", swiglu_limit=7.0, rope_scaling=YARN).save_pretrained(tmp_path / "in")
    reloom.convert(tmp_path / "in", tmp_path / "out", quantize="mxfp4")
    reloom.convert(tmp_path / "out", tmp_path / "plain", dtype="fp32")
    assert (
        gap(mlx.log_probabilities(tmp_path / "out", TOKENS), in_transformers(tmp_path / "plain")).max() < 1e-3
    )
