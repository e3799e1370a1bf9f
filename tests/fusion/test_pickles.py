"""Pickles that releases wrote still load, and new ones name only what is public.

Each file beside this one is one `torch.save` by that commit, with transformers 5.27.1, of models 8 wide.
"""

import copy
import io
import lzma
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reloom
from tests.fusion.tiny import assert_agree, assert_same, pair, run

COMMITS = ["146887e", "8bd9883"]


def stored(commit):
    return lzma.decompress(Path(__file__).with_name(f"pickled-by-{commit}.pt.xz").read_bytes())


def saved(commit):
    return torch.load(io.BytesIO(stored(commit)), weights_only=False)


def names_in(value):
    return {
        b".".join(each).decode() for each in re.findall(rb"c(reloom[\w.]*)\n(\w+)\n", pickle.dumps(value, 2))
    }


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("model_type", ["bert", "roformer", "t5", "gpt_neo", "qwen3"])
def test_fused_models(commit, model_type, ran):
    model, inputs, wanted = saved(commit)["fused"][model_type]
    assert names_in(model) == {"reloom.nn.FusedForward"}
    for each in (model, copy.deepcopy(model), reloom.fuse(copy.deepcopy(model))):
        assert_same(run(each, **inputs)[0], wanted)
        assert reloom.fusion_report(each).fused
        assert ran["layers"] + ran["sdpa"] or model_type == "qwen3"
    assert not reloom.fusion_report(reloom.unfuse(model)).fused
    assert_same(run(model, **inputs)[0], wanted)


def test_an_unlisted_type_and_a_precision_are_kept():
    models = saved("8bd9883")["fused"]
    model, inputs, wanted = models["plbart"]
    assert_same(run(model, **inputs)[0], wanted)
    assert "layers.0" in reloom.fusion_report(model).fused
    model, inputs, wanted = models["int8"]
    assert (run(model, **inputs)[0] - wanted).abs().max() < 0.1
    assert "int8" in reloom.fusion_report(model).kernels


@pytest.mark.parametrize("commit", COMMITS)
def test_the_expert_choice_layer(commit):
    layer, inputs, wanted, routing = saved(commit)["moe"]
    assert names_in((layer, routing)) == {"reloom.nn.ExpertChoiceMoE", "reloom.nn.Routing"}
    assert_same(run(layer, **inputs), wanted)
    assert_same(layer.train()(**inputs), wanted)


def test_results_and_functions():
    content = saved("146887e")
    assert "fused 2: fused layer" in str(content["report"])
    assert content["verdict"]
    assert content["functions"] == (reloom.fuse, reloom.nn.expert_choice_moe)


def test_loading_needs_no_import_of_reloom_first():
    for module in "fusion.stack", "runtime.fusion.stack", "runtime.expert_choice.layer":
        code = f"import pickle; pickle.loads(b'creloom.{module}\\nLayerForward\\n.')"
        subprocess.run([sys.executable, "-c", code], check=True)


def test_a_copy_that_is_changed_before_its_first_call():
    stock, fused = pair()
    fused = pickle.loads(pickle.dumps(fused))
    for model in stock, fused:
        output = model.encoder.layer[1].output
        output.dense = torch.nn.Sequential(output.dense, torch.nn.Tanh())
    assert_agree(stock, fused)
    assert {"encoder.layer.0", "encoder.layer.1"} & set(reloom.fusion_report(fused).fused) == {
        "encoder.layer.0"
    }
