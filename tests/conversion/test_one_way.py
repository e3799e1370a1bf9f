"""`convert`, `stream` and `load` take the same steps, whatever the source is."""

import dataclasses
import inspect
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import reloom
from reloom import converting
from reloom.conversion import identity
from reloom.extend import Derived, Key, decoder_family
from reloom.layouts.base import Options
from reloom.layouts.registry import declared_options
from reloom.model.remarks import Difference
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, run_main, tensors_in
from tests.megatron.runs import set_args, written
from tests.models import build, first_output, loaded, randomised, saved
from tests.peft_adapters.test_merging import adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SIZES |= {"num_key_value_heads": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
SIZES |= {
    "moe_intermediate_size": 16,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "head_dim": 8,
}
CLASSES = {
    "with a table": "Glm4MoeForCausalLM",
    "without a table": "Dots1ForCausalLM",
}  # Both have a router's bias.
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 8}


def like_int4(folder, source):
    with editing_tensors(shutil.copytree(source, folder)) as tensors:
        for name in [name for name in tensors if name.endswith("q_proj.weight")]:
            rows, columns = tensors.pop(name).shape
            tensors[f"{name}_packed"] = torch.zeros(rows, columns // 8, dtype=torch.int32)
            tensors[f"{name}_scale"] = torch.ones(rows, columns // 8)
    with editing_json(folder / "config.json") as config:
        scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        config["quantization_config"] = scheme | {"config_groups": {"group": {"weights": INT4}}}
    return folder


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", CLASSES)
def test_stream_yields_what_convert_writes_whatever_the_steps(kind, seed, tmp_path):
    chance, model = random.Random(seed), randomised(CLASSES[kind], **SIZES)
    model.save_pretrained(source := tmp_path / "base")
    assert (reloom.open(source).structure is None) == (kind == "without a table")
    options = {"dtype": chance.choice([None, "bf16", "bf16", "fp16", "fp32"])}
    options |= [{}, {"quantize": "fp8"}, {"like": like_int4(tmp_path / "like", source)}][seed % 3]
    reading, live = {}, model
    if seed % 4 == 1:
        adapted(tmp_path, model)
        reading, source, live = {"base": source}, tmp_path / "adapter", None
    elif seed % 4 == 2:
        reloom.convert(source, source := tmp_path / "quantised", quantize="fp8")
        live = None
    report = reloom.convert(source, tmp_path / "out", check=True, **reading, **options)
    streamed, wanted = dict(reloom.stream(source, **reading, **options)), tensors_in(tmp_path / "out")
    assert list(streamed) == list(report.origins)
    assert_same_tensors(streamed, wanted)
    assert {t.dtype for name, t in streamed.items() if name.endswith("correction_bias")} == {torch.float32}
    if live and kind == "with a table":  # Without one, a live model's experts keep their fused names.
        assert_same_tensors(dict(reloom.stream(live, **options)), wanted)
    elif live:
        found = dict(reloom.stream(live, dtype=options["dtype"]))
        assert {t.dtype for name, t in found.items() if name.endswith("correction_bias")} == {torch.float32}


def test_stream_recentres_as_convert_does(hf_folder, tmp_path):
    set_args(run := written(hf_folder("qwen3")), layernorm_zero_centered_gamma=True)
    assert "one added" in reloom.convert(run, tmp_path / "out", dtype="bf16").changes[0]
    assert_same_tensors(dict(reloom.stream(run, dtype="bf16")), tensors_in(tmp_path / "out"))


def test_load_rounds_a_merge_once_as_convert_does(tmp_path):
    (model := build("qwen2").bfloat16()).save_pretrained(tmp_path / "base")
    adapted(tmp_path, model)
    options = {"base": tmp_path / "base", "dtype": "fp32"}
    reloom.convert(tmp_path / "adapter", tmp_path / "out", **options)
    assert_same_tensors(
        reloom.load(tmp_path / "adapter", **options).state_dict(), loaded(tmp_path / "out").state_dict()
    )


def test_an_open_model_converts_as_its_path_does(hf_folder, tmp_path):
    model = reloom.open(source := hf_folder("qwen3"), set={"rope_theta": 77.0})
    for to in ("hf", "megatron"):  # The first conversion leaves the model as it was.
        report = reloom.convert(model, tmp_path / to, to, dtype="bf16", check=True)
        assert report == reloom.convert(
            source, tmp_path / f"{to} again", to, dtype="bf16", set={"rope_theta": 77.0}
        )
    with pytest.raises(reloom.ReloomError, match="set= applies to a checkpoint"):
        reloom.convert(model, tmp_path / "out", set={"rope_theta": 3.0})
    with pytest.raises(reloom.ReloomError, match="the source"):
        reloom.convert(model, source, overwrite=True)
    with editing_tensors(source) as tensors:
        tensors["model.norm.weight"] += 1
    with pytest.raises(reloom.ReloomError) as refusal:
        reloom.convert(model, tmp_path / "out")
    assert refusal.value.code == "source_changed" and not (tmp_path / "out").exists()


@pytest.mark.parametrize("recipe", ["llama-tied", "mixtral"])
@pytest.mark.parametrize(
    "as_given", [lambda t: t, lambda t: np.asfortranarray(t.numpy())], ids=["torch", "numpy"]
)
def test_a_mapping_of_tensors_converts(recipe, as_given, hf_folder, tmp_path):
    model = loaded(source := hf_folder(recipe))
    state = {name: as_given(tensor) for name, tensor in model.state_dict().items()}
    reloom.convert(state, tmp_path / "out", config=source, check=True)
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(model))
    for spoilt, options, cause in [
        (state, {}, "config="),
        (state | {"model.norm.weight": [1.0]}, {"config": source}, "is a list"),
        (state, {"config": source, "resume": True}, "resume="),
    ]:
        with pytest.raises(reloom.ReloomError, match=cause):
            reloom.convert(spoilt, tmp_path / "refused", **options)


def test_the_keywords_are_the_flags():
    from reloom.cli.convert import convert

    flags = inspect.signature(convert).parameters.keys() - {
        "context",
        "src",
        "dst",
        "to",
        "json",
        "iterations",
        "watch",
    }
    assert converting.Keywords.__annotations__.keys() == {*flags, *declared_options(), "progress"}
    assert {field.name for field in dataclasses.fields(Options)} == declared_options().keys()
    with pytest.raises(TypeError, match="tensor_parallel"):
        reloom.convert("a", "b", tensor_parallel=2)


def test_a_difference_is_refused_until_it_is_accepted(hf_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.model.remarks.DIFFERENCES", {})
    kinds = [Difference(name, "", "") for name in ("first", "second")]

    def step(model, target):
        for kind in kinds:
            model.remarks.differ(kind, f"The {kind.name} cause.")
        return model

    monkeypatch.setattr("reloom.steps.STEPS", (step,))
    source, out = hf_folder("llama"), tmp_path / "out"
    status, printed, said = run_main("convert", source, out, "--json")
    assert (status, json.loads(printed)["code"], json.loads(printed)["accept"]) == (
        2,
        "differs",
        ["first", "second"],
    )
    assert "The first cause." in said and "--accept first --accept second" in said and not out.exists()
    for call in (reloom.stream, reloom.load):
        with pytest.raises(reloom.ReloomError) as refusal:
            call(source, accept=["first"])
        assert refusal.value.accept == ["second"]
    assert "names no difference" in run_main("convert", source, out, "--accept", "all")[2]
    assert run_main("convert", source, out, "--accept", "first", "--accept", "second")[0] == 0
    assert json.loads((out / "reloom.json").read_text())["accepted"] == ["first", "second"]


def test_a_misspelt_setting_is_an_error():
    with pytest.raises(reloom.ReloomError, match="qk_nrom; the nearest is qk_norm"):
        decoder_family("odd", "Odd", qk_nrom=True)
    with pytest.raises(reloom.ReloomError, match="windw"):
        decoder_family("odd", "Odd", [Key("sliding_window", "windw", default=0)])
    family = decoder_family("odd", "Odd", [Derived((), lambda config, fields: {"qkv_bais": True})])
    with pytest.raises(reloom.ReloomError, match="qkv_bais"):
        family.structure(SIZES)


def test_the_hf_writer_refuses_a_setting_that_its_config_would_lose(hf_folder, tmp_path):
    model = reloom.open(hf_folder("llama"))
    with pytest.raises(reloom.ReloomError, match="window is 3"):
        reloom.convert(
            dataclasses.replace(model, structure=model.structure.changed(window=3)), tmp_path / "out"
        )


@pytest.mark.parametrize(
    "file", ["steps/cast.py", "quant/block_fp8.py", "opening/checkpoints.py", "conversion/planning.py"]
)
def test_resuming_knows_a_version_by_all_the_code_that_decides_bytes(file, tmp_path, monkeypatch):
    package = shutil.copytree(
        Path(reloom.__file__).parent, tmp_path / "reloom", ignore=shutil.ignore_patterns("__pycache__", "lib")
    )
    monkeypatch.setattr(identity, "__file__", str(package / "conversion/identity.py"))
    before = identity._code.__wrapped__()
    (package / file).write_text((package / file).read_text() + "\n")
    assert identity._code.__wrapped__() != before


@pytest.mark.parametrize("recipe", ["llama", "gemma3_text", "gpt_oss"])
def test_every_family_is_held_to_its_table(recipe, tmp_path):
    with editing_tensors(source := saved(tmp_path / "in", recipe)) as tensors:
        del tensors["model.layers.1.self_attn.o_proj.weight"]
    with pytest.raises(reloom.ReloomError, match=r"lacks 1 .*o_proj"):
        reloom.convert(source, tmp_path / "out")
    with pytest.raises(
        reloom.ReloomError, match=f"a {config_of(source)['model_type']} config has no such key"
    ):
        reloom.open(source, set={"our_note": 3})
