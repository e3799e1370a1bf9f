"""GPTQ, AWQ and ModelOpt's weights, each held to its own library's dequantiser."""

import importlib
import sys
import types

import pytest
import torch

import reloom
from tests.files import editing_json, editing_tensors, tensors_in
from tests.frameworks.environments import ENVIRONMENTS
from tests.hf.test_four_bits import assert_any_window_agrees
from tests.hf.test_fp8 import UP
from tests.models import saved

SIZES = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 16, "num_hidden_layers": 1}


def alone(name):
    """Imports one module without running its packages' `__init__`, which want a GPU and much else."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:count]), types.ModuleType(".".join(parts[:count])))
        package.__path__ = [str(ENVIRONMENTS.joinpath("quantisers", *parts[:count]))]
    return importlib.import_module(name)


@pytest.fixture
def judged(tmp_path, monkeypatch):
    """`quantise` gives a weight's stored parts, and what the library makes of them."""
    monkeypatch.setattr("reloom.quant.bands._BAND", 1000)

    def check(quantise, **scheme):
        torch.manual_seed(0)
        with editing_tensors(source := saved(tmp_path / "in", "qwen3", **SIZES)) as tensors:
            wanted = dict(tensors)
            for name in [name for name in tensors if name.endswith("_proj.weight")]:
                parts, wanted[name] = quantise(tensors.pop(name))
                tensors |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
        with editing_json(source / "config.json") as config:
            config["quantization_config"] = scheme
        reloom.convert(source, tmp_path / "out", dtype="fp32", check=True)
        torch.testing.assert_close(tensors_in(tmp_path / "out"), wanted, rtol=1e-6, atol=0)
        assert_any_window_agrees(reloom.open(source).tensors[UP], 0)
        return source

    return check


@pytest.mark.parametrize(
    ("bits", "size", "reordered"),
    [(4, 32, True), (4, -1, False), (8, 32, False), (3, 32, True), (2, 16, False)],
)
def test_gptq(bits, size, reordered, judged):
    def quantise(weight):
        (outputs, inputs), top = weight.shape, 2**bits - 1
        layer = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(
            bits, size, inputs, outputs, True
        )
        groups = layer.g_idx[torch.randperm(inputs)] if reordered else layer.g_idx
        scales = (torch.rand(outputs, int(groups.max()) + 1) + 0.5).half().float() / 64
        zeros = torch.randint(1, top + 1, scales.shape).float()
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = (torch.randint(0, top + 1, weight.shape) - zeros[:, groups]) * scales[:, groups]
        layer.pack(linear, scales, zeros, groups)
        parts = {name: t.clone() for name, t in layer.state_dict().items()}
        assert torch.equal(layer.float()(torch.eye(inputs)).T, linear.weight)
        return parts, linear.weight.data

    source = judged(quantise, quant_method="gptq", bits=bits, group_size=size, desc_act=reordered)
    with editing_json(source / "config.json") as config:
        config["quantization_config"]["checkpoint_format"] = "marlin"
    with pytest.raises(reloom.ReloomError, match="format marlin"):
        reloom.open(source)


def test_awq(judged):
    def quantise(weight):
        outputs, inputs = weight.shape
        codes, zeros = (
            torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int() for rows in (inputs, inputs // 32)
        )
        scales = torch.rand(inputs // 32, outputs).half()
        values = alone("awq.utils.packing_utils").dequantize_gemm(codes, zeros, scales.float(), 4, 32)
        return {"qweight": codes, "qzeros": zeros, "scales": scales}, values.T

    judged(quantise, quant_method="awq", bits=4, group_size=32, version="GEMM", zero_point=True)


def test_modelopts_nvfp4_and_fp8(judged, monkeypatch):
    # Only quantising needs these, and they import the rest of ModelOpt.
    unused = {
        "backends.utils": ["fp4_compatible"],
        "utils": ["reduce_amax", "reduce_block_amax", "reduce_block_padding"],
    }
    unused["utils"] += ["fsdp2_aware_weight_update", "patch_fsdp_mp_dtypes"]
    for name, functions in unused.items():
        vars(stand_in := types.ModuleType(f"modelopt.torch.quantization.{name}")).update(
            dict.fromkeys(functions),
            __path__=[str(ENVIRONMENTS / "quantisers/modelopt/torch/quantization/utils")],
        )
        monkeypatch.setitem(sys.modules, stand_in.__name__, stand_in)
    kind = alone("modelopt.torch.quantization.qtensor.nvfp4_tensor").NVFP4QTensor

    def quantise(weight):
        (rows, columns), overall = weight.shape, torch.rand(())
        if columns != 64:  # A model of mixed precision has some weights in FP8.
            codes = weight.to(torch.float8_e4m3fn)
            return {
                "weight": codes,
                "weight_scale": overall,
                "input_scale": torch.ones(()),
            }, codes.float() * overall
        codes, scales = (
            torch.randint(256, (rows, columns // 2)).byte(),
            torch.rand(rows, columns // 16).to(torch.float8_e4m3fn),
        )
        values = kind(weight.shape, torch.float32, codes).dequantize(
            scale=scales, double_scale=overall, block_sizes={-1: 16}
        )
        return {
            "weight": codes,
            "weight_scale": scales,
            "weight_scale_2": overall,
            "input_scale": torch.ones(()),
        }, values

    judged(quantise, quant_method="modelopt", quant_algo="MIXED_PRECISION")
