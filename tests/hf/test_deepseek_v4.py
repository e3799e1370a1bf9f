"""DeepSeek-V4 as it is published: block FP8, experts in FP4, and scales in E8M0 that are called `scale`."""

import re

import pytest
import torch
import transformers

import reloom
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.models import loaded, saved

SIZES = {"hidden_size": 64, "moe_intermediate_size": 96, "q_lora_rank": 32, "o_lora_rank": 8}
EXPERT = "layers.1.ffn.experts.2.w1"
IN_FP4 = re.compile(r".*\.experts\.\d+\.w[123]\.weight")
IN_FP8 = re.compile(r".*\.(shared_experts\.w[123]|attn\.(wq_a|wq_b|wkv|wo_a|wo_b))\.weight")


@pytest.fixture
def plain(tmp_path):
    reloom.convert(saved(tmp_path / "saved", "deepseek_v4", **SIZES), tmp_path / "plain")
    (tmp_path / "plain" / "reloom.json").unlink()
    return tmp_path / "plain"


@pytest.fixture
def published(plain):
    """With random codes and scales."""
    reloom.convert(plain, folder := plain.with_name("published"))
    (folder / "reloom.json").unlink()
    torch.manual_seed(5)
    with editing_tensors(folder) as tensors:
        for name, weight in list(tensors.items()):
            if IN_FP4.fullmatch(name):
                codes = torch.randint(-128, 128, (len(weight), weight.shape[1] // 2), dtype=torch.int8)
                grid = (len(weight), weight.shape[1] // 32)
            elif IN_FP8.fullmatch(name):
                codes, grid = (weight * 40).to(torch.float8_e4m3fn), [side // 16 for side in weight.shape]
            else:
                continue
            exponents = torch.randint(119, 124, grid, dtype=torch.uint8)
            tensors[name], tensors[name[:-6] + "scale"] = codes, exponents.view(torch.float8_e8m0fnu)
    with editing_json(folder / "config.json") as config:
        config["expert_dtype"] = "fp4"
        config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
        config["quantization_config"] |= {"activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    return folder


def dequantised_by_transformers(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return model.state_dict()


def test_it_has_the_values_that_transformers_reads(published, tmp_path):
    reloom.convert(published, tmp_path / "run", "megatron", ep=2, dtype="fp32")
    reloom.convert(tmp_path / "run", tmp_path / "out")
    assert_same_tensors(loaded(tmp_path / "out").state_dict(), dequantised_by_transformers(published))
    assert not {"expert_dtype", "quantization_config"} & config_of(tmp_path / "out").keys()


def test_a_fine_tune_is_written_and_streamed_like_it(plain, published, tmp_path):
    reloom.convert(plain, out := tmp_path / "out", like=published, check=True)
    written, theirs = tensors_in(out), tensors_in(published)
    assert {n: (t.dtype, t.shape) for n, t in written.items()} == {
        n: (t.dtype, t.shape) for n, t in theirs.items()
    }
    assert config_of(out)["expert_dtype"] == "fp4"
    read = dequantised_by_transformers(out)
    for name, weight in loaded(plain).state_dict().items():
        assert (read[name] - weight).float().norm() <= 0.15 * weight.float().norm(), name
    for name, streamed in reloom.stream(plain, like=published):
        assert torch.equal(streamed.view(torch.uint8), written.pop(name).view(torch.uint8)), name
    assert not written


def test_like_a_release_whose_experts_are_fp8_says_so(plain, published, tmp_path):
    """vLLM takes them for FP4 unless the config does."""
    with editing_tensors(published) as tensors:
        for name in [name for name, codes in tensors.items() if codes.dtype == torch.int8]:
            codes = tensors[name] = torch.ones(len(tensors[name]), 2 * tensors[name].shape[1]).to(
                torch.float8_e4m3fn
            )
            tensors[name[:-6] + "scale"] = torch.ones([side // 16 for side in codes.shape])
    with editing_json(published / "config.json") as config:
        config["expert_dtype"] = "fp8"
    reloom.convert(plain, tmp_path / "out", like=published)
    assert config_of(tmp_path / "out")["expert_dtype"] == "fp8"
    assert torch.int8 not in {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()}


def test_quantising_it_again_keeps_its_values(published, tmp_path):
    reloom.convert(published, tmp_path / "out", like=published)
    assert reloom.diff(published, tmp_path / "out").equal


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{EXPERT}.scale"), "its scales, .*, are missing"),
        (
            lambda tensors: tensors.update({f"{EXPERT}.scale": torch.ones(96, 2)}),
            "one float8_e8m0fnu for every",
        ),
        (lambda tensors: tensors.update({f"{EXPERT}.weight": torch.ones(96, 64)}), "belong to no FP8 weight"),
    ],
    ids=["missing", "of another dtype", "unused"],
)
def test_scales_that_do_not_fit_are_refused(change, cause, published):
    with editing_tensors(published) as tensors:
        change(tensors)
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.open(published)


def test_the_usual_fp8_is_not_guessed_for_it(plain, tmp_path):
    with pytest.raises(reloom.ReloomError, match="Use --like"):
        reloom.convert(plain, tmp_path / "out", quantize="fp8")
