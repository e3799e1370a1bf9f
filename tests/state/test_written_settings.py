"""What each target's own loader takes beside the moments. `--check` reads little of it back."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reloom
from reloom.layouts.optimizers.records import position_in
from tests.megatron.runs import load_written_file
from tests.state.cases import checkpoint, described, unrecorded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TRAINER = "state-trainer-llama"
RUN = described(TRAINER)["optimizer"]
STEP, LR, PEAK, BATCH = 3, 0.00625, 0.01, 12


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    out = tmp_path_factory.mktemp("state") / "out"
    report = reloom.convert(checkpoint(TRAINER), out, "megatron", optimizer=True, global_batch_size=BATCH)
    return load_written_file(out / "iter_0000003/common.pt"), report.load_flags


def test_megatron_goes_on_in_its_data_where_the_run_stopped(megatron):
    assert megatron[0]["args"].consumed_train_samples == STEP * BATCH


def test_megatrons_args_and_flags_have_adams_settings(megatron):
    common, flags = megatron
    wanted = {"adam_beta1": RUN["betas"][0], "adam_beta2": RUN["betas"][1], "adam_eps": RUN["eps"]}
    wanted |= {"lr": PEAK, "weight_decay": RUN["weight_decay"]}
    assert len(set(wanted.values())) == len(wanted)
    for name, value in wanted.items():
        assert vars(common["args"])[name] == value
        assert float(flags[flags.index(f"--{name.replace('_', '-')}") + 1]) == value


def test_megatrons_schedule_counts_samples(megatron):
    schedule = megatron[0]["opt_param_scheduler"]
    assert (schedule["num_steps"], schedule["max_lr"]) == (STEP * BATCH, PEAK)


def test_megatron_finds_the_group_that_decays_by_its_multiplier(megatron):
    groups = megatron[0]["optimizer"]["optimizer"]["param_groups"]
    assert {group["wd_mult"]: group["weight_decay"] for group in groups} == {1: RUN["weight_decay"], 0: 0}


def test_experts_on_ranks_of_their_own_have_an_optimizer_of_their_own(tmp_path):
    name = "state-megatron-mixtral-ep2-fully-reshardable"
    reloom.convert(checkpoint(name), tmp_path / "out", "megatron", optimizer=True, ep=2, **unrecorded(name))
    chained = load_written_file(next(tmp_path.glob("out/*/common.pt")))["optimizer"]
    assert [chained[n]["optimizer"]["param_groups"][0]["is_expert_parallel"] for n in (0, 1)] == [False, True]


def test_trainers_scheduler_and_groups_are_those_that_it_saved(tmp_path):
    reloom.convert(checkpoint(TRAINER), tmp_path / "out", optimizer=True)
    ours, theirs = (torch.load(folder / "scheduler.pt") for folder in (tmp_path / "out", checkpoint(TRAINER)))
    for key in ("base_lrs", "last_epoch", "_step_count", "_last_lr"):
        assert ours[key] == theirs[key], key
    groups = torch.load(tmp_path / "out/optimizer.pt")["param_groups"]
    assert [(group["lr"], group["initial_lr"]) for group in groups] == [(LR, PEAK)] * 2


def test_deepspeeds_schedulers_and_its_stage_3_get_the_step(tmp_path):
    reloom.convert(checkpoint(TRAINER), tmp_path / "out", "deepspeed-universal", optimizer=True)
    tag = tmp_path / "out/global_step3_universal"
    # DeepSpeed's own schedulers count from -1.
    assert torch.load(tag / "mp_rank_00_model_states.pt")["lr_scheduler"]["last_batch_iteration"] == STEP - 1
    assert position_in({"last_batch_iteration": STEP - 1}, default=0) == STEP
    assert torch.load(tag / "zero/optimizer_state.pt")["optimizer_state_dict"]["state"][0]["step"] == STEP


def test_torchtitans_loop_goes_on_from_the_step(tmp_path):
    reloom.convert(
        checkpoint(TRAINER), tmp_path / "out", "torchtitan", optimizer=True, accept=["weight-decay"]
    )
    dcp.load(found := {"train_state.step": 0}, checkpoint_id=tmp_path / "out", no_dist=True)
    assert found["train_state.step"] == STEP
