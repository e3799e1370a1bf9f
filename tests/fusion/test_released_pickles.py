"""Pickles that reloom 0.1 wrote still load, and compute what the stock models did.

released.pt.xz is one `torch.save` by that version, with transformers 5.27.1, of models 8 wide.
"""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch

import reloom
from tests.fusion.tiny import assert_same, run


@pytest.fixture
def saved():
    content = lzma.decompress(Path(__file__).with_name("released.pt.xz").read_bytes())
    assert b"reloom.runtime.fusion.stack" in content
    return torch.load(io.BytesIO(content), weights_only=False)


@pytest.mark.parametrize("model_type", ["bert", "roformer", "t5", "gpt_neo", "qwen3"])
def test_fused_models(model_type, saved, ran):
    model, inputs, wanted = saved["fused"][model_type]
    for each in (model, copy.deepcopy(model), reloom.fuse(copy.deepcopy(model))):
        assert reloom.fusion_report(each).fused
        assert_same(run(each, **inputs)[0], wanted, inputs["attention_mask"])
    assert ran["layers"] + ran["sdpa"] or model_type == "qwen3"
    assert not reloom.fusion_report(reloom.unfuse(model)).fused
    assert_same(run(model, **inputs)[0], wanted)


def test_the_expert_choice_layer(saved):
    layer, inputs, wanted, routing = saved["moe"]
    assert type(layer) is reloom.nn.ExpertChoiceMoE and type(routing) is reloom.nn.Routing
    assert_same(run(layer, **inputs), wanted)
    assert_same(layer.train()(**inputs), wanted)


def test_results_and_functions(saved):
    assert "fused 2: fused layer" in str(saved["report"])
    assert saved["verdict"]
    assert saved["functions"] == (reloom.fuse, reloom.nn.expert_choice_moe)
