"""INT4 and NVFP4 as they are written, and bitsandbytes both ways, each against its own library."""

import pickle
import random
import re

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import reloom
from reloom.opening.targets import target_for
from reloom.steps import prepared
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.hf.test_fp8 import UP
from tests.hf.test_quantising import assert_quantised_as_torch_would, saved
from tests.models import build, first_output, loaded
from tests.peft_adapters.test_merging import adapted

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "ignore::RuntimeWarning:peft"
)
SIZES = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_hidden_layers": 2}


def assert_any_window_agrees(tensor, seed):
    chance, whole = random.Random(seed), tensor.read()
    for _ in range(5):
        spans = [sorted(chance.sample(range(size + 1), 2)) for size in tensor.shape]
        window = tensor.window(tuple(a for a, _ in spans), tuple(b - a for a, b in spans))
        assert np.array_equal(
            pickle.loads(pickle.dumps(window)).read(), whole[tuple(slice(*span) for span in spans)]
        )


@pytest.mark.parametrize("method", ["int4", "nvfp4"])
@pytest.mark.parametrize(
    ("recipe", "more"), [("qwen2", {}), ("qwen3_moe", {"moe_intermediate_size": 32, "num_experts": 4})]
)
def test_transformers_loads_the_values_that_reloom_reads(recipe, more, method, tmp_path):
    source, out = saved(tmp_path / "in", recipe, **SIZES, **more), tmp_path / "out"
    if more and method == "nvfp4":
        with pytest.raises(reloom.ReloomError, match="misread-form"):
            reloom.convert(source, out, quantize=method)
        reloom.convert(source, out, quantize=method, accept=["misread-form"], check=True)
        found, wanted = (
            transformers.AutoModelForCausalLM.from_pretrained(each).model.layers[0].mlp.experts.down_proj
            for each in (out, source)
        )
        assert (
            found.norm() > 100 * wanted.norm()
        )  # Once transformers reads them rightly, the difference can go.
        return
    report = reloom.convert(source, out, quantize=method, check=True)
    assert 8 < float(re.search(r"error of ([0-9.]+)%", report.changes[0])[1]) < 13
    reloom.convert(out, tmp_path / "plain", dtype="bf16")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    assert_same_tensors(model.state_dict(), loaded(tmp_path / "plain").bfloat16().state_dict())
    for given, options in [
        (source, {"like": out}),
        (loaded(source).bfloat16(), {"quantize": method}),
        (out, {"quantize": method}),
    ]:
        streamed = dict(reloom.stream(given, **options))
        assert_same_tensors(streamed, tensors_in(out))
        assert list(streamed) == list(report.origins)


def test_nvfp4_has_the_bits_of_compressed_tensors_and_one_scale_for_what_engines_join(tmp_path):
    source = saved(tmp_path / "in", "qwen2", **SIZES)
    reloom.convert(source, tmp_path / "out", quantize="nvfp4", dtype="fp32")
    plain, found, scheme = (
        tensors_in(source),
        tensors_in(tmp_path / "out"),
        preset_name_to_scheme("NVFP4A16", ["Linear"]),
    )
    for module, joined in [("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"]), ("mlp", ["down"])]:
        weights = {
            (name := f"model.layers.1.{module}.{part}_proj."): plain[name + "weight"].float()
            for part in joined
        }
        overall = generate_gparam(*torch.cat(list(weights.values())).aminmax())
        for name, weight in weights.items():
            scale, _ = calculate_qparams(
                *weight.unflatten(1, (-1, 16)).aminmax(dim=2), scheme.weights, overall
            )
            wanted = NVFP4PackedCompressor.compress(
                {"weight": weight, "weight_scale": scale, "weight_global_scale": overall}, scheme
            )
            torch.testing.assert_close(found[name + "weight_global_scale"], overall, rtol=2e-7, atol=0)
            assert torch.equal(found[name + "weight_scale"].float(), wanted["weight_scale"].float())
            values = [
                NVFP4PackedCompressor.decompress(each, scheme)["weight"]
                for each in (wanted, wanted | {"weight_packed": found[name + "weight_packed"]})
            ]
            assert (
                values[0] != values[1]
            ).float().mean() < 2e-3  # A tie may fall otherwise after a division.
    assert_any_window_agrees(reloom.open(tmp_path / "out").tensors[UP], 0)


def test_stacked_experts_are_quantised_knowingly(tmp_path):
    text = {
        "hidden_size": 384,
        "intermediate_size": 128,
        "moe_intermediate_size": 128,
        "num_hidden_layers": 1,
        "head_dim": 128,
    }
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "vocab_size": 101,
    }
    source = saved(tmp_path / "in", "qwen3_vl_moe", text_config=text)
    with pytest.raises(reloom.ReloomError, match="misread-form"):
        reloom.convert(source, tmp_path / "out", quantize="fp8")
    reloom.convert(source, out := tmp_path / "out", quantize="fp8", accept=["misread-form"], check=True)
    found, name = tensors_in(out), "model.language_model.layers.0.mlp.experts.down_proj"
    for number, expert in enumerate(dict(reloom.stream(source))[name]):
        own = {"w": found[name][number], "w_scale_inv": found[f"{name}_scale_inv"][number]}
        assert_quantised_as_torch_would({"w": expert}, own, (128, 128))
    _, info = type(loaded(source)).from_pretrained(out, output_loading_info=True)
    assert (
        f"{name}_scale_inv" in info["unexpected_keys"]
    )  # Once transformers reads them, the difference can go.
    assert_same_tensors(
        dict(reloom.stream(loaded(source).bfloat16(), like=out, accept=["misread-form"])), found
    )
    with pytest.raises(reloom.ReloomError, match="stack of experts"):
        reloom.convert(source, tmp_path / "refused", quantize="int4")


def test_like_a_model_that_keeps_its_scheme_in_its_text_config(tmp_path):
    build("qwen2", **SIZES).save_pretrained(source := tmp_path / "plain")
    reloom.convert(source, tmp_path / "published", quantize="int4")
    with editing_json(tmp_path / "published/config.json") as config:
        config["text_config"] = {"quantization_config": config.pop("quantization_config")}
    reloom.convert(source, tmp_path / "out", like=tmp_path / "published")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "published"))


def by_bitsandbytes(folder, **settings):
    build("qwen2", hidden_size=40, intermediate_size=520, num_hidden_layers=1).save_pretrained(
        folder / "plain"
    )
    scheme = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "plain", quantization_config=scheme, device_map="cpu"
    )
    model.save_pretrained(folder / "base")
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
    ],
    ids=["int8", "fp4", "nested nf4", "stored as bfloat16"],
)
def test_bitsandbytes_is_read_as_it_dequantises(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.quant.bands._BAND", 1000)
    wanted = by_bitsandbytes(tmp_path, **settings).dequantize(dtype=torch.float32).state_dict()
    reloom.convert(tmp_path / "base", tmp_path / "out", check=True)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), wanted, rtol=1e-6, atol=1e-7)
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert_any_window_agrees(reloom.open(tmp_path / "base").tensors[UP], 1)
    with editing_tensors(tmp_path / "base") as tensors:
        del tensors[next(name for name in sorted(tensors) if name.endswith(("SCB", ".absmax")))]
    with pytest.raises(reloom.ReloomError, match=r"lack their scales|absmax is missing"):
        reloom.open(tmp_path / "base")


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
    ids=["int8", "fp4", "nested nf4"],
)
def test_like_bitsandbytes_is_as_near_as_its_own_rounding(settings, tmp_path, monkeypatch):
    def dequantised(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
        return model.dequantize(dtype=torch.float32).state_dict()

    monkeypatch.setattr("reloom.quant.bitsandbytes_codes.STEP", 1000)
    by_bitsandbytes(tmp_path, **settings)
    plain, base, out = (tmp_path / name for name in ("plain", "base", "out"))
    report = reloom.convert(plain, out, like=base, check=True)
    written, exact, ours, theirs = tensors_in(out), tensors_in(plain), dequantised(out), dequantised(base)
    forms = [
        {n: (t.dtype, t.shape) for n, t in own.items() if "state" not in n}
        for own in (written, tensors_in(base))
    ]
    assert forms[0] == forms[1]
    errors = {name: float((ours[name] - weight).norm() / weight.norm()) for name, weight in exact.items()}
    for name, weight in exact.items():
        assert errors[name] <= 1.01 * (theirs[name] - weight).norm() / weight.norm()
    assert f"worst relative error of {max(errors.values()):.1%}" in report.changes[-1]
    torch.testing.assert_close(dict(reloom.stream(out)), ours, rtol=1e-6, atol=1e-7)
    assert_same_tensors(dict(reloom.stream(loaded(plain), like=base)), written)
    quantised = prepared(reloom.open(plain), target_for("hf", like=base)).quantised
    for seed, tensor in enumerate(part for part in quantised.stored[UP].values() if part.shape):
        assert_any_window_agrees(tensor, seed)


def test_a_qlora_merges_into_the_base_that_it_trained_against(tmp_path):
    model = by_bitsandbytes(tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4").dequantize(
        dtype=torch.float32
    )
    wanted = adapted(tmp_path, model)
    with editing_json(tmp_path / "adapter/adapter_config.json") as config:
        config["base_model_name_or_path"] = str(tmp_path / "base")
    reloom.convert(tmp_path / "adapter", tmp_path / "out", check=True)
    torch.testing.assert_close(first_output(loaded(tmp_path / "out")), wanted, atol=5e-5, rtol=0)


def test_modelopt_may_state_its_scheme_in_a_file_of_its_own(hf_folder, tmp_path):
    with editing_tensors(source := hf_folder("qwen3")) as tensors:
        tensors |= {UP: (codes := tensors[UP].to(torch.float8_e4m3fn)), f"{UP}_scale": torch.tensor(0.5)}
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert torch.equal(dict(reloom.stream(source, dtype="fp32"))[UP], codes.float() / 2)


def test_a_quantised_merge_sets_the_update_beside_the_error(tmp_path):
    (model := build("qwen2", **SIZES).bfloat16()).save_pretrained(tmp_path / "base")
    adapted(tmp_path, model, size=1e-3)
    report = reloom.convert(tmp_path / "adapter", tmp_path / "out", base=tmp_path / "base", quantize="int4")
    update, error = (float(re.search(r"([0-9.]+)%", line)[1]) for line in report.changes[-2:])
    assert 0 < update < 1 < error and "--dtype" not in str(report.warnings)
