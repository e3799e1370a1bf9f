"""Adapters that stay unmerged, and adapters in the saves of whole runs. The real peft is the judge."""

import json
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import reloom
from tests.deepspeed.zero import save_zero
from tests.models import build, first_output, loaded
from tests.peft_adapters.test_merging import CASES, EXPERTS, assert_computes, prepared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")


def assert_peft_computes(folder, wanted, name="exported"):
    model = peft.PeftModel.from_pretrained(loaded(folder / "base"), folder / name)
    torch.testing.assert_close(first_output(model), wanted, atol=5e-5, rtol=0)


@pytest.mark.parametrize("case", ["patterns", "biases", "dora", "experts"])
def test_an_adapter_is_written_as_peft_saved_it(case, tmp_path):
    prepared(tmp_path, CASES[case][0], **CASES[case][1])
    reloom.convert(tmp_path / "adapter", tmp_path / "out", "peft", check=True)
    got, wanted = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "adapter"))
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


def trained(folder, **settings):
    """The wrapped model of a run, whose adapter is saved apart too, and what it computes."""
    wanted = prepared(folder, target_modules=["q_proj", "down_proj"], **settings)
    model = peft.PeftModel.from_pretrained(loaded(folder / "base"), folder / "adapter", is_trainable=True)
    return model, wanted


def in_zero(model, run, stage=3):
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    save_zero(run, model, stage, 2, frozen=frozen)


def in_verl(state, run):
    run.mkdir()
    torch.save(state, run / "model_world_size_1_rank_0.pt")
    (run / "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"}))


def alone(model):
    return {name: t for name, t in model.state_dict().items() if "lora_" in name or "modules_to_save" in name}


SAVES = {
    "zero 2": lambda model, run: in_zero(model, run, 2),
    "zero 3": in_zero,
    "dcp": lambda model, run: dcp.save({"app": {"model": model.state_dict()}}, checkpoint_id=run),
    "dcp of the adapter alone": lambda model, run: dcp.save(
        {"model": peft.get_peft_model_state_dict(model)}, checkpoint_id=run / "pytorch_model_fsdp_0"
    ),
    "verl": lambda model, run: in_verl(model.state_dict(), run),
    "verl's adapter alone": lambda model, run: in_verl(alone(model), run),
}


@pytest.mark.parametrize("save", SAVES)
def test_an_adapter_in_a_save_merges_and_exports(save, tmp_path):
    model, wanted = trained(tmp_path, modules_to_save=["lm_head"], use_dora="zero" in save)
    SAVES[save](model, run := tmp_path / "run")
    scale = {} if "verl" in save else {"set": {"lora_alpha": 5}}
    if scale:
        with pytest.raises(reloom.ReloomError, match="not its scale"):
            reloom.open(run, base=tmp_path / "base")
    reloom.convert(run, tmp_path / "out", base=tmp_path / "base", check=True, **scale)
    assert_computes(tmp_path, wanted)
    reloom.convert(run, tmp_path / "exported", "peft", check=True, **scale)
    assert_peft_computes(tmp_path, wanted)


def test_a_trainers_empty_adapter_file_gives_way_to_its_shards(tmp_path):
    model, wanted = trained(tmp_path, bias="all", use_rslora=True)
    in_zero(model, run := tmp_path / "adapter")
    file = run / "adapter_model.safetensors"
    save_file({name: torch.empty(0) for name in load_file(file)}, file)
    assert reloom.convert(run, tmp_path / "exported", "peft").source_layout == "deepspeed-zero"
    assert_peft_computes(tmp_path, wanted)
    shutil.copy(tmp_path / "base" / "config.json", run)
    reloom.convert(run, tmp_path / "out")
    assert_computes(tmp_path, wanted)


def test_of_several_adapters_one_must_be_chosen(tmp_path):
    model, wanted = trained(tmp_path)
    model.add_adapter("reference", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    in_verl(model.state_dict(), tmp_path / "run")
    with pytest.raises(reloom.ReloomError, match="several adapters: default, reference"):
        reloom.open(tmp_path / "run", config=tmp_path / "base")
    reloom.convert(tmp_path / "run", tmp_path / "out", config=tmp_path / "base", pick="default")
    assert_computes(tmp_path, wanted)


THROUGH_MEGATRON = {
    "qwen2": {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"v_proj": 2}},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"], "layers_to_transform": [1]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"]},
    "mixtral": {"target_modules": ["k_proj"], "target_parameters": [*EXPERTS, "mlp.gate.weight"]},
    "gpt_oss": {"target_parameters": EXPERTS},
    "qwen3_5_moe": {"target_modules": ["q_proj"], "target_parameters": EXPERTS},
}  # fmt: skip


@pytest.mark.parametrize("recipe", THROUGH_MEGATRON)
def test_an_adapter_computes_the_same_after_megatrons_form(recipe, tmp_path):
    """tests/frameworks/bridge holds that form to Bridge and ms-swift."""
    wanted = prepared(tmp_path, recipe, **THROUGH_MEGATRON[recipe])
    options = {"for_": "ms-swift", "tp": 2} if recipe == "qwen2" else {"accept": ["stock-builder"]}
    between = tmp_path / "between"
    reloom.convert(
        tmp_path / "adapter", between, "megatron-lora", base=tmp_path / "base", check=True, **options
    )
    reloom.convert(between, tmp_path / "exported", "peft", base=tmp_path / "base", check=True)
    assert_peft_computes(tmp_path, wanted)
    reloom.convert(between, tmp_path / "out", base=tmp_path / "base")
    assert_computes(tmp_path, wanted)


def test_refusals_name_their_cause(tmp_path):
    prepared(tmp_path)
    adapter, base, out = (tmp_path / name for name in ("adapter", "base", "out"))

    def refused(source, to, cause, **options):
        with pytest.raises(reloom.ReloomError, match=cause):
            reloom.convert(source, out, to, **options)

    refused(base, "peft", "is a whole model")
    refused(adapter, "peft", "base is not recorded", optimizer=True)
    refused(adapter, "megatron-lora", "--for bridge, which loads it at any TP", base=base, tp=2)
    build("qwen2", hidden_size=36).save_pretrained(tmp_path / "wider")
    refused(adapter, "peft", "does not fit its base", base=tmp_path / "wider")
    reloom.convert(adapter, run := tmp_path / "run", "megatron-lora", base=base)
    refused(
        run, "hf", r"does not fit its base: .*linear_in.weight is float32 \[3, 24\]", base=tmp_path / "wider"
    )
    refused(adapter, "hf", "cannot be the base of another", base=run)
    (run / "iter_0000000" / "run_config.yaml").unlink()
    refused(run, "hf", "not its scale", base=base)
    prepared(tmp_path, modules_to_save=["norm"])
    refused(adapter, "megatron-lora", "no place for .*norm.weight", base=base)
    prepared(tmp_path, target_modules=["lm_head"], embeddings=False)
    refused(adapter, "megatron-lora", "no place for .*lm_head", base=base)
