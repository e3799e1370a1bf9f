import json
import tracemalloc

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in


@pytest.mark.parametrize("recipe", ["gpt2", "phi3"])
def test_casting_through_transposes_and_fused_tensors(recipe, hf_folder, tmp_path):
    source = hf_folder(recipe)
    report = reloom.convert(source, tmp_path / "run", "megatron", tp=2, dtype="bf16")
    assert "cast to bfloat16" in report.changes[0] and "--bf16" in report.load_flags
    reloom.convert(tmp_path / "run", tmp_path / "out")
    assert_same_tensors(
        tensors_in(tmp_path / "out"), {k: t.bfloat16() for k, t in tensors_in(source).items()}
    )
    assert config_of(tmp_path / "out")["dtype"] == "bfloat16"


def test_a_router_bias_stays_float32(hf_folder, tmp_path):
    source, name = hf_folder("deepseek_v3"), "model.layers.1.mlp.gate.e_score_correction_bias"
    with editing_tensors(source) as tensors:
        bias = tensors[name] = torch.tensor([7.00, 7.01] * 6)
    assert "kept in float32" in reloom.convert(source, tmp_path / "out", dtype="bf16").changes[0]
    assert torch.equal(tensors_in(tmp_path / "out")[name], bias)


def test_overflow_is_refused_and_leaves_nothing(hf_folder, tmp_path):
    source = hf_folder("qwen2")
    with editing_tensors(source) as tensors:
        tensors["model.layers.3.mlp.up_proj.weight"][7, 7] = 1e5
    with pytest.raises(reloom.ReloomError, match=r"layers\.3\.mlp\.up_proj\.weight holds 100000"):
        reloom.convert(source, tmp_path / "out", "megatron", dtype="fp16")
    assert list(tmp_path.iterdir()) == [source]


def test_a_dry_run_reports_the_same_and_writes_nothing(hf_folder, tmp_path):
    source = hf_folder("mixtral")
    planned = reloom.convert(source, tmp_path / "out", "megatron", ep=2, dry_run=True)
    assert list(tmp_path.iterdir()) == [source]
    assert reloom.convert(source, tmp_path / "out", "megatron", ep=2) == planned
    assert {name: (tmp_path / "out" / name).stat().st_size for name in planned.files} == planned.files


def test_the_report_accounts_for_every_tensor(hf_folder, tmp_path):
    source = hf_folder("qwen2")
    reloom.convert(source, tmp_path / "out", "megatron-legacy")
    report = json.loads((tmp_path / "out" / "reloom.json").read_text())
    assert report["format_version"] == 1
    assert sorted(name for names in report["origins"].values() for name in names) == sorted(
        tensors_in(source)
    )


def test_a_report_of_a_later_format_is_refused(hf_folder, tmp_path):
    reloom.convert(hf_folder("qwen2"), tmp_path / "out", "megatron")
    with editing_json(tmp_path / "out" / "reloom.json") as report:
        report["format_version"] += 1
    with pytest.raises(reloom.ReloomError, match="needs a newer reloom"):
        reloom.open(tmp_path / "out")


def test_progress_reaches_its_total(hf_folder, tmp_path):
    calls = []
    reloom.convert(hf_folder("qwen2"), tmp_path / "out", progress=lambda *call: calls.append(call))
    written = sum(file.stat().st_size for file in (tmp_path / "out").iterdir())
    assert calls[-1] == ("Writing", written, written)


def test_a_large_tensor_streams(hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    with editing_tensors(source) as tensors:
        tensors["model.embed_tokens.weight"] = torch.zeros(1_000_000, 24)
    tracemalloc.start()
    try:
        reloom.convert(
            source, tmp_path / "out", "megatron", set={"vocab_size": 1_000_000}, dtype="bf16", workers=2
        )
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"to": "onnx"}, "no layout called onnx"),
        ({"tp": 2}, "--tp has no meaning for --to hf"),
        ({"dtype": "int8"}, "--dtype int8"),
        ({"max_shard_size": "big"}, "--max-shard-size"),
        ({"from_": "megatron"}, "not a checkpoint of megatron"),
        ({"workers": 0}, "--workers"),
    ],
)
def test_a_bad_option_is_refused(options, cause, hf_folder, tmp_path):
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(hf_folder("qwen2"), tmp_path / "out", **options)
