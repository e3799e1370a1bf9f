"""The state that the real frameworks saved, against the state that their live optimizers had."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reloom
from tests.differences import differs
from tests.files import golden_error, run_main, stored_outputs
from tests.models import loaded
from tests.state.cases import (
    CASES,
    GOLDEN,
    RESUMING,
    assert_has_the_state_of,
    checkpoint,
    described,
    unrecorded,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize("name", CASES)
def test_the_state_is_read_bit_for_bit(name):
    assert_has_the_state_of(name, checkpoint(name), **unrecorded(name))


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("state")])
def test_the_weights_alone_are_the_same_model(name, tmp_path):
    report = reloom.convert(checkpoint(name), tmp_path / "hf", **unrecorded(name))
    assert report.source_layout == described(name)["layout"]
    assert golden_error(loaded(tmp_path / "hf"), GOLDEN / name) < 1e-5
    assert not (tmp_path / "hf/optimizer.pt").exists()


@pytest.mark.parametrize("layout", ["hf", "dcp", "megatron", "deepspeed-universal"])
@pytest.mark.parametrize("name", ["fsdp-qwen3moe-w3", "state-megatron-qwen3-tied-bf16-pp2-buckets"])
def test_each_target_keeps_it(name, layout, tmp_path):
    reloom.convert(checkpoint(name), tmp_path / "out", layout, check=True, **RESUMING, **unrecorded(name))
    (tmp_path / "out/reloom.json").unlink()
    assert_has_the_state_of(name, tmp_path / "out")


@pytest.mark.parametrize("name", ["state-megatron-mixtral-ep2-dp-reshardable", "state-zero3-qwen3-tied-w3"])
def test_torch_takes_the_step_that_the_framework_took(name, tmp_path):
    reloom.convert(checkpoint(name), out := tmp_path / "out", "dcp", optimizer=True, **unrecorded(name))
    config = transformers.AutoConfig.from_pretrained(out)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    groups = [{"params": [p for p in model.parameters() if (p.ndim == 1) == flat]} for flat in (False, True)]
    optimizer = torch.optim.AdamW(groups, lr=0.5, weight_decay=0.5)
    saved = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=out, no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"])
    wanted = stored_outputs(GOLDEN / name)
    model(wanted["next.input_ids"], labels=wanted["next.input_ids"]).loss.backward()
    optimizer.step()
    assert (model.eval()(wanted["input.input_ids"]).logits - wanted["next.logits"]).abs().max() < 5e-5


def test_megatron_keeps_its_schedule_its_samples_and_its_working_dtype(tmp_path):
    name = "state-megatron-qwen3-tied-bf16-pp2-buckets"
    report = reloom.convert(
        checkpoint(name), tmp_path / "out", "megatron", optimizer=True, **unrecorded(name)
    )
    assert {"--bf16", "--use-checkpoint-opt-param-scheduler"} <= set(report.load_flags)
    assert "--finetune" not in report.load_flags
    assert reloom.open(tmp_path / "out").dtype.name == "bfloat16"
    for optimizer in (False, True):
        assert reloom.diff(checkpoint(name), tmp_path / "out", optimizer=optimizer, **unrecorded(name)).equal


def test_without_a_count_of_samples_megatron_needs_the_batch_size(tmp_path):
    source = checkpoint("state-trainer-llama")
    assert "--global-batch-size N" in differs(source, "schedule-restarts", "megatron", optimizer=True)
    held = reloom.convert(source, tmp_path / "a", "megatron", optimizer=True, accept=["schedule-restarts"])
    placed = reloom.convert(source, tmp_path / "b", "megatron", optimizer=True, global_batch_size=12)
    assert "--lr 0.00625 " in held.load_command
    assert "--lr 0.01 " in placed.load_command and "--use-checkpoint-opt-param-scheduler" in placed.load_flags
    assert "from step 3, after 36 samples" in run_main("inspect", tmp_path / "b")[1]


def test_a_target_that_decays_other_weights_says_which(tmp_path):
    name = "fsdp-qwen3-tied-w3"
    message = differs(checkpoint(name), "weight-decay", optimizer=True, **unrecorded(name))
    assert "Trainer does not decay model.layers.0.input_layernorm.weight" in message
    assert not reloom.convert(
        checkpoint(name), tmp_path / "dcp", "dcp", optimizer=True, **unrecorded(name)
    ).accepted
    reloom.convert(checkpoint(name), tmp_path / "out", **RESUMING, **unrecorded(name))
    found = reloom.diff(checkpoint(name), tmp_path / "out", optimizer=True, **unrecorded(name))
    assert not found.equal and not found.tensors
    assert [(s.name.split()[0], s.a, s.b) for s in found.settings if s.arithmetic] == [
        ("weight_decay", 0.1, 0)
    ]
