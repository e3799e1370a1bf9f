"""Where a refusal names a flag, following it gives a model."""

import re
import shlex

import pytest
import torch

import reloom
from tests.files import editing_json, editing_tensors, run_main
from tests.megatron.runs import edit_files, written
from tests.models import saved


def without_key(key):
    def spoil(source):
        with editing_json(source / "config.json") as config:
            del config[key]

    return spoil


def with_tensors(**changes):
    def spoil(source):
        with editing_tensors(source) as tensors:
            tensors |= {name: change(tensors.get(name)) for name, change in changes.items()}

    return spoil


def with_wrong_size(source):
    with editing_json(source / "config.json") as config:
        config["intermediate_size"] = 64


def without_config(source):
    (source / "config.json").unlink()


def as_run_without_args(source):
    edit_files(run := written(source), lambda content: content.pop("args"))
    return run


UP = "model.layers.0.mlp.up_proj.weight"
# The fault; the flags that are refused; and those that follow the advice, whose first the message must name.
CASES = {
    "no model type": (without_key("model_type"), "", "--set model_type=qwen2"),
    "no size": (without_key("hidden_size"), "", "--set hidden_size=24"),
    "no size, by config": (without_key("hidden_size"), "", "--config {right}"),
    "wrong size": (with_wrong_size, "", "--set intermediate_size=40"),
    "no config": (without_config, "", "--config {right}"),
    "no args": (as_run_without_args, "", "--config {right}"),
    "spare tensor": (with_tensors(spare=lambda _: torch.ones(3)), "", "--drop spare"),
    "two dtypes": (with_tensors(**{UP: torch.Tensor.half}), "--to megatron", "--dtype fp32 --to megatron"),
    "overflow": (with_tensors(**{UP: lambda t: t * 1e6}), "--dtype fp16", "--dtype bf16"),
}


@pytest.mark.parametrize(("spoil", "refused", "advised"), CASES.values(), ids=CASES)
def test_following_the_advice_gives_a_model(spoil, refused, advised, hf_folder, tmp_path):
    source = hf_folder("qwen2")
    source = spoil(source) or source
    code, _, refusal = run_main("convert", source, tmp_path / "out", *refused.split())
    assert code == 2 and advised.split()[0] in refusal
    flags = advised.format(right=saved(tmp_path / "right", "qwen2")).split()
    assert run_main("convert", source, tmp_path / "out", *flags)[0] == 0
    assert reloom.open(tmp_path / "out").architecture.ffn_size == 40


@pytest.mark.parametrize(
    ("recipe", "flags", "kept"),
    [
        ("llama", "--to megatron --pp 5", "--to megatron"),
        ("mixtral", "--to megatron-legacy --tp 2 --etp 4", "--tp 2 --etp 4"),
    ],
)
def test_the_flags_that_a_refusal_spells_out_can_be_pasted(recipe, flags, kept, hf_folder, tmp_path):
    source = hf_folder(recipe)
    refusal = " ".join(run_main("convert", source, tmp_path / "out", *flags.split())[2].split())
    advice = re.search(r"(?:with|Use) (--\S+ \S+)\.$", refusal)[1]
    assert (
        run_main("convert", source, tmp_path / "out", *kept.split(), *shlex.split(advice), "--check")[0] == 0
    )
