"""The optimizer's state, held to the live state of MaxText's own runs."""

import shutil
from dataclasses import replace

import pytest

import reloom
from reloom.model.optimizers import ADAMW
from reloom.model.training import Group, Training
from reloom.opening.checkpoints import Opening
from tests.differences import differs
from tests.files import editing_json
from tests.maxtext.cases import source
from tests.maxtext.saves import LLAMA, MOE
from tests.maxtext.test_settings import SAVED_AT, flags_of, log
from tests.state.cases import assert_has_the_state_of, checkpoint

RATES = {
    "optimizer.lr": 0.01,
    "optimizer.betas": [0.85, 0.97],
    "optimizer.eps": 1e-6,
    "optimizer.weight_decay": 0.1,
}


def given(case):
    return {"config": case / "config.json", "set": RATES}


def test_the_state_is_the_live_one_and_survives_writing(tmp_path):
    assert_has_the_state_of(MOE.name, MOE / "checkpoint", **given(MOE))
    reloom.convert(MOE / "checkpoint", tmp_path / "out", "maxtext", optimizer=True, check=True, **given(MOE))
    assert (tmp_path / "out/2/items").is_dir()
    assert_has_the_state_of(MOE.name, tmp_path / "out")


def test_a_folded_scale_gives_the_queries_a_group_of_their_own(tmp_path):
    usual, queries = Opening(optimizer=True, **given(LLAMA)).model(LLAMA / "checkpoint").training.groups
    assert queries.members == tuple(f"layers.{layer}.attention.query.weight" for layer in range(3))
    scaled = [
        queries.lr / usual.lr,
        usual.own["eps"] / queries.own["eps"],
        usual.weight_decay / queries.weight_decay,
    ]
    assert scaled == pytest.approx([6**0.5] * 3)
    options = {"optimizer": True, **given(LLAMA)}
    assert "differ in lr" in differs(
        LLAMA / "checkpoint", "training-setting", "torchtitan", **options, accept="weight-decay"
    )
    accepted = {"accept": "weight-decay", "global_batch_size": 4}
    assert "differ in eps, lr" in differs(
        LLAMA / "checkpoint", "training-setting", "megatron", **options, **accepted
    )
    reloom.convert(LLAMA / "checkpoint", tmp_path / "torch", "dcp", **options)
    flags = reloom.convert(
        tmp_path / "torch", tmp_path / "back", "maxtext", optimizer=True, check=True
    ).load_flags
    assert {"learning_rate=0.01", "adam_eps=1e-06", "adam_weight_decay=0.1"} <= set(flags)


def test_a_llama_from_torch_cannot_keep_its_queries_rate():
    text = differs(
        checkpoint("state-trainer-llama"),
        "training-setting",
        "maxtext",
        optimizer=True,
        accept="weight-decay",
    )
    assert "one lr, so layers.*.attention.query.weight" in text and "a group of their own" in text


def test_a_norm_that_decays_cannot_change_its_offset(tmp_path):
    model = reloom.open(source(tmp_path / "start", "gemma2", num_hidden_layers=2))
    own = {"betas": (0.9, 0.95), "eps": 1e-8}
    group = Group(
        members=tuple(model.weights), optimizer=ADAMW, lr=0.1, peak_lr=0.1, weight_decay=0.1, own=own
    )
    state = Training(
        moments=dict.fromkeys(ADAMW.moments, model.weights), groups=(group,), step=1, iteration=1
    )
    text = differs(replace(model, training=state), "weight-decay", "maxtext", accept="training-setting")
    assert "another offset of one" in text


def test_the_settings_come_from_the_log_or_must_be_given(tmp_path):
    options = {"optimizer": True, "config": LLAMA / "config.json"}
    text = differs(LLAMA / "checkpoint", "guessed-setting", "dcp", set={"optimizer.lr": 0.01}, **options)
    assert "optimizer.eps" in text and "optimizer.betas" in text and "optimizer.lr" not in text
    shutil.copytree(LLAMA / "checkpoint", tmp_path / "checkpoints")
    more = {"warmup_steps_fraction": "0.06", "adamw_mask": "['norm']", "global_batch_size_to_train_on": "4"}
    log(tmp_path, SAVED_AT - 1, flags_of(LLAMA) | more)
    training = Opening(optimizer=True).model(tmp_path).training
    group = training.members["final_norm.weight"]
    assert (group.lr, group.peak_lr, group.weight_decay, training.samples) == (0.005, 0.01, 0, 12)


def test_rates_are_refused_where_they_would_change_nothing(tmp_path):
    with pytest.raises(reloom.ReloomError, match="records its own"):
        reloom.convert(
            checkpoint("state-trainer-llama"),
            tmp_path / "out",
            "dcp",
            optimizer=True,
            set={"optimizer.lr": 1},
        )


def test_a_missing_moment_is_refused(tmp_path):
    save = shutil.copytree(MOE / "checkpoint/2", tmp_path / "2")
    with editing_json(save / "items/_METADATA") as tree:
        del tree["tree_metadata"][next(key for key in tree["tree_metadata"] if "'nu'" in key)]
    with pytest.raises(reloom.ReloomError, match="has no nu for"):
        Opening(optimizer=True, **given(MOE)).model(save)
