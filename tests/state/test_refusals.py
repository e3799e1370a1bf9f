"""State that cannot be carried is refused by name, and damage to it is found."""

import shutil
from contextlib import contextmanager

import pytest
import torch

import reloom
from tests.files import run_main
from tests.state.cases import checkpoint

TRAINER = "state-trainer-llama"


@contextmanager
def editing(file):
    content = torch.load(file, weights_only=False)
    yield content
    torch.save(content, file)


@pytest.fixture
def trainer(tmp_path):
    return shutil.copytree(checkpoint(TRAINER), tmp_path / "trainer")


def refused(source, message, to="dcp", **keywords):
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.convert(source, "memory://never-written", to, optimizer=True, dry_run=True, **keywords)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (torch.optim.Adafactor, "Adafactor"),
        (torch.optim.Adagrad, "keeps step, sum"),
        (lambda parameters: torch.optim.AdamW(parameters, amsgrad=True), "AMSGrad"),
    ],
)
def test_another_optimizer(make, name, trainer):
    weight = torch.nn.Parameter(torch.ones(2, 3))
    weight.grad = torch.ones(2, 3)
    (optimizer := make([weight])).step()
    torch.save(optimizer.state_dict(), trainer / "optimizer.pt")
    refused(trainer, name)
    assert name in run_main("inspect", trainer)[1]


@pytest.mark.parametrize(
    ("change", "message", "to"),
    [
        (lambda saved: saved["state"][0].update(absmax1=torch.ones(1)), "8-bit", "dcp"),
        (lambda saved: saved["state"][3].update(step=torch.tensor(2.0)), "one step .* 2, 3", "dcp"),
        (lambda saved: saved["state"][1].update(exp_avg=torch.ones(3, 3)), "shapes are not those", "dcp"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "no group has", "dcp"),
        (lambda saved: saved["param_groups"][0].update(decoupled_weight_decay=False), "plain AdamW", "dcp"),
        (lambda saved: saved["param_groups"][1].update(eps=0.5), "differ in eps", "megatron"),
        (lambda saved: saved["state"].pop(1), "no state for layers.0.attention.query", "megatron"),
    ],
)
def test_state_that_does_not_fit(change, message, to, trainer):
    with editing(trainer / "optimizer.pt") as saved:
        change(saved)
    refused(trainer, message, to)


def test_what_has_no_state_or_no_place_for_it(hf_folder):
    refused(hf_folder("llama"), "there is no optimizer.pt")
    refused(checkpoint("megatron-llama-dist-tp2-pp2"), "no tensors of the optimizer")
    refused(checkpoint("megatron-llama-legacy-tp2"), "only the state in distrib_optim.pt")
    refused(checkpoint("tf-bert-squad"), "no optimizer state from the layout tf-bert")
    refused(checkpoint(TRAINER), "cannot write megatron-legacy", "megatron-legacy")
    refused(checkpoint(TRAINER), "master weights, which --dtype would change", dtype="bf16")
    refused(checkpoint(TRAINER), "cannot be quantised", "hf", quantize="fp8")


def test_buckets_whose_order_the_weights_do_not_confirm(tmp_path):
    source = shutil.copytree(checkpoint("state-megatron-llama-legacy-tp2"), tmp_path / "run")
    first, second = sorted(source.glob("*/*/distrib_optim.pt"))
    shutil.copy(first, second)
    refused(source, "order of its buckets cannot be confirmed")


def test_a_damaged_moment_is_found_only_by_those_who_read_it(trainer, tmp_path):
    moment = torch.load(file := trainer / "optimizer.pt")["state"][2]["exp_avg"].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(moment, b"\x01" + moment[1:]))
    reloom.convert(trainer, tmp_path / "weights", "dcp")
    with pytest.raises(reloom.ReloomError, match="checksum"):
        reloom.convert(trainer, tmp_path / "state", "dcp", optimizer=True)


def test_diff_names_the_moment_that_differs(trainer):
    with editing(trainer / "optimizer.pt") as saved:
        saved["state"][2]["exp_avg_sq"][1, 2] += 1
    assert reloom.diff(checkpoint(TRAINER), trainer).equal
    status, shown, _ = run_main("diff", checkpoint(TRAINER), trainer, "--optimizer")
    assert status == 1 and "exp_avg_sq.layers.0.attention.key.weight" in shown and "Different: 1 of" in shown


def test_check_reads_the_moments_back(tmp_path, monkeypatch):
    from reloom.layouts.optimizers import live

    def swapped(model, right=live.by_parameter):
        training = right(model)
        training.moments["exp_avg"] = training.moments["exp_avg_sq"]
        return training

    monkeypatch.setattr(live, "by_parameter", swapped)
    with pytest.raises(reloom.ReloomError, match=r"--check failed: exp_avg\."):
        reloom.convert(checkpoint(TRAINER), tmp_path / "out", "dcp", optimizer=True, check=True)
