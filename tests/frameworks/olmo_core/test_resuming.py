"""A run goes between plain torch and OLMo-core's real trainer, and has the losses of one that never stopped."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reloom
from reloom.layouts.olmo_core import schedules
from reloom.layouts.olmo_core.sections import Section
from reloom.model.schedule import Schedule
from tests.files import config_of
from tests.frameworks.olmo_core.judge import in_olmo_core
from tests.frameworks.resuming import course
from tests.models import loaded, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOLERANCE, TOKENS = 1e-4, course.BATCH * course.LENGTH
ADAMW, SKIPPING = "olmo_core.optim.AdamWConfig", "olmo_core.optim.SkipStepAdamWConfig"
NO_DECAY = {"params": ["*norm.weight"], "opts": {"weight_decay": 0.0}}
# OLMo-core counts a step before it sets its rate, so this is the course's schedule.
LINEAR = {
    "_CLASS_": "olmo_core.optim.LinearWithWarmup",
    "warmup": 1,
    "t_max": course.STEPS + 1,
    "alpha_f": 0.0,
}
SETTINGS = {"olmo3": {"num_hidden_layers": 4}, "qwen3": {"tie_word_embeddings": True}, "flex_olmo": {}}


def in_torch(model, start, stop, load=None, save=None):
    optimizer = course.adamw(model.train())
    scheduler, losses = course.schedule(optimizer), []

    def state():
        weights, optim = get_state_dict(model, optimizer)
        return {"model": weights, "optim": optim, "scheduler": scheduler.state_dict()}

    if load:
        dcp.load(found := state(), checkpoint_id=load, no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optim"])
        scheduler.load_state_dict(found["scheduler"])
    for tokens in map(course.batch, range(start, stop)):
        (loss := course.loss_of(model(tokens).logits, tokens)).backward()
        optimizer.step(), scheduler.step(), model.zero_grad()
        losses.append(loss.item())
    if save:
        dcp.save(state(), checkpoint_id=save, no_dist=True)
    return losses


def experiment_for(folder, optimizer, scheduler=LINEAR):
    """The model of reloom's config.json, and its optimizer if it has one."""
    experiment = config_of(folder)
    own = {
        "optim": course.ADAM | {"group_overrides": [NO_DECAY]},
        "rank_microbatch_size": 1,
        "max_sequence_length": 1,
    }
    module = experiment.setdefault("train_module", own)
    module["optim"]["_CLASS_"] = optimizer
    module |= {"scheduler": scheduler} if scheduler else {}
    if experts := experiment["model"]["block"].get("feed_forward_moe"):
        experts["lb_loss_weight"] = None  # The course has no such loss.
    return experiment


def gap(losses, wanted):
    largest = (torch.tensor(losses) - torch.tensor(wanted)).abs().max().item()
    print(f"largest gap in {len(losses)} losses: {largest:.1e}")
    return largest


@pytest.fixture
def start(recipe, tmp_path):
    return saved(tmp_path / "start", recipe, pad_token_id=None, **SETTINGS[recipe])


@pytest.mark.parametrize(
    ("recipe", "optimizer", "ranks"), [("olmo3", SKIPPING, 2), ("qwen3", ADAMW, 0), ("flex_olmo", ADAMW, 2)]
)
def test_from_torch_to_olmo_core_and_back(recipe, optimizer, ranks, start, tmp_path):
    wanted = in_torch(loaded(start), 0, 9)
    in_torch(loaded(start), 0, 3, save=tmp_path / "torch")
    options = {"optimizer": True, "check": True}
    reloom.convert(
        tmp_path / "torch",
        out := tmp_path / "out",
        "olmo-core",
        config=start,
        tokens_per_step=TOKENS,
        **options,
    )
    experiment = experiment_for(out, optimizer)
    losses, tokens = in_olmo_core("train", experiment, out, run := tmp_path / "run", 6, ranks=ranks)
    assert gap(losses, wanted[3:6]) < TOLERANCE and tokens == 6 * TOKENS
    reloom.convert(run / "step6", back := tmp_path / "back", "dcp", set={"pad_token_id": None}, **options)
    assert gap(in_torch(course.untrained(back), 6, 9, load=back), wanted[6:]) < TOLERANCE


@pytest.mark.parametrize("recipe", ["olmo3"])
def test_control_a_run_that_leaves_its_moments_behind(recipe, start, tmp_path):
    wanted = in_torch(loaded(start), 0, 6)
    in_torch(loaded(start), 0, 3, save=tmp_path / "torch")
    reloom.convert(
        tmp_path / "torch",
        out := tmp_path / "out",
        "olmo-core",
        config=start,
        optimizer=True,
        tokens_per_step=TOKENS,
    )
    losses, _ = in_olmo_core(
        "train", experiment_for(out, ADAMW), out, tmp_path / "run", 6, load_optim_state=False
    )
    assert gap(losses, wanted[3:]) > 100 * TOLERANCE


@pytest.mark.parametrize("recipe", ["olmo3"])
def test_a_run_that_olmo_core_began_with_a_padded_vocabulary(recipe, start, tmp_path):
    """It goes on in torch, and in OLMo-core under nothing but the config that reloom wrote."""
    reloom.convert(start, first := tmp_path / "first", "olmo-core", pad_vocab_multiple=128)
    experiment = experiment_for(first, SKIPPING)
    wanted, _ = in_olmo_core(
        "train", experiment, first / "model_and_optim", run := tmp_path / "run", 6, ranks=2
    )
    reloom.convert(run / "step3", back := tmp_path / "back", "dcp", optimizer=True)
    assert gap(in_torch(course.untrained(back), 3, 6, load=back), wanted[3:]) < TOLERANCE
    reloom.convert(run / "step3", again := tmp_path / "again", "olmo-core", optimizer=True, check=True)
    losses, tokens = in_olmo_core("train", config_of(again), again, tmp_path / "on", 6)
    assert gap(losses, wanted[3:]) < TOLERANCE and tokens == 6 * TOKENS
    reloom.convert(run, tmp_path / "all", iterations="all")
    assert sorted(folder.name for folder in (tmp_path / "all").iterdir()) == ["step3", "step6"]
    assert loaded(tmp_path / "all/step6").config.vocab_size == 101


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConstantScheduler", {}),
        ("ConstantWithWarmup", {"warmup": 7, "warmup_min_lr": 0.01}),
        ("LinearWithWarmup", {"warmup_fraction": 0.2, "alpha_f": 0.3}),
        ("CosWithWarmup", {"warmup_steps": 5, "t_max": 31}),
        ("InvSqrtWithWarmup", {"warmup": 4}),
        ("WSD", {"warmup": 3, "decay_fraction": 0.3, "decay_min_lr": 0.02}),
    ],
)
def test_the_rates_of_its_schedulers(name, settings):
    steps = range(1, 41)
    config, wanted = in_olmo_core(
        "rates_of", {"_CLASS_": f"olmo_core.optim.{name}", **settings}, 0.5, steps, 40
    )
    scheduler = schedules.read(Section(config, "scheduler"), 40, 1)
    assert [scheduler.rate(0.5, step) for step in steps] == pytest.approx(wanted, rel=1e-12)
    shape = scheduler.shape(0.5, 10, 1)
    assert (shape is None) == (name == "InvSqrtWithWarmup")
    assert not shape or [0.5 * shape.share(taken) for taken in range(10, 40)] == pytest.approx(
        wanted[10:], rel=1e-12
    )


@pytest.mark.parametrize("style", ["constant", "linear", "cosine"])
def test_a_written_scheduler_goes_on_with_the_runs_rates(style):
    shape = Schedule(style=style, warmup=4, decay_from=9, decay_to=30, floor=0.2)
    _, rates = in_olmo_core("rates_of", schedules.written(shape, 9), 1.0, range(10, 41), 99)
    assert rates == pytest.approx([shape.share(taken) for taken in range(9, 40)], rel=1e-12)
