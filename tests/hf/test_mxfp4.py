"""gpt-oss as it is published, held to transformers' own dequantiser."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import reloom
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.models import saved

DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture
def published(tmp_path):
    """The folder, and the tensors that it stands for."""
    folder = saved(tmp_path / "mxfp4", "gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=2)
    generator, wanted = torch.Generator().manual_seed(0), {}
    with editing_tensors(folder) as tensors:
        for name in list(tensors):
            wanted[name] = tensors[name] = tensors[name].bfloat16()
            if name.endswith(("gate_up_proj", "down_proj")):
                experts, inputs, outputs = tensors.pop(name).shape
                blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
                scales = torch.randint(1, 253, blocks.shape[:-1], generator=generator).byte()
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                wanted[name] = convert_moe_packed_tensors(blocks, scales)
    with editing_json(folder / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return folder, wanted


@pytest.mark.parametrize("by_way_of", [None, "megatron", "megatron-legacy"])
def test_every_value_is_exact(by_way_of, published, tmp_path):
    source, wanted = published
    if by_way_of:
        reloom.convert(source, source := tmp_path / "run", by_way_of, tp=2, pp=2, ep=2, check=True)
    reloom.convert(source, tmp_path / "out", check=True)
    assert_same_tensors(tensors_in(tmp_path / "out"), wanted)
    assert "quantization_config" not in config_of(tmp_path / "out")


def test_a_window_that_starts_within_a_group(published):
    source, wanted = published
    down = reloom.open(source).tensors["layers.1.moe.experts.5.down.weight"]
    assert (down.window((3, 21), (7, 50)).read() == wanted[DOWN][5].T[3:10, 21:71].float().numpy()).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), "down_proj_scales, are missing"),
        (lambda tensors: tensors.pop(f"{DOWN}_blocks"), "belong to no MXFP4 weight"),
        (lambda tensors: tensors[f"{DOWN}_scales"][0, 0].fill_(255), "infinite or NaN"),
        (
            lambda tensors: tensors.update({f"{DOWN}_scales": tensors[f"{DOWN}_scales"][:, 1:].clone()}),
            "MXFP4 has uint8",
        ),
    ],
)
def test_scales_that_do_not_fit_are_refused(change, cause, published, tmp_path):
    with editing_tensors(published[0]) as tensors:
        change(tensors)
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(published[0], tmp_path / "out")


def test_more_experts_than_tensors(tmp_path):
    source = saved(tmp_path / "hf", "gpt_oss", num_local_experts=300, intermediate_size=4)
    assert reloom.open(source).architecture.experts == 300
