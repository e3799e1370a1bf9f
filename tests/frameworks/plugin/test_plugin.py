"""The example plug-in, installed as a package."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict

import reloom
from reloom.extend import UNUSED, Key, Pack, Rule, Usually, decoder_family, prove
from reloom.families.plugins import plugins
from tests.files import assert_same_tensors, tensors_in
from tests.frameworks.environments import ENVIRONMENTS
from tests.frameworks.megatron.judge import megatron_outputs
from tests.models import token_ids

INSTALLED = ENVIRONMENTS / "plugin"


@pytest.fixture
def lantern(monkeypatch):
    monkeypatch.syspath_prepend(INSTALLED)
    plugins.cache_clear()
    from examples.plugin.test_table import tiny_lantern

    yield tiny_lantern()
    plugins.cache_clear()


def command(*arguments, cwd=None, path=(INSTALLED,)):
    folders = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    return subprocess.run(
        [sys.executable, "-m", "reloom", *arguments], capture_output=True, text=True, cwd=cwd, env=env
    )


def test_the_table_is_proved_by_transformers_and_megatron(lantern):
    errors = prove(lantern, megatron=megatron_outputs)
    assert list(errors) == ["its own code", "transformers' LlamaForCausalLM", "Megatron"]


WIDTH, SCALE = Key("ffn_width", "ffn_size"), Usually("logit_scale", 1.0)
FAULTS = {
    "logits of transformers' LlamaForCausalLM are off": ([WIDTH, SCALE], ("mlp.gate", "mlp.up"), ""),
    "logit_scale changes the logits": ([WIDTH], ("mlp.up", "mlp.gate"), ""),
    "does not fit its table": ([Key("head_dim", "ffn_size")], ("mlp.up", "mlp.gate"), ""),
    "parameter_order is not": ([WIDTH, SCALE], ("mlp.up", "mlp.gate"), "k_proj"),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_wrong_table_is_caught(complaint, lantern):
    settings, parts, last = FAULTS[complaint]
    right = plugins()["lantern"]
    layer = [Rule("mlp.widen", Pack(*parts)), Rule("mlp.narrow", "mlp.down")]
    wrong = decoder_family("lantern", "Lantern", settings, layer, {"intermediate_size": UNUSED})
    order = " ".join(sorted(right.family.parameter_order.split(), key=lambda word: word == last))
    plugins()["lantern"] = right._replace(family=dataclasses.replace(wrong, parameter_order=order))
    with pytest.raises(AssertionError, match=complaint):
        prove(lantern)


def test_it_gets_the_layouts_diff_and_stream(lantern, tmp_path):
    lantern.save_pretrained(tmp_path / "hf")
    assert (
        command("convert", tmp_path / "hf", tmp_path / "run", "--to", "megatron", "--check").returncode == 0
    )
    assert "The package lantern adds the family lantern." in command("layouts").stdout
    reloom.convert(tmp_path / "run", tmp_path / "dcp", "dcp")
    assert reloom.diff(tmp_path / "hf", tmp_path / "dcp").equal
    for source in (tmp_path / "run", tmp_path / "dcp", lantern):
        assert_same_tensors(dict(reloom.stream(source)), tensors_in(tmp_path / "hf"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_it_gets_the_optimizer(lantern, tmp_path):
    optimizer = torch.optim.AdamW(lantern.parameters())
    lantern(token_ids(), labels=token_ids()).loss.backward()
    optimizer.step()
    weights, state = get_state_dict(lantern, optimizer)
    checkpoint.save({"model": weights, "optim": state}, checkpoint_id=tmp_path / "fsdp")
    lantern.config.save_pretrained(tmp_path / "fsdp")
    source = tmp_path / "fsdp"
    for to, options in (("deepspeed-universal", {}), ("megatron", {"global_batch_size": 2}), ("hf", {})):
        reloom.convert(
            source, source := tmp_path / to, to, optimizer=True, accept=["weight-decay"], **options
        )
    saved = torch.load(source / "optimizer.pt")
    decayed = [p for name, p in lantern.named_parameters() if "norm" not in name]
    for number, parameter in enumerate(decayed):
        assert torch.equal(saved["state"][number]["exp_avg"], optimizer.state[parameter]["exp_avg"])


def declare(folder, module, code):
    (folder / f"{module}.py").write_text(code)
    (folder / f"{module}-1.dist-info").mkdir()
    (folder / f"{module}-1.dist-info/METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (folder / f"{module}-1.dist-info/entry_points.txt").write_text(
        f"[reloom.families]\nx = {module}:FAMILY\n"
    )


def test_nothing_in_a_checkpoint_is_loaded(lantern, tmp_path):
    lantern.save_pretrained(folder := tmp_path / "hf")
    declare(folder, "within", "open('ran', 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "within.FAMILY"}}
    (folder / "config.json").write_text(json.dumps(config))
    done = command("convert", ".", tmp_path / "out", "--to", "megatron", cwd=folder, path=())
    assert "no table for the model type lantern" in done.stderr
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("FAMILY = 3", "Mend or uninstall other"),
        ("from lantern.table import LANTERN as FAMILY", "Uninstall one"),
    ],
)
def test_a_broken_plugin_is_named_and_spoils_no_other_family(code, message, lantern, hf_folder, tmp_path):
    lantern.save_pretrained(tmp_path / "hf")
    declare(tmp_path, "other", code)
    assert message in command("convert", tmp_path / "hf", tmp_path / "out", path=(INSTALLED, tmp_path)).stderr
    assert (
        command("convert", hf_folder("llama"), tmp_path / "out", path=(INSTALLED, tmp_path)).returncode == 0
    )
