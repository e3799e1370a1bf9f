"""Runs that LiBai saved, held to the logits that LiBai gave."""

import shutil

import pytest
import torch

import reloom
from reloom.containers.oneflow import read_oneflow
from reloom.storage.location import Location
from tests.differences import differs
from tests.files import GOLDEN, assert_same_tensors, config_of, tensors_in
from tests.libai.runs import CASES, TOLERANCE, editing_run, error_from_libai, run_of


@pytest.mark.parametrize("case", CASES)
def test_logits_are_libais(case, tmp_path):
    report = reloom.convert(GOLDEN / case / "checkpoint", tmp_path / "hf")
    assert report.source_layout == "libai"
    assert error_from_libai(tmp_path / "hf", case) < TOLERANCE
    assert bool(report.changes) == (case == "libai-mt5-scaled")


@pytest.mark.parametrize(("case", "scaled"), [("libai-t5", True), ("libai-mt5-scaled", False)])
def test_the_other_logit_scale_would_be_noticed(case, scaled, tmp_path):
    reloom.convert(GOLDEN / case / "checkpoint", tmp_path / "hf", set={"scale_decoder_outputs": scaled})
    assert error_from_libai(tmp_path / "hf", case) > 1


@pytest.mark.parametrize(
    ("project", "model_type", "flag", "scaled"),
    [
        ("T5.models.t5_model.T5Model", "t5", True, False),
        ("T5.models.t5_model.T5Model", "mt5", True, False),
        ("MT5.mt5_model.MT5Model", "t5", True, True),
        ("MT5.mt5_model.MT5Model", "mt5", True, True),
        ("MT5.mt5_model.MT5Model", "t5", False, False),
        ("MT5.mt5_model.MT5Model", "mt5", False, False),
    ],
)
def test_only_projects_mt5_scales_its_logits(project, model_type, flag, scaled, tmp_path):
    case = f"libai-{model_type}"
    run = as_torch_file(run_of(case, tmp_path), prefix="")
    with editing_run(run) as config:
        config["model"]["_target_"] = f"projects.{project}"
        config["model"]["cfg"]["tie_word_embeddings"] = flag
    reloom.convert(run, tmp_path / "hf")
    factor = config_of(tmp_path / "hf")["d_model"] ** -0.5 if scaled else 1
    assert error_from_libai(tmp_path / "hf", case, factor) < TOLERANCE


def as_torch_file(run, prefix, change=lambda state: None):
    weights = run / "model_final/model"
    stored = read_oneflow(Location.of(weights))
    state = {prefix + name.partition(".")[2]: torch.from_numpy(t.read()) for name, t in stored.items()}
    change(state)
    shutil.rmtree(weights)
    torch.save(state, weights)
    return run


@pytest.mark.parametrize("prefix", ["", "t5_model.", "mt5_model."])
def test_any_prefix(prefix, tmp_path):
    reloom.convert(as_torch_file(run_of("libai-mt5", tmp_path), prefix), tmp_path / "hf")
    assert error_from_libai(tmp_path / "hf", "libai-mt5") < TOLERANCE


@pytest.mark.parametrize("case", ["libai-t5", "libai-t5-named", "libai-mt5-file"])
@pytest.mark.parametrize("entry", ["model_final", "model_final/model", "config.yaml"])
def test_any_folder_of_a_run_may_be_named(case, entry):
    whole, named = (reloom.open(GOLDEN / case / "checkpoint" / path) for path in ("", entry))
    assert (named.architecture, named.tensors) == (whole.architecture, whole.tensors)


@pytest.mark.parametrize("tracker", [b"model_0000009", b"model_0000009\r\n", b"\xef\xbb\xbfmodel_0000009\n"])
def test_the_tracker_chooses_the_checkpoint(tracker, tmp_path):
    run = run_of("libai-mt5-file", tmp_path)
    shutil.copytree(run / "model_final", run / "model_0000009")
    (run / "model_final/model").write_bytes((run / "model_final/model").read_bytes()[:200])
    (run / "last_checkpoint").write_bytes(tracker)
    assert reloom.open(run).architecture.gated


def test_training_state_is_reported_and_the_stale_top_level_cfg_passed_over(tmp_path):
    report = reloom.convert(GOLDEN / "libai-t5/checkpoint", tmp_path / "hf")
    assert report.dropped == {"lr_scheduler": "training state", "optimizer": "training state"}
    assert report.config["d_model"] != 768


@pytest.mark.parametrize("case", ["libai-t5", "libai-mt5"])
def test_without_a_config_sizes_come_from_the_tensors(case, tmp_path):
    run = run_of(case, tmp_path)
    wanted = reloom.convert(run, tmp_path / "wanted").config
    config = (run / "config.yaml").rename(tmp_path / "moved.yaml")
    assert "--set layer_norm_epsilon=" in differs(run, "guessed-setting")
    unrecorded = {"layer_norm_epsilon": wanted["layer_norm_epsilon"], "scale_decoder_outputs": False}
    reloom.convert(run, tmp_path / "set", set=unrecorded)
    reloom.convert(run, tmp_path / "given", config=config)
    for name in ("set", "given"):
        assert_same_tensors(tensors_in(tmp_path / name), tensors_in(tmp_path / "wanted"))
        assert error_from_libai(tmp_path / name, case) < TOLERANCE


def test_a_scale_that_nothing_records_must_be_given(tmp_path):
    run = run_of("libai-mt5-scaled", tmp_path)
    (run / "config.yaml").unlink()
    assert "--set scale_decoder_outputs=" in differs(run, "guessed-setting")
    reloom.convert(run, tmp_path / "b", set={"scale_decoder_outputs": True}, accept=["guessed-setting"])
    assert error_from_libai(tmp_path / "b", "libai-mt5-scaled") < TOLERANCE


def test_python_tags_in_the_config_are_not_run(tmp_path):
    run = run_of("libai-t5", tmp_path)
    with open(run / "config.yaml", "a") as file:
        file.write(f"hook: !!python/object/apply:os.mkdir ['{tmp_path}/marker']\n")
    reloom.open(run)
    assert not (tmp_path / "marker").exists()


def test_a_python_config_is_refused_and_not_run(tmp_path):
    script = tmp_path / "mt5_pretrain.py"
    script.write_text(f"import os; os.mkdir('{tmp_path}/marker')\nfrom libai.config import LazyCall\n")
    for source, config in [(script, None), (GOLDEN / "libai-t5/checkpoint", script)]:
        with pytest.raises(reloom.ReloomError, match=r"never runs one.\nUse the run's config.yaml"):
            reloom.open(source, config=config)
    assert not (tmp_path / "marker").exists()


BAD_CONFIGS = {
    "another architecture": ({"_target_": "libai.models.t5_model.T5Model"}, {}),
    "no model.cfg": ({"cfg": None}, {}),
    "must be t5 or mt5": ({}, {"model_type": "ul2"}),
    "must be a single value": ({}, {"hidden_size": [1]}),
    "but the settings imply": ({}, {"head_size": 3}),
    "the limit is 4,096 layers": ({}, {"hidden_layers": 10**9}),
    "of the tensors that its settings call for": ({}, {"hidden_layers": 3}),
    "No rule places": ({}, {"hidden_layers": 1}),
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_a_config_that_does_not_fit_is_refused(message, tmp_path):
    run = run_of("libai-t5", tmp_path)
    with editing_run(run) as config:
        config["model"]["cfg"] |= BAD_CONFIGS[message][1]
        config["model"] |= BAD_CONFIGS[message][0]
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.open(run)


BAD_STATES = {
    "lacks lm_head.weight": lambda state: state.pop("lm_head.weight"),
    "is not a T5 or mT5": lambda state: state.pop("embedding.word_embeddings.weight"),
    "lacks the matrix": lambda state: state.pop("encoder.layers.0.mlp.wi_0.weight"),
    "No rule places 1 .* extra.weight": lambda state: state.update({"extra.weight": torch.ones(2)}),
}


@pytest.mark.parametrize("message", BAD_STATES)
def test_tensors_that_do_not_fit_are_refused(message, tmp_path):
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.open(as_torch_file(run_of("libai-mt5", tmp_path), "", BAD_STATES[message]))


@pytest.mark.parametrize(("name", "message"), [("model_gone", "holds no model"), ("../run", "leads out")])
def test_a_wrong_tracker_is_refused(name, message, tmp_path):
    run = run_of("libai-mt5-file", tmp_path)
    (run / "last_checkpoint").write_text(name)
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.open(run)


def test_several_checkpoints_and_no_tracker_are_refused(tmp_path):
    run = run_of("libai-mt5-file", tmp_path)
    shutil.copytree(run / "model_final", run / "model_best")
    (run / "last_checkpoint").unlink()
    with pytest.raises(reloom.ReloomError, match="Name the folder to read: model_best, model_final"):
        reloom.open(run)
