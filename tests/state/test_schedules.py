"""The schedule's shape and the loss scale travel, and the shape is held to the schedulers that compute it."""

import shutil

import pytest
import torch
import transformers
from torch.optim import lr_scheduler

import reloom
from reloom.layouts.optimizers import schedules
from reloom.opening.checkpoints import Opening
from tests.megatron.runs import load_written_file
from tests.state.cases import checkpoint

END = 40
TRAINERS = [
    ("constant_with_warmup", 5, {}),
    ("linear", 0, {}),
    ("cosine", 0.11, {}),
    ("cosine_with_min_lr", 5, {"min_lr": 0.25}),
    ("inverse_sqrt", 5, {}),
    ("warmup_stable_decay", 5, {"num_decay_steps": 9, "decay_type": "1-sqrt", "min_lr_ratio": 0.1}),
]


def rates(make):
    scheduler = make(optimizer := torch.optim.SGD([torch.zeros(1)], lr=1.0))
    found = []
    for _ in range(END):
        found += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return found, scheduler.state_dict()


def trainers(args, end=END):
    warmup = transformers.TrainingArguments.get_warmup_steps(type("Args", (), args), end)
    kind, more = args["lr_scheduler_type"], args.get("lr_scheduler_kwargs")
    return rates(lambda optimizer: transformers.get_scheduler(kind, optimizer, warmup, end, more))[0]


@pytest.mark.parametrize(("kind", "warmup", "more"), TRAINERS)
def test_trainers_shapes_in_both_directions(kind, warmup, more):
    args = {
        "lr_scheduler_type": kind,
        "warmup_steps": warmup,
        "lr_scheduler_kwargs": more,
        "learning_rate": 1.0,
    }
    shape, wanted = schedules.of_trainer(args, END, 6), trainers(args)[6:]
    assert [shape.share(step) for step in range(6, END)] == pytest.approx(wanted)
    printed = schedules.for_trainer(shape, 6)
    assert trainers(printed, printed.get("max_steps", END))[6:] == pytest.approx(wanted)


def test_torchs_warm_up_and_cosine():
    def make(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
            lr_scheduler.CosineAnnealingLR(optimizer, 36, 0.2),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [4])

    wanted, record = rates(make)
    assert [schedules.of_torch(record, 6).share(step) for step in range(6, END)] == pytest.approx(wanted[6:])
    assert schedules.of_torch(record, 3) is None


@pytest.fixture
def trainer(tmp_path):
    return shutil.copytree(checkpoint("state-trainer-llama"), tmp_path / "trainer")


def test_a_shape_that_does_not_give_the_runs_rate_is_not_believed(trainer):
    assert Opening(optimizer=True).model(trainer).training.schedule.decay_to == 8
    (file := trainer / "trainer_state.json").write_text(
        file.read_text().replace('"max_steps": 8', '"max_steps": 9')
    )
    assert Opening(optimizer=True).model(trainer).training.schedule is None


def test_the_loss_scale_passes_through_every_layout(trainer, tmp_path):
    state = torch.amp.GradScaler("cpu", init_scale=512.0, growth_interval=70).state_dict() | {
        "_growth_tracker": 3
    }
    torch.save(state, (source := trainer) / "scaler.pt")
    for to in ("megatron", "deepspeed-universal", "dcp", "hf"):
        more = {"global_batch_size": 4} if to == "megatron" else {}
        report = reloom.convert(source, source := tmp_path / to, to, optimizer=True, **more)
        assert to != "megatron" or "--fp16 " in report.load_command
    assert torch.load(source / "scaler.pt") == state
    reloom.convert(trainer, tmp_path / "bf16", "megatron", optimizer=True, global_batch_size=4, dtype="bf16")
    assert "grad_scaler" not in load_written_file(tmp_path / "bf16/iter_0000003/common.pt")["optimizer"]


def test_trainer_keeps_its_fused_kernel_and_its_batch_size(trainer, tmp_path):
    reloom.convert(checkpoint("fsdp-trainer-llama-w2"), tmp_path / "a", optimizer=True, config=trainer)
    assert all(group["fused"] for group in torch.load(tmp_path / "a/optimizer.pt")["param_groups"])
    reloom.convert(trainer, tmp_path / "b", optimizer=True)
    ours, own = (
        transformers.TrainerState.load_from_json(f / "trainer_state.json") for f in (tmp_path / "b", trainer)
    )
    assert ours.train_batch_size == own.train_batch_size
