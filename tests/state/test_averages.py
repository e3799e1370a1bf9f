"""`--pick ema` gives the moving average, however the run keeps it."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim.swa_utils import AveragedModel

import reloom
from tests.files import tensors_in
from tests.models import loaded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def run(hf_folder):
    """Its head is tied, and its last norm was frozen."""
    model = loaded(hf_folder("llama-tied"))
    model.model.norm.requires_grad_(False)
    average = copy.deepcopy(model)
    for parameter in filter(lambda p: p.requires_grad, average.parameters()):
        parameter.data *= 0.9
    return model, average


def trained(model):
    return {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}


def under(start, model):
    return {start + name: tensor for name, tensor in model.state_dict().items()}


SAVES = {
    "by torch's class": lambda m, a: {"model": m.state_dict(), "ema": AveragedModel(a).state_dict()},
    "of the parameters": lambda m, a: {"model": m.state_dict(), "model_ema": trained(a) | {"decay": 0.9}},
    "in a module": lambda m, a: {"state_dict": under("net.", m) | under("ema.ema_model.", a)},
    "by Lightning": lambda m, a: {"state_dict": under("net.", a), "current_model_state": under("net.", m)},
    "numbered": lambda m, a: {
        "state_dict": m.state_dict(),
        "ema": {"shadow_params": list(trained(a).values())},
    },
}


def save(content, container, folder):
    if container == "file":
        torch.save(content, folder / "last.ckpt")
    else:
        dcp.save(content, checkpoint_id=folder / "last.ckpt", no_dist=True)
    return folder / "last.ckpt"


def assert_has_the_weights_of(model, folder):
    torch.testing.assert_close(tensors_in(folder), dict(model.named_parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "container"),
    [*((kind, "file") for kind in SAVES), *((kind, "dcp") for kind in list(SAVES)[:-1])],
)
def test_the_average_is_exported(kind, container, run, tmp_path):
    source = save(SAVES[kind](*run), container, tmp_path)
    reloom.convert(source, tmp_path / "out", config=tmp_path / "llama-tied", pick="ema", check=True)
    assert_has_the_weights_of(run[1], tmp_path / "out")


@pytest.mark.parametrize("container", ["file", "dcp"])
def test_lightnings_run_goes_on_from_its_own_weights(container, run, tmp_path):
    model = copy.deepcopy(run[0])
    optimizer = torch.optim.AdamW([(f"net.{n}", p) for n, p in model.named_parameters() if p.requires_grad])
    model(tokens := torch.arange(6)[None], labels=tokens).loss.backward()
    optimizer.step()
    state = optimizer.state_dict()
    if container == "dcp":
        names = state["param_groups"][0]["params"] = state["param_groups"][0].pop("param_names")
        state["state"] = dict(zip(names, state["state"].values(), strict=True))
    content = SAVES["by Lightning"](model, run[1]) | {"optimizer_0": state}
    source, options = (
        save(content, container, tmp_path),
        {"config": tmp_path / "llama-tied", "optimizer": True},
    )
    reloom.convert(source, tmp_path / "out", accept=["weight-decay"], **options)
    assert_has_the_weights_of(model, tmp_path / "out")
    with pytest.raises(reloom.ReloomError, match="belongs to the run's own weights"):
        reloom.convert(source, tmp_path / "no", pick="ema", **options)


def test_an_average_of_another_model_is_refused(run, tmp_path):
    source = save(
        {"model": run[0].state_dict(), "ema": {"encoder.weight": torch.ones(2, 2)}}, "file", tmp_path
    )
    with pytest.raises(reloom.ReloomError, match="are not those of the weights beside it"):
        reloom.convert(source, tmp_path / "out", config=tmp_path / "llama-tied", pick="ema")
