"""What cannot be fused is refused with the reason, and left as it was."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
import typer
from torch import nn
from transformers.models.bert import modeling_bert
from typer.testing import CliRunner

import reloom
from reloom.cli.fusion import fusable
from reloom.fusion.model_types import TABLE
from tests.fusion.tiny import LAYERS, WIDTH, assert_agree, assert_same, pair, run, tiny


def assert_refused(model, message):
    with pytest.raises(reloom.ReloomError, match=message) as caught:
        reloom.fuse(model)
    verdict = reloom.can_fuse(model)
    assert not verdict
    assert verdict.reason == str(caught.value)
    if isinstance(model, nn.Module):
        assert str(reloom.fusion_report(model)) == "nothing is fused"


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("glpn", "convolution"), ("convbert", "no description")],
)
def test_unsupported_types(model_type, reason):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type))
    assert_refused(model, f"'{model_type}' cannot be fused.*{reason}")
    assert reason in reloom.can_fuse(model_type).reason


def test_supported_types_and_near_misses():
    assert reloom.can_fuse("bert")
    assert reloom.can_fuse(tiny())
    assert "'xlm-roberta'" in reloom.can_fuse("xlm_roberta").reason


def test_things_that_are_not_models():
    assert_refused(nn.Linear(2, 2), "not a transformers model")
    assert_refused(SimpleNamespace(model=tiny()), r"pass its `\.model`")


class Adapted(nn.Linear):
    pass


class CustomLayer(modeling_bert.BertLayer):
    pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda layer: setattr(layer.attention.self, "key", Adapted(WIDTH, WIDTH)),
            "self.key is a .*Adapted",
        ),
        (lambda layer: setattr(layer, "__class__", CustomLayer), "the layer is a .*CustomLayer"),
        (lambda layer: setattr(layer.output, "LayerNorm", nn.Identity()), "LayerNorm at .* found Identity"),
        (lambda layer: setattr(layer.output, "dense", nn.Identity()), "Linear at output.dense"),
        (lambda layer: setattr(layer.output, "dropout", nn.Tanh()), "parts .*: output.dropout"),
        (lambda layer: setattr(layer, "gate", nn.Parameter(torch.ones(1))), "parts .*: gate"),
        (lambda layer: setattr(layer.attention.self, "key", nn.Linear(WIDTH, 8)), "the same shape"),
        (lambda layer: delattr(layer, "intermediate"), "expected intermediate.dense"),
        (lambda layer: setattr(layer.output, "forward", layer.output.forward), "has been replaced"),
    ],
)
def test_unexpected_structure(damage, message):
    model = tiny()
    damage(model.encoder.layer[-1])
    assert_refused(model, f"cannot fuse encoder.layer.{LAYERS - 1}: .*{message}")


def test_the_same_names_with_other_arithmetic(monkeypatch):
    def norm_before_the_sum(self, hidden_states, residual):
        return self.LayerNorm(self.dense(hidden_states)) + residual

    monkeypatch.setattr(modeling_bert.BertOutput, "forward", norm_before_the_sum)
    assert_refused(tiny(), "differed from the stock one")


def test_a_known_type_without_its_stack():
    model = tiny()
    model.encoder = nn.Identity()
    assert_refused(model, "keeps its layers in a BertEncoder")


def test_a_model_in_training_mode_stays_in_it():
    model = reloom.fuse(tiny().train())
    assert all(module.training for module in model.modules())
    assert set(reloom.fusion_report(model).left.values()) == {"it is in training mode"}
    assert not reloom.fusion_report(model.eval()).left


def test_unknown_parts_of_a_decoder_are_left_and_reported():
    stock, fused = pair("opt")
    for model in (stock, fused):
        model.decoder.layers[0].fc1.__class__ = Adapted
    assert_agree(stock, reloom.fuse(fused))
    assert reloom.fusion_report(fused).left == {"decoder.layers.0.fc1": "its class is Adapted, not Linear"}


def test_speech_layers_with_adapters_are_left_and_reported():
    stock, fused = pair("wav2vec2", do_stable_layer_norm=True, adapter_attn_dim=4)
    sound = torch.randn(2, 60)
    assert_same(run(fused, sound)[0], run(stock, sound)[0])
    assert "adapters" in reloom.fusion_report(fused).left["encoder"]


def test_an_unknown_half_of_a_composite_is_left_and_reported():
    decoder = tiny("gpt2", "ForCausalLM", add_cross_attention=True)
    model = reloom.fuse(transformers.EncoderDecoderModel(encoder=tiny("convbert"), decoder=decoder))
    assert "no description" in reloom.fusion_report(model).left["encoder"]


def test_other_attention_backends_keep_their_layers(ran):
    stock, fused = pair()
    transformers.AttentionInterface.register("values", lambda _, q, k, v, *a, **kw: (v.transpose(1, 2), None))
    for model in (stock, fused):
        model.set_attn_implementation("values")
    assert_agree(stock, fused)
    assert reloom.fusion_report(fused).left["encoder.layer.0"] == "its attention is set to 'values'"


def test_the_report_reads_well():
    assert str(reloom.fusion_report(pair()[1])).splitlines()[:4] == [
        "fused 1: calls its fused layers directly (the model)",
        "fused 1: packs once for its layers (encoder)",
        "fused 3: fused layer (encoder.layer.0, encoder.layer.1 and 1 more)",
        "fused 1: fast linear (pooler.dense)",
    ]


def test_the_command_prints_the_table():
    app = typer.Typer()
    app.command()(fusable)
    lines = CliRunner().invoke(app, [], catch_exceptions=False).output.splitlines()
    assert {*TABLE, "glpn"} <= {line.split()[0] for line in lines}


def test_the_command_gives_json_without_torch():
    code = "import sys; sys.modules['torch'] = None; from reloom.cli.fusion import fusable; fusable(True)"
    table = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert list(table["supported"]) == list(TABLE)
    assert table["supported"]["bert"]["skips_padding"]
    assert list(table["refused"]) == ["glpn"]
