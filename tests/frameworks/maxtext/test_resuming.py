"""A run crosses between MaxText and torch with its state, and its losses are those of an unbroken one."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reloom
from reloom.model.optimizers import MUON
from reloom.opening.checkpoints import Opening
from tests.frameworks.maxtext.judge import COURSE, take
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import Stretch, run, unbroken
from tests.maxtext.cases import source
from tests.models import saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TOLERANCE = 1e-4
SIZES = {"vocab_size": course.VOCABULARY, "num_hidden_layers": 2, "pad_token_id": None}


def begun(maxtext, start, stop, flags=""):
    """Gives the losses of a run from these weights, and its save after three steps."""
    own = reloom.convert(start, weights := start.with_name("weights"), "maxtext").load_flags
    own += [f"load_parameters_path={weights}/0/items", *COURSE.split(), *flags.split()]
    return take(maxtext, own, start.with_name("first"), range(stop)), start.with_name(
        "first"
    ) / "checkpoints/2"


def resumed(maxtext, checkpoint, run, steps, **options):
    """MaxText finds the save among its own, and is told nothing but the flags that reloom printed."""
    report = reloom.convert(checkpoint, run / "checkpoints", "maxtext", optimizer=True, check=True, **options)
    return take(maxtext, report.load_flags, run, steps)


def in_torch(folder, steps):
    """The groups are the save's own, whatever they are."""
    model, keys = course.untrained(folder), dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    members = {
        key: [] for key in sorted(keys) if key.startswith("optim.param_groups.") and key.endswith(".params")
    }
    dcp.load(members, checkpoint_id=folder)
    optimizer = torch.optim.AdamW(
        [{"params": list(map(model.get_parameter, names))} for names in members.values()]
    )
    scheduler, (weights, state) = course.schedule(optimizer), get_state_dict(model, optimizer)
    dcp.load(
        loaded := {"model": weights, "optim": state, "scheduler": scheduler.state_dict()},
        checkpoint_id=folder,
    )
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])
    scheduler.load_state_dict(loaded["scheduler"])
    for tokens in map(course.batch, steps):
        model.zero_grad()
        (loss := course.loss_of(model(tokens).logits, tokens)).backward()
        optimizer.step()
        scheduler.step()
        yield loss.item()


def test_a_qwen3_run_goes_to_megatron_and_back(maxtext, tmp_path):
    start = saved(tmp_path / "start", "qwen3", **SIZES)
    wanted, save = begun(maxtext, start, 9, "ici_fsdp_parallelism=2 ici_tensor_parallelism=2")
    assert wanted == pytest.approx(unbroken(start, 9), abs=TOLERANCE)
    leg = Stretch(save, 3, 6, save=tmp_path / "megatron", options={"tp": 2}, converting={"config": None})
    [there] = run("megatron", 2, start, [leg])
    back = resumed(maxtext, leg.save, tmp_path / "second", range(6, 9), config=start)
    print("largest gap", max(abs(got - own) for got, own in zip([*there, *back], wanted[3:], strict=True)))
    assert [*there, *back] == pytest.approx(wanted[3:], abs=TOLERANCE)


def test_a_missing_moment_would_show_in_the_losses(maxtext, tmp_path):
    """MaxText restores it as zeros, and says nothing."""
    start = saved(tmp_path / "start", "qwen3", **SIZES)
    wanted, save = begun(maxtext, start, 6)
    report = reloom.convert(save, tmp_path / "second/checkpoints", "maxtext", optimizer=True)
    tree = json.loads((file := tmp_path / "second/checkpoints/2/items/_METADATA").read_text())
    tree["tree_metadata"] = {key: leaf for key, leaf in tree["tree_metadata"].items() if "'mu'" not in key}
    file.write_text(json.dumps(tree))
    losses = take(maxtext, report.load_flags, tmp_path / "second", range(3, 6))
    assert (
        losses[0] == pytest.approx(wanted[3], abs=TOLERANCE)
        and abs(losses[-1] - wanted[-1]) > 100 * TOLERANCE
    )


def test_a_llama_whose_scale_is_folded_goes_on_in_torch(maxtext, tmp_path):
    """Its rope interleaves too, and adam_pax keeps averages that are corrected for bias."""
    wanted, save = begun(maxtext, source(tmp_path / "start", "llama3", **SIZES), 7, "opt_type=adam_pax")
    reloom.convert(save, tmp_path / "torch", "dcp", optimizer=True, check=True)
    assert list(in_torch(tmp_path / "torch", range(3, 7))) == pytest.approx(wanted[3:], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("qwen3_moe", "opt_type=muon muon_beta=0.9 muon_weight_decay=0.02 muon_include_routers=false"),
        (
            "deepseek_v3",
            'trainable_parameters_mask=["self_attention","MoeBlock_0/w"] skip_step_on_spikes=true',
        ),
        ("gemma2", "lr_schedule_type=cosine warmup_steps_fraction=0.07 learning_rate_final_fraction=0.3"),
    ],
)
def test_maxtext_restores_every_value_of_what_reloom_wrote(case, flags, maxtext, tmp_path):
    wanted, save = begun(maxtext, source(tmp_path / "start", case, **SIZES), 7, flags)
    assert resumed(
        maxtext, save, tmp_path / "second", range(3, 7), unscanned=case == "gemma2"
    ) == pytest.approx(wanted[3:], abs=TOLERANCE)


def test_muons_next_step_is_that_of_torch(maxtext, tmp_path):
    """Late in a run, where MaxText's correction for bias has faded. Its Adam differs, so one step is compared."""
    model = course.untrained(start := saved(tmp_path / "start", "qwen3", **SIZES))
    model.load_state_dict(
        {name: torch.from_numpy(t.read()) for name, t in reloom.open(start).own_names.items()}
    )
    matrices, *rest = course.groups_of(model, course.Plan(muon=True))
    optimizers = [
        course.Float32Muon([matrices], adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([group | {"weight_decay": 0.1} for group in rest], **course.ADAM),
    ]
    for step in range(4):
        if step == 3:
            for state in optimizers[1].state.values():
                state["step"].fill_(1000)
            weights, state = get_state_dict(model, optimizers)
            dcp.save({"model": weights, "optim": state}, checkpoint_id=tmp_path / "torch")
        model.zero_grad()
        course.loss_of(model(tokens := course.batch(step)).logits, tokens).backward()
        for optimizer in optimizers:
            optimizer.step()
    model.save_pretrained(tmp_path / "wanted")
    options = {"config": start, "optimizer": True, "accept": "optax-muon"}
    flags = reloom.convert(tmp_path / "torch", tmp_path / "run/checkpoints", "maxtext", **options).load_flags
    maxtext.call("steps", flags=flags, run=tmp_path / "run", batches=[course.batch(3).tolist()], stop=1001)
    got, wanted = (
        Opening(config=start, optimizer=True).model(tmp_path / "run"),
        reloom.open(tmp_path / "wanted"),
    )
    roles = [role for role, group in got.training.members.items() if group.optimizer is MUON]
    assert len(roles) == 14
    assert max(abs(got.tensors[role].read() - wanted.tensors[role].read()).max() for role in roles) < 1e-5
