"""Each wrapper of FSDP saves a run by its own code, and plain torch goes on from reloom's output as the run did."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reloom
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import run_module

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WITH_STATE = ["fsdp1", "fsdp1-hsdp", "hsdp", "verl", "verl-hsdp", "verl-fsdp1", "verl-fsdp1-hsdp"]


def losses_under(module, beside, orders, start):
    (file := start.with_name(module)).write_text(
        json.dumps([o | {"start": start} for o in orders], default=str)
    )
    run_module(module, file, beside=beside)
    return json.loads(file.with_suffix(".losses").read_text())


@pytest.fixture(scope="module")
def wanted(start):
    names = [*WITH_STATE, "safetensors"]
    orders = [{"wrapper": name, "save": start.with_name(name)} for name in names]
    return dict(zip(names, losses_under("under_savers", "verl", orders, start), strict=True))


def resumed(
    source, start, folder, steps=range(3, 6), make_optimizer=lambda m: torch.optim.AdamW(m.parameters())
):
    reloom.convert(source, folder, "dcp", config=start, optimizer=True, check=True)
    model = course.untrained(folder)
    scheduler = course.schedule(optimizer := make_optimizer(model))
    weights, state = get_state_dict(model, optimizer)
    loaded = {"model": weights, "optim": state, "scheduler": scheduler.state_dict()}
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=loaded["optim"])
    scheduler.load_state_dict(loaded["scheduler"])
    for tokens in map(course.batch, steps):
        optimizer.zero_grad()
        (loss := course.loss_of(model(tokens).logits, tokens)).backward()
        optimizer.step()
        scheduler.step()
        yield loss.item()


@pytest.mark.parametrize("name", WITH_STATE)
def test_the_run_goes_on(name, start, wanted, tmp_path):
    assert list(resumed(start.with_name(name), start, tmp_path / "out")) == pytest.approx(
        wanted[name], abs=1e-4
    )


def test_lightnings_run_goes_on(start, tmp_path):
    orders = [{"save": tmp_path / "shards.ckpt"}, {"save": tmp_path / "whole.ckpt", "in_one_file": True}]
    for order, losses in zip(
        orders, losses_under("under_lightning", "lightning", orders, start), strict=True
    ):
        found = resumed(order["save"], start, order["save"].with_suffix(".out"))
        assert list(found) == pytest.approx(losses, abs=1e-4)


def test_the_safetensors_of_several_ranks(start, wanted):
    found = reloom.diff(start.with_name("safetensors"), start.with_name("verl"), config=start)
    assert found.equal and (found.a.layout, found.b.layout) == ("dcp", "fsdp-ranks")
