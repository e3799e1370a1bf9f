"""Quantised output and further quantised sources, against torch, transformers and compressed-tensors."""

import pickle
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import reloom
from reloom.layouts.hf.reading import stored_tensors
from reloom.quant.block_fp8 import BlockFp8
from reloom.quant.compressed_tensors import Grouped
from reloom.quant.mxfp4 import Mxfp4Experts
from reloom.storage.location import Location
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, run_main, tensors_in
from tests.hf.test_fp8 import SCALE, UP, quantise
from tests.models import build, loaded

GPT_OSS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
IN_BLOCKS = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 2}
DOWN = "model.layers.0.mlp.experts.down_proj"


def saved(folder, recipe, **sizes):
    build(recipe, **sizes).bfloat16().save_pretrained(folder)
    return folder


def assert_quantised_as_torch_would(source, output, block, scale_dtype=torch.float32):
    for name in (name.removesuffix(SCALE) for name in output if name.endswith(SCALE)):
        cells = [band.split(block[1], 1) for band in source[name].float().split(block[0])]
        scales = torch.tensor([[cell.abs().max() / 448 or 1 for cell in band] for band in cells]).to(
            scale_dtype
        )
        each = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        scaled = source[name].float() / each[: source[name].shape[0], : source[name].shape[1]]
        assert torch.equal(output[name + SCALE], scales)
        assert torch.equal(
            output[name].view(torch.uint8), scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        )


def test_transformers_loads_fp8(tmp_path):
    source = saved(tmp_path / "in", "qwen3_moe", **IN_BLOCKS, moe_intermediate_size=128, num_experts=4)
    report = reloom.convert(source, tmp_path / "out", quantize="fp8", check=True)
    assert "relative error of 2." in report.changes[0]
    output = tensors_in(tmp_path / "out")
    assert {name for name in output if name + SCALE in output} == {
        n for n in output if n.endswith("_proj.weight")
    }
    assert_quantised_as_torch_would(tensors_in(source), output, (128, 128))
    reloom.convert(tmp_path / "out", tmp_path / "plain", dtype="fp32")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    assert_same_tensors(model.state_dict(), loaded(tmp_path / "plain").state_dict())
    assert reloom.diff(tmp_path / "out", tmp_path / "plain").equal


@pytest.mark.parametrize("recipe", ["gemma3", "qwen2_5_vl", "qwen3_vl", "mistral3"])
def test_fp8_spares_a_vision_tower(recipe, tmp_path):
    source = saved(tmp_path / "in", recipe)
    reloom.convert(source, tmp_path / "out", quantize="fp8", check=True)
    output = tensors_in(tmp_path / "out")
    in_language_model = {n for n in output if n.endswith("_proj.weight") and "vis" not in n}
    assert {name for name in output if f"{name}_scale" in output} == in_language_model != set()
    reloom.convert(tmp_path / "out", tmp_path / "plain", dtype="fp32")
    plain = loaded(tmp_path / "plain")
    model, info = type(plain).from_pretrained(tmp_path / "out", dtype=torch.float32, output_loading_info=True)
    assert_holds_the_weights_of(plain, model, info)


def assert_holds_the_weights_of(plain, model, info):
    assert not any(info.values())
    assert_same_tensors(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("seed", range(4))
def test_sides_that_blocks_do_not_fill_are_scaled_by_row(seed, tmp_path):
    chance = random.Random(seed)
    odd = [{"hidden_size": 192}, {"intermediate_size": 320}, {"head_dim": 32}, {"head_dim": 96}][seed]
    source = saved(tmp_path / "in", chance.choice(["llama-tied", "qwen3", "mistral"]), **IN_BLOCKS | odd)
    assert "scale for each row" in reloom.convert(source, tmp_path / "out", quantize="fp8").warnings[0]
    assert not reloom.convert(source, tmp_path / "asked", quantize="fp8-row").warnings
    assert_same_tensors(tensors_in(tmp_path / "asked"), tensors_in(tmp_path / "out"))
    reloom.convert(tmp_path / "out", tmp_path / "plain", dtype="fp32")
    found = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert_holds_the_weights_of(loaded(tmp_path / "plain"), *found)


def test_short_blocks_zeros_and_quantising_again(tmp_path):
    source = saved(tmp_path / "in", "deepseek_v3", hidden_size=130, intermediate_size=260)
    with editing_tensors(source) as tensors:
        tensors[UP][:128] = 0
    quantise(like := shutil.copytree(source, tmp_path / "like"), [128, 128])
    status, _, errors = run_main("convert", source, tmp_path / "out", "--like", like)
    assert status == 2 and "misread-form" in errors and "--quantize fp8 scales by row" in errors
    assert not run_main("convert", source, tmp_path / "advised", "--quantize", "fp8")[0]
    knowingly = {"like": like, "accept": ["misread-form"]}
    reloom.convert(source, tmp_path / "out", check=True, **knowingly)
    output = tensors_in(tmp_path / "out")
    assert_quantised_as_torch_would(tensors_in(source), output, (128, 128))
    reloom.convert(tmp_path / "out", tmp_path / "run", "megatron")
    for again in ("out", "run"):
        reloom.convert(tmp_path / again, tmp_path / f"{again}-again", **knowingly)
        assert_same_tensors(tensors_in(tmp_path / f"{again}-again"), output)


def test_transformers_dequantises_mxfp4_to_the_nearest_values(tmp_path):
    source = saved(tmp_path / "in", "gpt_oss", **GPT_OSS)
    reloom.convert(source, tmp_path / "out", quantize="mxfp4", check=True)
    output, levels = tensors_in(tmp_path / "out"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in (DOWN, DOWN.replace("down", "gate_up")):
        got = convert_moe_packed_tensors(output[f"{name}_blocks"], output[f"{name}_scales"])
        got, wanted = (t.float().transpose(1, 2).reshape(-1, 32) for t in (got, tensors_in(source)[name]))
        scales = (wanted.abs().amax(1, keepdim=True) / 6).log2().ceil().exp2()
        least = (wanted.abs()[..., None] - scales[..., None] * levels).abs().amin(-1)
        assert torch.equal((got - wanted).abs(), least)
    reloom.convert(tmp_path / "out", tmp_path / "again", like=tmp_path / "out")
    assert reloom.diff(tmp_path / "out", tmp_path / "again").equal


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_the_worst_error_is_that_of_all_values(scheme, tmp_path):
    name = UP if scheme == "fp8" else DOWN
    sizes = IN_BLOCKS | {"intermediate_size": 384} if scheme == "fp8" else GPT_OSS
    source = saved(tmp_path / "in", "qwen3" if scheme == "fp8" else "gpt_oss", **sizes)
    with editing_tensors(source) as tensors:  # beyond the sample: values that lie midway between two codes
        tensors[name][-1] = 128 * (1.0625 if scheme == "fp8" else 5)
        tensors[name][-1, ::32] = 128 * (1.75 if scheme == "fp8" else 6)
    report = reloom.convert(source, tmp_path / "out", quantize=scheme, check=True)
    reloom.convert(tmp_path / "out", tmp_path / "plain", dtype="fp32")
    before, after = tensors_in(source), tensors_in(tmp_path / "plain")
    error, worst = max(((after[n] - t).norm() / t.norm(), n) for n, t in before.items())
    assert worst == name
    assert report.changes[0].endswith(f"worst relative error of {error:.1%}, in {name}")
    assert "sampled" in reloom.convert(source, tmp_path / "dry", quantize=scheme, dry_run=True).changes[0]


def test_every_bfloat16_and_its_neighbours_round_as_in_torch(tmp_path):
    exact = torch.arange(0x43E1, dtype=torch.int32) << 16  # up to 448
    values = torch.cat([exact, exact[:-1] + 1, exact[1:] - 1]).view(torch.float32)
    save_file({"w": torch.stack([values, -values])}, tmp_path / "model.safetensors")
    codes = BlockFp8((2, len(values))).encode("w", stored_tensors(Location.of(tmp_path))["w"]).stored["w"]
    wanted = torch.stack([values, -values]).to(torch.float8_e4m3fn)
    assert np.array_equal(codes.read().view(np.uint8), wanted.view(torch.uint8))


def test_any_window_of_codes_and_scales(tmp_path):
    tensors = stored_tensors(Location.of(saved(tmp_path / "in", "gpt_oss", **GPT_OSS)))
    results = (
        Mxfp4Experts().encode(DOWN, tensors[DOWN]),
        BlockFp8((7, 5)).encode("head", tensors["lm_head.weight"]),
    )
    forms = [(True, (1, 32)), (False, (1, 0)), (False, (0, 0))]
    results += tuple(
        Grouped(*form, np.dtype("f2")).encode("head", tensors["lm_head.weight"]) for form in forms
    )
    for tensor in (t for result in results for t in (result.values, *result.stored.values())):
        starts = tuple(size // 3 for size in tensor.shape)
        sizes = tuple(size // 2 or 1 for size in tensor.shape)
        part = pickle.loads(pickle.dumps(tensor.window(starts, sizes))).read()
        assert np.array_equal(
            part, tensor.read()[tuple(slice(a, a + b) for a, b in zip(starts, sizes, strict=True))]
        )


def test_like_copies_the_scheme_and_the_choice_of_tensors(tmp_path):
    source, like = (
        saved(tmp_path / name, "qwen3", hidden_size=32, intermediate_size=48) for name in ("in", "like")
    )
    quantise(like, [8, 16], torch.bfloat16)
    with editing_tensors(like) as tensors:
        tensors[UP] = tensors[UP].bfloat16()
        del tensors[UP + SCALE]
    reloom.convert(source, tmp_path / "out", like=like, check=True)
    output = tensors_in(tmp_path / "out")
    assert {n: (t.shape, t.dtype) for n, t in output.items()} == {
        n: (t.shape, t.dtype) for n, t in tensors.items()
    }
    assert config_of(tmp_path / "out")["quantization_config"] == config_of(like)["quantization_config"]
    assert_quantised_as_torch_would(tensors_in(source), output, (8, 16), torch.bfloat16)
    with editing_json(like / "config.json") as config:
        config["quantization_config"]["scale_fmt"] = "ue8m0"
    reloom.convert(source, tmp_path / "powers", like=like, check=True)
    scales = [t.float().log2() for name, t in tensors_in(tmp_path / "powers").items() if name.endswith(SCALE)]
    assert scales and all(torch.equal(t, t.round()) for t in scales)


def test_what_cannot_be_quantised_is_refused(hf_folder, tmp_path):
    source = hf_folder("qwen3")

    def refused(cause, source=source, **options):
        with pytest.raises(reloom.ReloomError, match=cause):
            reloom.convert(source, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()

    refused("no form in which a qwen3 is loaded as mxfp4", quantize="mxfp4")
    refused("is not quantised", like=source)
    refused("no meaning for --to megatron", to="megatron", quantize="fp8")
    refused("multiple of 32", saved(tmp_path / "oss", "gpt_oss"), quantize="mxfp4")
    refused("Use --quantize mxfp4", tmp_path / "oss", quantize="fp8")
    quantise(like := saved(tmp_path / "like", "qwen3", num_hidden_layers=1), [8, 8])
    refused("another kind of model", like=like)
    for value in (torch.nan, -torch.inf):
        with editing_tensors(source) as tensors:
            tensors[UP][-1, -1] = value
        refused(f"{UP} holds NaN or infinity", quantize="fp8")


each_form = pytest.mark.parametrize(
    "weights",
    [
        {"type": "float", "num_bits": 8, "strategy": "tensor"},
        {"type": "float", "num_bits": 8, "strategy": "channel"},
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [8, 4]},
        {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 4},
        {"type": "int", "num_bits": 4, "strategy": "channel"},
    ],
    ids=lambda weights: f"{weights['type']} {weights['strategy']}",
)


@each_form
def test_compressed_tensors_is_read_as_it_reads_itself(weights, tmp_path):
    source = saved(tmp_path / "in", "qwen3", intermediate_size=40 if weights["type"] == "float" else 44)
    generator, is_int = torch.Generator().manual_seed(4), weights["type"] == "int"
    with editing_tensors(source) as tensors:
        wanted = {name: tensor.float() for name, tensor in tensors.items()}
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            grids = {
                "tensor": (1,),
                "channel": (rows, 1),
                "group": (rows, columns // 4),
                "block": (rows // 8, columns // 4),
            }
            scales = tensors[f"{name}_scale"] = torch.rand(grids[weights["strategy"]], generator=generator)
            codes = (tensors.pop(name) * 20).clamp(-8, 7).to(torch.int8 if is_int else torch.float8_e4m3fn)
            wanted[name] = dequantize(codes, scales, args=QuantizationArgs(**weights))
            if is_int:
                tensors[f"{name}_packed"] = pack_to_int32(codes, 4).contiguous()
                tensors[f"{name}_shape"] = torch.tensor(codes.shape)
            else:
                tensors[name], tensors[name.replace("weight", "input_scale")] = codes, torch.ones(1)
    described = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": dict(weights)}},
    }
    described["format"] = "pack-quantized" if is_int else "float-quantized"
    configs = [described] + [{"quant_method": "fp8"}] * (not is_int and weights["strategy"] != "block")
    for number, described in enumerate(configs):
        with editing_json(source / "config.json") as config:
            config["quantization_config"] = described
        reloom.convert(source, tmp_path / f"run{number}", "megatron-legacy", tp=2, dtype="fp32")
        reloom.convert(tmp_path / f"run{number}", tmp_path / f"out{number}")
        assert_same_tensors(tensors_in(tmp_path / f"out{number}"), wanted)
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = configs[0] | {
            "config_groups": {"a": {"weights": weights | {"symmetric": False}}}
        }
    with pytest.raises(reloom.ReloomError, match="asymmetric"):
        reloom.open(source)


@each_form
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_like_a_model_that_compressed_tensors_saved(weights, tmp_path):
    is_int = weights["type"] == "int"
    source = saved(tmp_path / "in", "qwen3", intermediate_size=44 if is_int else 40, num_hidden_layers=2)
    model, like, out = loaded(source), tmp_path / "like", tmp_path / "out"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*k_proj"])
    )
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.fill_(0.5)
    compressor = ModelCompressor.from_pretrained_model(
        model, quantization_format="pack-quantized" if is_int else "float-quantized"
    )
    compressor.compress_model(model)
    model.save_pretrained(like)
    compressor.update_config(like)

    report = reloom.convert(source, out, like=like, dtype="fp32", check=True)
    output, theirs = tensors_in(out), tensors_in(like)
    assert {n: (t.shape, t.dtype) for n, t in output.items()} == {
        n: (t.shape, t.dtype) for n, t in theirs.items()
    }
    plain = transformers.CompressedTensorsConfig(run_compressed=False)
    got = transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=plain).state_dict()
    args, errors = QuantizationArgs(**weights), []
    for name, exact in loaded(source).state_dict().items():
        if (scales := output.get(f"{name}_scale")) is not None:
            assert torch.equal(got[name], fake_quantize(exact, scales, None, args))
            assert got[name].abs().max() == pytest.approx(exact.abs().max())
            errors.append(((got[name] - exact).norm() / exact.norm(), name))
    assert report.changes[-1].endswith("worst relative error of {:.1%}, in {}".format(*max(errors)))
    reloom.convert(like, tmp_path / "kept", like=like)
    assert_same_tensors(tensors_in(tmp_path / "kept"), theirs)
    reloom.convert(out, tmp_path / "run", "megatron", dtype="fp32")
    reloom.convert(tmp_path / "run", tmp_path / "again", like=like)
    torch.testing.assert_close(*(reloom_values(tmp_path / n) for n in ("again", "out")), rtol=2e-7, atol=0)

    with editing_tensors(like) as tensors:
        tensors[UP.replace("weight", "input_scale")] = torch.ones(1)
    with pytest.raises(reloom.ReloomError, match="need calibration data"):
        reloom.convert(source, tmp_path / "static", like=like)


def reloom_values(folder):
    reloom.convert(folder, plain := folder.with_name(f"{folder.name}-plain"), dtype="fp32")
    return tensors_in(plain)
