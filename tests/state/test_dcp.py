"""Distributed checkpoints and per-rank files as torch itself saves and loads them."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import reloom
from tests.files import assert_same_tensors
from tests.models import RECIPES, build, loaded, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

BY_TYPE = {}
for _recipe, (_class, _) in RECIPES.items():
    BY_TYPE.setdefault(_class, _recipe)


def after_a_step(recipe):
    model = build(recipe, num_hidden_layers=2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(token_ids(), labels=token_ids()).loss.backward()
    optimizer.step()
    return model, optimizer


def assert_resumes_as(folder, model, optimizer, tmp_path, **reading):
    reloom.convert(folder, tmp_path / "out", "dcp", optimizer=True, check=True, **reading)
    found = {f"model.{name}": torch.empty_like(p) for name, p in model.state_dict().items()}
    wanted = {f"model.{name}": p for name, p in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for kind, value in optimizer.state[parameter].items():
            found[key := f"optim.state.{name}.{kind}"], wanted[key] = torch.empty_like(value), value
    dcp.load(found, checkpoint_id=tmp_path / "out", no_dist=True)
    assert [key for key in wanted if not torch.equal(found[key], wanted[key])] == []


@pytest.mark.parametrize("recipe", BY_TYPE.values())
def test_the_names_are_those_of_the_live_model(recipe, tmp_path):
    model = build(recipe)
    model.save_pretrained(tmp_path / "hf")
    reloom.convert(tmp_path / "hf", tmp_path / "dcp", "dcp", check=True)
    found = {name: torch.empty_like(tensor) for name, tensor in model.state_dict().items()}
    dcp.load({"model": found}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert all(torch.equal(found[name], tensor) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("recipe", ["qwen3_vl", "qwen3_5_moe", "mistral3", "gemma3"])
def test_a_vision_models_save_is_not_taken_for_megatrons_or_torchtitans(recipe, hf_folder, tmp_path):
    dcp.save({"model": loaded(source := hf_folder(recipe)).state_dict()}, checkpoint_id=tmp_path / "run")
    found = reloom.diff(tmp_path / "run", source, config=source)
    assert found.equal and found.a.layout == "dcp"


@pytest.mark.parametrize(
    "names", [["model.embeddings.tok_embeddings"], ["model.tok_embeddings", "model.layers.0.attention.wqkv"]]
)
def test_nor_is_a_model_that_shares_a_name_with_torchtitan(names, tmp_path):
    dcp.save({f"{name}.weight": torch.ones(3, 2) for name in names}, checkpoint_id=tmp_path / "run")
    assert (
        reloom.convert(
            tmp_path / "run", tmp_path / "out", set={"model_type": "other"}, accept="unknown-model"
        ).source_layout
        == "dcp"
    )


@pytest.mark.parametrize("form", ["bare", "lightning", "flattened"])
def test_any_nesting(form, tmp_path):
    model, optimizer = after_a_step("qwen3")
    held = torch.nn.ModuleDict({"net": model}) if form == "lightning" else model
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    weights, state = get_state_dict(held, optimizer, options=options)
    nested = {
        "bare": weights | {"optimizer": state, "dataloader": {"position": torch.ones(2)}, "step": 1},
        "lightning": {"state_dict": weights, "optimizer_0": state},
        "flattened": {"app": {"model": weights, "optim": state}},
    }
    dcp.save(nested[form], checkpoint_id=tmp_path / "run/step-1", no_dist=True)
    with pytest.raises(reloom.ReloomError, match="--config"):
        reloom.open(tmp_path / "run/step-1")
    model.config.save_pretrained(tmp_path / "run")
    assert_resumes_as(tmp_path / "run/step-1", model, optimizer, tmp_path)


def test_a_second_set_of_weights_is_not_passed_over(tmp_path):
    model = build("llama")
    average = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    dcp.save({"model": model.state_dict(), "ema": average}, checkpoint_id=tmp_path, no_dist=True)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(reloom.ReloomError, match="No rule places"):
        reloom.open(tmp_path)
    assert_same_tensors(dict(reloom.stream(tmp_path, drop=["ema.*"])), model.state_dict())
    assert_same_tensors(dict(reloom.stream(tmp_path, drop=["model.*"])), average)


def save_ranks(folder, model, optimizer, sizes):
    """As verl does. Each rank is played in turn."""
    world = sizes[0] * sizes[1]
    model.config.save_pretrained(folder / "huggingface")
    for rank in range(world):
        dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
        mesh = init_device_mesh("cpu", sizes)

        def share(whole, mesh=mesh, place=rank % sizes[1]):
            local = (*whole.chunk(sizes[1]), *[whole[:0]] * sizes[1])[place].clone()
            return DTensor.from_local(
                local, mesh, [Replicate(), Shard(0)], shape=whole.shape, stride=whole.stride()
            )

        state = optimizer.state_dict()
        state["state"] = {
            n: {k: share(v) if v.ndim else v for k, v in s.items()} for n, s in state["state"].items()
        }
        weights = {name: share(tensor) for name, tensor in model.state_dict().items()}
        for kind, content in (("model", weights), ("optim", state)):
            torch.save(content, folder / f"{kind}_world_size_{world}_rank_{rank}.pt")
        dist.destroy_process_group()


def test_per_rank_files_with_replicas_and_empty_shares(tmp_path):
    model, optimizer = after_a_step("qwen3")
    save_ranks(actor := tmp_path / "run/global_step_1/actor", model, optimizer, (2, 5))
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("1")
    assert_resumes_as(tmp_path / "run", model, optimizer, tmp_path)
    (actor / "model_world_size_10_rank_3.pt").replace(actor / "model_world_size_10_rank_4.pt")
    with pytest.raises(reloom.ReloomError, match=r"lacks model_world_size_10_rank_3\.pt"):
        reloom.open(actor)
    (actor / "model_world_size_10_rank_3.pt").hardlink_to(actor / "model_world_size_10_rank_4.pt")
    with pytest.raises(reloom.ReloomError, match="do not fit together"):
        reloom.open(actor)


def test_the_safetensors_form(tmp_path):
    model = build("llama", num_hidden_layers=2)
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "dcp"), save_distributed=True)
    dcp.save(model.state_dict(), storage_writer=writer, no_dist=True)
    model.save_pretrained(tmp_path / "hf")
    found = reloom.diff(tmp_path / "dcp", tmp_path / "hf", config=tmp_path / "hf")
    assert found.equal and found.a.layout == "dcp"
    model.config.save_pretrained(own := tmp_path / "dcp/.hf_metadata")  # as NeMo Automodel does
    (own / "vocab.txt").write_text("word")
    assert "vocab.txt" in reloom.convert(tmp_path / "dcp", tmp_path / "out").files
