"""Trainer's optimizer.pt has no names, so the catalogue's order of parameters is held to transformers' own."""

import pytest
import torch
import transformers

import reloom
from reloom.layouts.optimizers.order import order_of
from tests.models import AS_ANOTHER, MORE_RECIPES, OLMO_RECIPES, RECIPES, build, loaded

BUILT = [recipe for recipe in RECIPES | MORE_RECIPES | OLMO_RECIPES if recipe not in (*AS_ANOTHER, "kimi_k2")]
OTHER_HEADS = [
    ("bert", "BertForSequenceClassification"),
    ("bert", "BertForQuestionAnswering"),
    ("roberta-prelayernorm", "RobertaPreLayerNormForSequenceClassification"),
    ("llama", "LlamaForSequenceClassification"),
]


@pytest.mark.parametrize(("recipe", "class_name"), [*((recipe, None) for recipe in BUILT), *OTHER_HEADS])
def test_the_groups_are_trainers(recipe, class_name, tmp_path):
    (model := build(recipe, class_name)).save_pretrained(tmp_path)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    wanted = [[name for name in names if (name in decayed) == does] for does in (True, False)]
    assert order_of(reloom.open(tmp_path), sorted(names)).trainer_groups() == wanted


@pytest.mark.parametrize("recipe", ["qwen3_5_moe", "nemotron_h-latent", "gemma3", "gemma4_text", "t5-untied"])
def test_the_state_goes_to_megatron_and_returns_to_its_numbers(recipe, hf_folder, tmp_path):
    model = loaded(hf_folder(recipe))
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    )
    trainer.create_optimizer_and_scheduler(10)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
    trainer.optimizer.step()
    trainer.lr_scheduler.step()
    trainer.state.global_step = 1
    trainer._save_checkpoint(model, None)
    reloom.convert(
        tmp_path / "checkpoint-1", tmp_path / "run", "megatron", optimizer=True, global_batch_size=8
    )
    reloom.convert(tmp_path / "run", tmp_path / "back", optimizer=True)
    got, wanted = (torch.load(tmp_path / name / "optimizer.pt")["state"] for name in ("back", "checkpoint-1"))
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)
