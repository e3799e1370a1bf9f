"""Files are believed about their rank and their step."""

import os
import pickle
import random
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reloom
from reloom.layouts.registry import saves_in
from reloom.storage.location import Location
from tests.deepspeed.zero import save_zero
from tests.differences import differs
from tests.files import editing_json
from tests.models import build
from tests.state.cases import checkpoint, unrecorded
from tests.state.test_dcp import after_a_step, save_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")

UNIVERSAL = "universal-zero3-qwen3-tied-w3"
SEEDS = range(3)


def swap(one, other):
    one.rename(spare := one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def damaged(source, cause, **options):
    with pytest.raises(reloom.ReloomError, match=cause) as refusal:
        reloom.convert(source, source.with_name("out"), "dcp", **options)
    assert refusal.value.code == "damaged" and not source.with_name("out").exists()


def copy_of(name, tmp_path):
    return shutil.copytree(checkpoint(name), tmp_path / "run")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("stage", "kind"), [(1, "optim"), (3, "optim"), (3, "model")])
def test_swapped_zero_ranks(stage, kind, seed, tmp_path):
    chance, model = random.Random(seed), build("llama-tied", num_hidden_layers=1)
    tag = save_zero(
        tmp_path / "run", model, stage, chance.randint(2, 12), frozen=["model.norm.weight"], trim=False
    )
    model.config.save_pretrained(tmp_path / "run")
    swap(*chance.sample(sorted(tag.glob(f"zero*{kind}_states.pt")), 2))
    damaged(tmp_path / "run", "files were swapped")


@pytest.mark.parametrize("name", ["state-zero3-qwen3-tied-w3", UNIVERSAL])
def test_deepspeeds_model_files_of_another_step(name, tmp_path):
    for file in (run := copy_of(name, tmp_path)).glob("*/*model_states.pt"):
        torch.save(torch.load(file, weights_only=False) | {"global_steps": 7}, file)
    options = {"optimizer": True, **unrecorded(name)}
    assert "of step 7, but the optimizer's files are of step 3" in differs(
        run, "mixed-files", "dcp", **options
    )
    reloom.convert(run, tmp_path / "out", "dcp", accept=["mixed-files"], **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_swapped_files_of_a_universal_checkpoint(seed, tmp_path):
    run, kinds = copy_of(UNIVERSAL, tmp_path), ["fp32", "exp_avg", "exp_avg_sq"]
    folder = random.Random(seed).choice(sorted(run.glob("*/zero/*.weight")))
    swap(*(folder / f"{kind}.pt" for kind in kinds if kind != kinds[seed]))
    damaged(run, "files were swapped", optimizer=True, **unrecorded(UNIVERSAL))


def test_swapped_moments_whose_files_do_not_say_their_names(tmp_path):
    reloom.convert(
        checkpoint("state-trainer-llama"), run := tmp_path / "run", "deepspeed-universal", optimizer=True
    )
    swap(*run.glob("*/zero/lm_head.weight/exp_avg*.pt"))
    damaged(run, "no mean of squares", optimizer=True)


def test_a_larger_tensor_in_a_norms_place(tmp_path):
    [zero] = (run := copy_of(UNIVERSAL, tmp_path)).glob("*/zero")
    shutil.copyfile(zero / "model.embed_tokens.weight/fp32.pt", zero / "model.norm.weight/fp32.pt")
    damaged(run, r"model\.norm\.weight/fp32\.pt has the shape", **unrecorded(UNIVERSAL))


@pytest.mark.parametrize("name", ["state-trainer-llama", "fsdp-trainer-llama-w2"])
@pytest.mark.parametrize("step", [2, 6])
def test_adams_step_beside_another_of_trainers(name, step, tmp_path):
    with editing_json((run := copy_of(name, tmp_path)) / "trainer_state.json") as state:
        state["global_step"] = step
    options = {"optimizer": True, **unrecorded(name)}
    assert f"of step {step}, but the optimizer has taken 3" in differs(run, "mixed-files", "dcp", **options)
    # With a scaler, the scheduler, which is at 3 too, shows that steps were skipped.
    torch.save(torch.amp.GradScaler("cpu").state_dict(), run / "scaler.pt")
    assert bool(step < 3) == any("[mixed-files]" in w for w in warnings_of(run, **options))


def warnings_of(run, **options):
    return reloom.convert(
        run, "memory://out", "dcp", dry_run=True, accept=["mixed-files"], **options
    ).warnings


@pytest.fixture(scope="module")
def verl_run(tmp_path_factory):
    actor = tmp_path_factory.mktemp("verl") / "global_step_1/actor"
    save_ranks(actor, *after_a_step("qwen3"), (1, 4))
    return actor.parent


def at_steps(actor, steps):
    for rank, step in enumerate(steps):
        torch.save({"lr_scheduler": {"last_epoch": step}}, actor / f"extra_state_world_size_4_rank_{rank}.pt")


@pytest.mark.parametrize("seed", SEEDS)
def test_verls_ranks(seed, verl_run, tmp_path):
    chance, actor = random.Random(seed), shutil.copytree(verl_run, tmp_path / verl_run.name) / "actor"
    at_steps(actor, chance.sample([1, 1, 1, 2], 4))
    damaged(actor, "not of one save: the step is")
    at_steps(actor, [2] * 4)
    assert "its scheduler has taken 2 and its optimizer 1" in differs(
        actor, "mixed-files", "dcp", optimizer=True
    )
    at_steps(actor, [1] * 4)
    assert len(warnings_of(actor, optimizer=True)) == 1
    swap(*chance.sample(sorted(actor.glob("optim*")), 2))
    damaged(actor, "files were swapped", optimizer=True)


def save_dcp(folder, step):
    model = build("llama-tied", num_hidden_layers=1)
    weights = {name: tensor + step for name, tensor in model.state_dict().items()}
    state = {name: {"step": torch.tensor(float(step))} for name in weights}
    writer = dcp.FileSystemWriter(folder, thread_count=3, sync_files=False)
    dcp.save({"model": weights, "optim": {"state": state}}, storage_writer=writer, no_dist=True)
    model.config.save_pretrained(folder.parent)
    return sorted(folder.glob("*.distcp"))


def age(folder, seconds):
    for path in (*folder.iterdir(), folder):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("is_moved", "seconds"), [(False, 0.05), (True, 600)])
def test_a_save_that_a_restarted_run_is_writing_again(is_moved, seconds, seed, tmp_path):
    run, chance = tmp_path / "run", random.Random(seed)
    save_dcp(run / "step-5", 5)
    run = run.rename(tmp_path / "moved") if is_moved else run
    age(run / "step-5", seconds)
    assert [save.unfinished for save in saves_in(Location.of(run))] == [""]
    for file in chance.sample(sorted(run.glob("*/*.distcp")), chance.randint(1, 3)):
        file.write_bytes(file.read_bytes())
    assert "written after .metadata" in saves_in(Location.of(run))[0].unfinished
    assert "touch .metadata" in differs(run / "step-5", "mixed-files")
    (run / "step-5/.metadata").touch()
    reloom.convert(run / "step-5", tmp_path / "out")


def test_a_copy_whose_metadata_came_first_is_whole(tmp_path):
    save_dcp(tmp_path / "run/step-5", 5)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copyfile) / "step-5"
    os.utime(copy / ".metadata", (copy.stat().st_mtime - 3600,) * 2)
    assert not reloom.convert(copy, tmp_path / "out").accepted


@pytest.mark.parametrize("rank", [1, 2])
def test_dcp_files_of_two_steps(rank, tmp_path):
    """torch stores each step once, and gave none to the first rank."""
    save = shutil.copytree(
        checkpoint(name := "fsdp-llama-w3"), tmp_path / "step-3", copy_function=shutil.copyfile
    )
    file = sorted(save.glob("*.distcp"))[rank]
    content = bytearray(file.read_bytes())
    for index, place in pickle.loads((save / ".metadata").read_bytes()).storage_data.items():
        if index.fqn.endswith(".step") and place.relative_path == file.name:
            at = content.index(torch.tensor(3.0).numpy().tobytes(), place.offset)
            content[at : at + 4] = torch.tensor(9.0).numpy().tobytes()
    file.write_bytes(content)
    (save / ".metadata").touch()
    assert f"9 in {file.name}" in differs(save, "mixed-files", **unrecorded(name))


def test_a_dcp_file_that_holds_more_than_the_metadata_says(tmp_path):
    first, *_ = save_dcp(save := tmp_path / "run/step-5", 5)
    first.write_bytes(first.read_bytes() + bytes(64))
    (save / ".metadata").touch()
    assert f"less than {first.name} holds" in differs(save, "mixed-files")


def test_torchtitans_llama_may_have_scaled_its_rope(tmp_path):
    build("llama", num_hidden_layers=1).save_pretrained(tmp_path / "hf")
    reloom.convert(tmp_path / "hf", run := tmp_path / "step-1", "torchtitan")
    (run / "reloom.json").unlink()
    assert "--set rope_scaling=null" in differs(run, "unrecorded-rope")
    assert not reloom.convert(run, tmp_path / "newer", "torchtitan", titan_release="0.4").accepted
    reloom.convert(run, tmp_path / "back", set={"rope_scaling": None})
    assert reloom.diff(tmp_path / "hf", tmp_path / "back").equal
