"""reloom's types and bytes are those that `llama-quantize` makes from reloom's float32 file."""

import gguf
import numpy as np
import pytest
import torch

import reloom
from reloom.layouts.gguf import FILE_TYPES
from reloom.quant import k_quants
from tests.files import editing_tensors
from tests.frameworks.llama_cpp.judge import ask, error, tool
from tests.frameworks.llama_cpp.test_families import IDS, error_in
from tests.gguf.cases import hard_rows, saved_case

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 32}
NARROW = {
    "hidden_size": 256,
    "head_dim": 2,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
MIXES = {
    "llama-70b": ("llama", NARROW | {"num_hidden_layers": 80}),
    "short-rows": ("llama-tied", {"hidden_size": 96, "intermediate_size": 40, "num_hidden_layers": 9}),
    "mixtral": ("mixtral", WIDE | {"num_local_experts": 8, "num_hidden_layers": 2}),
    "qwen3_5_moe_text": (
        "qwen3_5_moe_text",
        {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 4},
    ),
    "phi3": ("phi3", WIDE),
    "deepseek_v3": ("deepseek_v3", {"hidden_size": 256, "kv_lora_rank": 256, "moe_intermediate_size": 32}),
    "gemma4_text": ("gemma4_text", {"hidden_size": 256, "hidden_size_per_layer_input": 128}),
    "nemotron_h": ("nemotron_h", WIDE | {"hybrid_override_pattern": "M-*-M-M-M-"}),
    "bert": ("bert", {"hidden_size": 256}),
    "t5": ("t5-untied", {"d_model": 256, "d_ff": 256}),
}


def stored(file):
    return {each.name: (each.tensor_type.name, each.data.tobytes()) for each in gguf.GGUFReader(file).tensors}


def assert_like_llama_quantize(folder, file_type, name=None):
    if not (folder / "f32").exists():
        reloom.convert(folder / "in", folder / "f32", "gguf")
    ours = folder / f"{file_type}-out"
    reloom.convert(folder / "in", ours, "gguf", quantize=file_type, check=True)
    tool("llama-quantize", folder / "f32/model.gguf", folder / "theirs.gguf", name or file_type, 1)
    found, wanted = stored(ours / "model.gguf"), stored(folder / "theirs.gguf")
    assert {name: kind for name, (kind, _) in found.items()} == {
        name: kind for name, (kind, _) in wanted.items()
    }
    assert [name for name in wanted if found[name] != wanted[name]] == []
    assert found != stored(folder / "f32/model.gguf")


@pytest.mark.parametrize("in_numpy", [False, True])
def test_every_type_has_the_same_bytes(in_numpy, tmp_path, monkeypatch):
    assert k_quants.compiled(), "the native quantisers were not built"
    if in_numpy:
        monkeypatch.setattr(k_quants, "compiled", lambda: None)
    saved_case(tmp_path / "in", "llama", **WIDE, num_hidden_layers=3)
    with editing_tensors(tmp_path / "in") as tensors:
        for tensor in (tensor for tensor in tensors.values() if tensor.ndim == 2):
            tensor[:64] = hard_rows()
    for file_type in [
        name for name in FILE_TYPES if name not in ("f32", "mxfp4") and ("k" in name or not in_numpy)
    ]:
        assert_like_llama_quantize(tmp_path, file_type)


@pytest.mark.parametrize("mix", MIXES)
def test_each_tensor_gets_the_same_type(mix, tmp_path):
    saved_case(tmp_path / "in", MIXES[mix][0], **MIXES[mix][1])
    if mix == "short-rows":
        with editing_tensors(tmp_path / "in") as tensors:
            tensors["model.layers.0.mlp.up_proj.weight"][:] = hard_rows(96)[:40]
    for file_type in {"short-rows": ("q4_k_m", "q5_k_m"), "mixtral": ("q4_k_m", "q5_k_m", "q4_0")}.get(
        mix, ["q4_k_m"]
    ):
        assert_like_llama_quantize(tmp_path, file_type)


@pytest.mark.parametrize(("options", "most"), [({"dtype": "bf16"}, 0.05), ({"quantize": "q8_0"}, 0.15)])
def test_splits_of_a_smaller_type_run(options, most, tmp_path):
    model = saved_case(tmp_path / "in", "llama-tied", hidden_size=32, intermediate_size=64)
    report = reloom.convert(
        tmp_path / "in", tmp_path / "out", "gguf", max_shard_size="9kB", **options, check=True
    )
    assert len(report.files) > 3
    assert 1e-4 < error_in(tmp_path / "out" / min(report.files), model) < most


def test_mxfp4_is_repacked_without_loss(tmp_path):
    saved_case(tmp_path / "plain", "gpt_oss", hidden_size=64, intermediate_size=32)
    reloom.convert(tmp_path / "plain", tmp_path / "in", quantize="mxfp4")
    with editing_tensors(
        tmp_path / "in"
    ) as tensors:  # No quantiser would choose these scales, so they must be kept.
        tensors["model.layers.0.mlp.experts.gate_up_proj_blocks"] &= 0x99
    report = reloom.convert(tmp_path / "in", tmp_path / "out", "gguf", check=True)
    gate = np.frombuffer(stored(tmp_path / "out/model.gguf")["blk.0.ffn_gate_exps.weight"][1], np.uint8)
    assert np.array_equal(
        gate[::17], tensors["model.layers.0.mlp.experts.gate_up_proj_scales"][:, ::2].flatten()
    )
    assert "MXFP4 (12)" in report.details["types"]
    assert reloom.diff(tmp_path / "in", tmp_path / "out").equal
    tool(
        "llama-quantize",
        "--allow-requantize",
        tmp_path / "out/model.gguf",
        tmp_path / "theirs.gguf",
        "f32",
        1,
    )
    assert reloom.diff(tmp_path / "in", tmp_path / "theirs.gguf").equal
    with torch.no_grad():
        wanted = reloom.load(tmp_path / "in", dtype="fp32", experts_implementation="eager")(IDS).logits[0]
    # llama.cpp rounds what it multiplies such blocks with to eight bits.
    assert error(ask("logits", tmp_path / "out/model.gguf", ids=IDS[0].tolist()), wanted) < 0.15


@pytest.mark.parametrize("file_type", ["q2_k", "q3_k_m", "iq4_xs", "q4_1"])
def test_other_types_and_splits_are_read_as_llama_cpp_reads_them(file_type, tmp_path):
    saved_case(tmp_path / "in", "llama", **WIDE, num_hidden_layers=1)
    reloom.convert(tmp_path / "in", tmp_path / "f32", "gguf")
    tool("llama-quantize", tmp_path / "f32/model.gguf", small := tmp_path / "small.gguf", file_type, 1)
    tool("llama-quantize", "--allow-requantize", small, wide := tmp_path / "wide.gguf", "f32", 1)
    (tmp_path / "splits").mkdir()
    tool("llama-gguf-split", "--split-max-tensors", 5, small, tmp_path / "splits/part")
    found, wanted = reloom.open(tmp_path / "splits").tensors, reloom.open(wide).tensors
    assert all(np.array_equal(found[role].read(), wanted[role].read()) for role in wanted)
    assert not reloom.diff(tmp_path / "in", small).equal
