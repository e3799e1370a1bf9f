"""An optimizer that numbers its parameters is read rightly or not at all, whatever was frozen and however grouped."""

import random

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reloom
from tests.models import DECODER, loaded, randomised

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def stepped(model, groups, kind=torch.optim.AdamW, **settings):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
    (optimizer := kind(groups, **settings)).step()
    return optimizer


def as_lightning(model, optimizers, file, **more):
    weights = {f"net.{name}": tensor for name, tensor in model.state_dict().items()}
    states = [optimizer.state_dict() for optimizer in optimizers]
    torch.save({"state_dict": weights, "optimizer_states": states, "global_step": len(states), **more}, file)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(file.parent)
    return file


def as_trainer(model, folder):
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    trained = [(name in decayed, p) for name, p in model.named_parameters() if p.requires_grad]
    halves = [[p for decays, p in trained if decays == does] for does in (True, False)]
    optimizer = stepped(model, [{"params": halves[0]}, {"params": halves[1], "weight_decay": 0.0}])
    model.save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return optimizer


def assert_has_the_state_of(optimizers, model, folder):
    """`folder` is of the layout dcp."""
    wanted = {
        f"optim.state.{name}.{kind}": value
        for optimizer in optimizers
        for name, parameter in model.named_parameters()
        for kind, value in optimizer.state.get(parameter, {}).items()
    }
    keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert {key for key in keys if key.startswith("optim.state.")} == wanted.keys()
    dcp.load(
        found := {key: torch.empty_like(v) for key, v in wanted.items()}, checkpoint_id=folder, no_dist=True
    )
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def test_runs_drawn_at_random(hf_folder, tmp_path):
    parts = [
        "vision_tower",
        "projector",
        "embed_tokens",
        "layers.0.",
        "layers.1.mlp",
        "k_proj",
        "language_model.norm",
    ]
    model, outcomes = loaded(hf_folder("gemma3")), []
    for seed in range(8):
        chance = random.Random(seed)
        frozen, apart = chance.sample(parts, chance.randrange(3)), chance.choice([None, *parts[:3]])
        splits = chance.random() < 0.6
        groups = {}
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not any(part in name for part in frozen)
            if parameter.requires_grad:
                groups.setdefault((bool(apart and apart in name), splits and parameter.ndim < 2), []).append(
                    parameter
                )
        listed = [{"params": own, "lr": 0.1 / (1 + key[0])} for key, own in groups.items()]
        optimizers = [stepped(model, chance.sample(listed, len(listed)))]
        file, out = as_lightning(model, optimizers, tmp_path / "last.ckpt"), tmp_path / str(seed)
        try:
            reloom.convert(file, out, "dcp", optimizer=True)
            outcomes.append("inferred")
        except reloom.ReloomError as refusal:
            assert "--set optimizer.frozen" in str(refusal), (seed, frozen, apart)
            stated = {"optimizer.frozen": ",".join(f"*{part}*" for part in frozen)}
            reloom.convert(file, out, "dcp", optimizer=True, set=stated)
            outcomes.append("stated")
        assert_has_the_state_of(optimizers, model, out)
    assert outcomes.count("inferred") > outcomes.count("stated") > 0


def test_parameters_that_a_script_sorted_by_name_are_refused(hf_folder, tmp_path):
    model = loaded(hf_folder("llama"))
    optimizer = stepped(model, [parameter for _, parameter in sorted(model.named_parameters())])
    with pytest.raises(reloom.ReloomError, match=r"sorted its parameters|state for it has"):
        reloom.convert(
            as_lightning(model, [optimizer], tmp_path / "a.ckpt"), tmp_path / "out", "dcp", optimizer=True
        )


@pytest.mark.parametrize("name", ["PhimoeForCausalLM", "CohereForCausalLM"])
def test_trainer_with_a_model_that_has_no_table(name, tmp_path):
    """Phimoe's experts are fused only in memory, and Cohere's head is tied."""
    model = randomised(name, **DECODER, **({"num_local_experts": 3} if "moe" in name else {}))
    optimizer = as_trainer(model, run := tmp_path / "run")
    assert reloom.open(run).structure is None
    reloom.convert(run, tmp_path / "dcp", "dcp", optimizer=True, check=True)
    assert_has_the_state_of([optimizer], model, tmp_path / "dcp")
    for source in (run, tmp_path / "dcp"):
        reloom.convert(source, back := source.with_suffix(".back"), optimizer=True, check=True)
        found = torch.load(back / "optimizer.pt")["state"]
        torch.testing.assert_close(found, optimizer.state_dict()["state"], atol=0, rtol=0)


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "betas": (0.9, 0.99), "weight_decay": 0.0})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["exp_avg"] = 0.01 * parameter.grad


def test_each_group_has_its_own_optimizer(hf_folder, tmp_path):
    model = loaded(hf_folder("llama"))
    layers = [[p for p in model.model.layers.parameters() if p.ndim == axes] for axes in (2, 1)]
    optimizers = [
        stepped(model, layers[0], torch.optim.Muon),
        stepped(model, layers[1], Lion),
        stepped(
            model, [model.model.embed_tokens.weight, model.model.norm.weight], torch.optim.SGD, momentum=0.8
        ),
        stepped(model, model.lm_head.parameters()),
    ]
    file = as_lightning(model, optimizers, tmp_path / "last.ckpt")
    report = reloom.convert(file, tmp_path / "out", "dcp", optimizer=True, check=True)
    assert_has_the_state_of(optimizers, model, tmp_path / "out")
    assert (
        "3. SGD at lr=0.001, weight_decay=0 for model.embed_tokens.weight, model.norm.weight;"
        in report.warnings[0]
    )
    with pytest.raises(reloom.ReloomError, match="no state of Lion for Megatron"):
        reloom.convert(file, tmp_path / "no", "megatron", optimizer=True)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "use_dora": True, "bias": "lora_only"}),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"target_modules": ["k_proj"], "trainable_token_indices": [3, 5]}),
        (
            "qwen3_moe",
            {"target_modules": ["k_proj"], "target_parameters": ["gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_lora_run_of_trainer(recipe, settings, hf_folder, tmp_path):
    model = peft.get_peft_model(loaded(base := hf_folder(recipe)), peft.LoraConfig(r=2, **settings))
    optimizer = as_trainer(model, run := tmp_path / "run")
    reloom.convert(run, tmp_path / "dcp", "dcp", base=base, optimizer=True, check=True)
    assert_has_the_state_of([optimizer], model, tmp_path / "dcp")
    reloom.convert(tmp_path / "dcp", tmp_path / "back", "peft", base=base, optimizer=True, check=True)
    found = torch.load(tmp_path / "back/optimizer.pt")["state"]
    torch.testing.assert_close(found, optimizer.state_dict()["state"], atol=0, rtol=0)
    with pytest.raises(reloom.ReloomError, match="belongs to its adapter"):
        reloom.convert(run, tmp_path / "merged", base=base, optimizer=True)
