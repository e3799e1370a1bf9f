"""MaxText loads what reloom wrote with the flags that it printed, and what MaxText saves converts back."""

import pytest
import torch
import transformers

import reloom
from tests.files import GOLDEN, stored_outputs
from tests.maxtext.cases import CASES, source

TOLERANCE = 5e-5
TOKENS = torch.randint(96, (4, 12), generator=torch.Generator().manual_seed(0))
UNSCANNED = ("qwen2", "gemma2", "gemma3_text-27b", "deepseek_v3-direct", "gpt_oss")


@torch.no_grad()
def logits_of(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)(TOKENS).logits


def error(maxtext, folder, flags, wanted, **more):
    flags = [*flags, f"load_parameters_path={folder}/0/items"]
    got = maxtext.call("logits", flags=flags, run=folder.with_name("run"), tokens=TOKENS.tolist(), **more)
    return (torch.tensor(got) - wanted).abs().max().item()


@pytest.mark.parametrize(
    ("case", "unscanned"), [*((case, False) for case in CASES), *((c, True) for c in UNSCANNED)]
)
def test_maxtext_computes_the_same_and_its_save_converts_back(case, unscanned, maxtext, tmp_path):
    start = source(tmp_path / "start", case, vocab_size=96)
    flags = reloom.convert(start, tmp_path / "there", "maxtext", unscanned=unscanned, check=True).load_flags
    storage = ["checkpoint_storage_use_ocdbt=false"] if unscanned else []
    wanted = logits_of(start)
    assert error(maxtext, tmp_path / "there", [*flags, *storage], wanted, save=True) < TOLERANCE
    stated = {"rope_interleave": False} if case == "qwen2" else {}
    stated |= {"normalize_embedding_logits": False} if case == "llama-tied" else {}
    reloom.convert(tmp_path / "run", tmp_path / "back", config=start, set=stated, check=True)
    assert (logits_of(tmp_path / "back") - wanted).abs().max() < TOLERANCE
    assert reloom.diff(start, tmp_path / "back").largest_error < 1e-6


@pytest.mark.parametrize(
    ("case", "fault"),
    [("llama", "folds.Folds.factors"), ("gemma2", "folds.Folds.factors"), ("llama3", "rope._ROTATED")],
)
def test_a_scale_or_an_order_left_out_is_seen(case, fault, maxtext, tmp_path, monkeypatch):
    monkeypatch.setattr(f"reloom.layouts.maxtext.{fault}", {} if fault.endswith("factors") else ())
    start = source(tmp_path / "start", case, vocab_size=96, num_hidden_layers=2)
    flags = reloom.convert(start, tmp_path / "there", "maxtext").load_flags
    assert error(maxtext, tmp_path / "there", flags, logits_of(start)) > 1000 * TOLERANCE


def test_a_bfloat16_model_in_several_chunks_loads_in_float32(maxtext, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.layouts.maxtext.arrays._CHUNK_BYTES", 700)
    reloom.convert(
        source(tmp_path / "wide", "mixtral", vocab_size=96), start := tmp_path / "start", dtype="bf16"
    )
    flags = reloom.convert(start, tmp_path / "there", "maxtext", check=True).load_flags
    assert error(maxtext, tmp_path / "there", flags, logits_of(start)) < TOLERANCE


def test_a_save_of_two_processes(maxtext, tmp_path):
    start = source(tmp_path / "start", "qwen3_moe", vocab_size=96)
    flags = reloom.convert(start, tmp_path / "there", "maxtext").load_flags
    flags += [
        f"load_parameters_path={tmp_path}/there/0/items",
        "ici_fsdp_parallelism=2",
        "ici_expert_parallelism=2",
    ]
    assert maxtext.call(
        "save_from_two_processes", flags=flags, run=tmp_path / "run", tokens=TOKENS.tolist()
    ) == [0, 0]
    assert len(list(tmp_path.glob("run/checkpoints/0/items/ocdbt.process_*"))) == 2
    assert reloom.diff(start, tmp_path / "run", config=start).equal


def test_the_prediction_layer_computes_what_megatrons_did(maxtext, tmp_path):
    stored = stored_outputs(case := GOLDEN / "megatron-deepseekv3-dist-mtp")
    flags = reloom.convert(case / "checkpoint", tmp_path / "there", "maxtext").load_flags
    flags += [
        f"load_parameters_path={tmp_path}/there/0/items",
        "ici_fsdp_parallelism=1",
        "ici_data_parallelism=4",
    ]
    got = maxtext.call(
        "logits", flags=flags, run=tmp_path / "run", tokens=stored["input.input_ids"].tolist(), head=1
    )
    assert (torch.tensor(got) - stored["output.mtp_logits"])[:, :-1].abs().max() < TOLERANCE
