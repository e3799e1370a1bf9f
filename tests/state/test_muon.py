"""Muon's settings are converted where that gives the same step, and what is left is a difference."""

import pytest
import torch

import reloom
from reloom.opening.checkpoints import Opening
from tests.models import loaded, saved
from tests.state.test_numbering import as_lightning, stepped

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MEGATRON = {"optimizer": True, "global_batch_size": 4}


def run_of(recipe, folder, **settings):
    model = loaded(saved(folder / "start", recipe, num_hidden_layers=1))
    matrices = {p for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2}
    rest = [[p for p in model.parameters() if p not in matrices and p.ndim == axes] for axes in (2, 1)]
    settings = {"lr": 0.02, "weight_decay": 0.05} | settings
    optimizers = [
        stepped(model, [p for p in model.parameters() if p in matrices], torch.optim.Muon, **settings),
        stepped(
            model, [{"params": rest[0]}, {"params": rest[1], "weight_decay": 0.0}], lr=0.01, weight_decay=0.1
        ),
    ]
    return as_lightning(model, optimizers, folder / "last.ckpt")


def difference(source, to, **options):
    with pytest.raises(reloom.ReloomError) as refusal:
        reloom.convert(source, "memory://no", to, dry_run=True, **{"optimizer": True} | options)
    assert refusal.value.accept == ["muon-update"], refusal.value
    return str(refusal.value)


def test_the_rate_and_the_scale_are_traded_for_each_other(tmp_path):
    source = run_of("nemotron", tmp_path, adjust_lr_fn="match_rms_adamw", nesterov=False, ns_steps=3)
    flags = reloom.convert(source, tmp_path / "run", "megatron", check=True, **MEGATRON).load_command
    assert "--muon-coefficient-type simple --muon-num-ns-steps 3 --muon-scale-mode spectral" in flags
    assert "--muon-extra-scale-factor 0.4 --lr 0.01 " in flags and "nesterov" not in flags
    reloom.convert(tmp_path / "run", tmp_path / "back", "dcp", optimizer=True, check=True)
    found = reloom.diff(source, tmp_path / "back", optimizer=True)
    assert found.equal, found.settings
    message = difference(source, "deepspeed-universal")
    assert "polynomial of 3 steps" in message and "Nesterov" in message and "must be chosen anew" in message


def test_a_gated_mlp_is_one_matrix_only_in_megatron(tmp_path):
    source = run_of("llama", tmp_path)
    assert "takes mlp.gate and mlp.up as one matrix" in difference(source, "megatron", **MEGATRON)
    reloom.convert(source, tmp_path / "run", "megatron", accept=["muon-update"], check=True, **MEGATRON)
    assert "cannot take mlp.gate and mlp.up as one" in difference(tmp_path / "run", "dcp")
    assert "attention.key and attention.query and attention.value as one" in difference(
        source, "torchtitan", titan_release="0.4"
    )
    with pytest.raises(reloom.ReloomError, match=r"torchtitan 0\.2 has one AdamW"):
        reloom.convert(source, tmp_path / "no", "torchtitan", optimizer=True)


def test_projections_that_transformers_fuses_stay_fused_in_megatron(tmp_path):
    report = reloom.convert(run_of("phi3", tmp_path), tmp_path / "run", "megatron", check=True, **MEGATRON)
    assert "--muon-no-split-qkv" in report.load_flags
    assert len(Opening(optimizer=True).model(tmp_path / "run").training.matrices) == 2


def test_weights_that_the_target_would_give_to_the_other_optimizer_are_refused(tmp_path):
    model = loaded(saved(tmp_path / "start", "nemotron", num_hidden_layers=1))
    halves = [[p for p in model.parameters() if p.ndim == axes] for axes in (2, 1)]
    optimizers = [stepped(model, halves[0], torch.optim.Muon), stepped(model, halves[1])]
    source = as_lightning(model, optimizers, tmp_path / "last.ckpt")
    for to, options in (("megatron", MEGATRON), ("deepspeed-universal", {"optimizer": True})):
        with pytest.raises(reloom.ReloomError, match="a state that the run never had"):
            reloom.convert(source, tmp_path / "no", to, **options)
