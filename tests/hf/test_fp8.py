"""Block-FP8 sources, against torch's own arithmetic."""

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.models import build, loaded, randomised

SCALE = "_scale_inv"


def quantise(folder, block, scale_dtype=torch.float32):
    """Makes each projection FP8 with random scales. Returns what they all stand for, in float32."""
    generator, (height, width) = torch.Generator().manual_seed(2), block
    with editing_tensors(folder) as tensors:
        products = dict(tensors)
        for name in [name for name in tensors if "_proj" in name and tensors[name].ndim > 1]:
            *experts, rows, columns = tensors[name].shape
            grid = (*experts, -(-rows // height), -(-columns // width))
            scales = tensors[name + SCALE] = (torch.rand(grid, generator=generator) / 300).to(scale_dtype)
            codes = tensors[name] = (tensors[name] * 300).clamp(-448, 448).to(torch.float8_e4m3fn)
            each = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)
            products[name] = codes.float() * each[..., :rows, :columns]
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return products


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_weight_has_its_own_grid_with_short_last_blocks(dtype, scale_dtype, tmp_path):
    sizes = {"hidden_size": 130, "intermediate_size": 130, "num_attention_heads": 2, "head_dim": 66}
    build("qwen3", **sizes, num_hidden_layers=1).save_pretrained(tmp_path / "in")
    products = quantise(tmp_path / "in", [128, 128], scale_dtype)
    reloom.convert(tmp_path / "in", tmp_path / "run", "megatron-legacy", tp=2, dtype=dtype)
    reloom.convert(tmp_path / "run", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), {name: t.to(dtype) for name, t in products.items()})


def test_the_default_is_bfloat16_and_is_said(hf_folder, tmp_path):
    source = hf_folder("deepseek_v3")
    products = quantise(source, [8, 5])
    assert "bfloat16" in reloom.convert(source, tmp_path / "out").changes[0]
    wanted = {name: t.bfloat16() if name + SCALE in tensors_in(source) else t for name, t in products.items()}
    assert_same_tensors(tensors_in(tmp_path / "out"), wanted)
    assert "quantization_config" not in config_of(tmp_path / "out")


def test_fused_experts(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path / "in", save_original_format=False)
    products = quantise(tmp_path / "in", [16, 16])
    reloom.convert(tmp_path / "in", tmp_path / "out", dtype="fp32")
    assert_same_tensors(loaded(tmp_path / "out").state_dict(), products)


def test_a_family_without_a_table(tmp_path):
    sizes = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1}
    randomised("CohereForCausalLM", **sizes, head_dim=4).save_pretrained(tmp_path / "in")
    products = quantise(tmp_path / "in", [16, 16])
    reloom.convert(tmp_path / "in", tmp_path / "out", dtype="fp32")
    assert_same_tensors(tensors_in(tmp_path / "out"), products)


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(UP + SCALE), "are missing"),
        (lambda tensors: tensors.update({UP: tensors[UP].float()}), "belong to no FP8 weight"),
        (lambda tensors: tensors.update({UP + SCALE: torch.ones(2, 3)}), r"scales of \[3, 2\]"),
    ],
    ids=["missing", "unused", "another grid"],
)
def test_scales_that_do_not_fit_are_refused(change, cause, hf_folder):
    quantise(source := hf_folder("qwen3"), [16, 16])
    with editing_tensors(source) as tensors:
        change(tensors)
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.open(source)


@pytest.mark.parametrize("method", ["gptq", "awq", "mxfp4", "bitsandbytes"])
def test_other_quantisations_are_refused_by_name(method, hf_folder):
    source = hf_folder("qwen3")
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": method}
    assert (
        "quantization_config" not in reloom.open(source).hf_config()
    )  # It is left over from before dequantising.
    with editing_tensors(source) as tensors:
        tensors[UP] = tensors[UP].view(torch.uint8)
    with pytest.raises(reloom.ReloomError, match=f"quantised with {method}"):
        reloom.open(source)


def test_a_scheme_within_the_text_config_is_followed(hf_folder):
    quantise(source := hf_folder("gemma3"), [8, 8])
    with editing_json(source / "config.json") as config:
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
    model = reloom.open(source)
    assert "dequantised" in model.remarks.changes[0].text and "quant_method" not in str(model.hf_config())
