"""Trainer's schedule and loss scale go on in Megatron and in DeepSpeed, given only what reloom prints."""

import json
import re
from argparse import Namespace

import pytest
import torch
import transformers

import reloom
from tests.frameworks.megatron.judge import megatron_calls
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import run_module
from tests.frameworks.resuming.test_relay import SIZES
from tests.models import loaded, saved

STOP, END, WARMUP = 7, 30, 4
SHAPES = {
    "linear": {},
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 9, "decay_type": "1-sqrt"},
}
SCALES = [512.0, 1024.0, 1024.0]  # The scale is two good steps short of doubling.


def trainers_save(kind, folder):
    """Gives the rates from `STOP` on."""
    optimizer = course.adamw(model := loaded(saved(folder, "llama", **SIZES)))
    scheduler, rates = transformers.get_scheduler(kind, optimizer, WARMUP, END, SHAPES[kind]), []
    for step in range(END):
        if step == STOP:
            torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    scaler = torch.amp.GradScaler("cpu", init_scale=SCALES[0], growth_interval=5).state_dict()
    torch.save(scaler | {"_growth_tracker": 3}, folder / "scaler.pt")
    args = Namespace(lr_scheduler_type=kind, lr_scheduler_kwargs=SHAPES[kind], warmup_steps=WARMUP)
    torch.save(args, folder / "training_args.bin")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": STOP, "max_steps": END}))
    return rates[STOP:]


@pytest.mark.parametrize("kind", SHAPES)
def test_in_megatron(kind, tmp_path):
    wanted = trainers_save(kind, tmp_path / "run")
    report = reloom.convert(
        tmp_path / "run",
        tmp_path / "out",
        "megatron",
        optimizer=True,
        global_batch_size=course.BATCH,
        check=True,
    )
    flags = (
        f"--load {tmp_path / 'out'} --train-iters 99 --global-batch-size {course.BATCH} --rerun-mode disabled"
    )
    [(rates, scales)] = megatron_calls(
        f"{__package__}.under_megatron:restored", [*report.load_flags, *flags.split()]
    )
    assert (rates[: len(wanted)], scales) == (pytest.approx(wanted), SCALES)


def test_in_deepspeed(tmp_path):
    orders, wanted = [], []
    for kind in list(SHAPES)[:2]:
        wanted.append(trainers_save(kind, tmp_path / kind))
        report = reloom.convert(
            tmp_path / kind, out := tmp_path / f"{kind}-out", "deepspeed-universal", optimizer=True
        )
        orders.append(
            {"load": out, "settings": json.loads(re.search(r"needs (\{.*\})", report.warnings[0])[1])}
        )
        assert reloom.diff(tmp_path / kind, out, optimizer=True).equal
    (file := tmp_path / "orders").write_text(json.dumps(orders, default=str))
    run_module("under_deepspeed", file, 1)
    for (rates, scales), own in zip(json.loads(file.with_suffix(".losses").read_text()), wanted, strict=True):
        assert (rates[: len(own)], scales) == (pytest.approx(own), SCALES)
