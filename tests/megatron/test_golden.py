"""Checkpoints that Megatron-LM wrote, against the outputs that it computed from them."""

import pytest
import torch
import transformers

import reloom
from tests.files import GOLDEN, stored_outputs
from tests.megatron.runs import case_of, golden, load_golden_file, load_written_file, rank_files

CASES = sorted(folder.name.removeprefix("megatron-") for folder in GOLDEN.glob("megatron-*"))
TOLERANCE = 2e-5


def error_of(name, folder):
    model, info = getattr(transformers, case_of(name)["hf_class"]).from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"]
    assert not info["unexpected_keys"] or case_of(name).get("mtp")  # transformers does not build that layer
    stored = stored_outputs(golden(name).parent)
    outputs = model(**{key[6:]: value for key, value in stored.items() if key.startswith("input.")})
    return max(
        (value - stored[f"output.{key}"]).abs().max() for key, value in outputs.items() if "logits" in key
    )


@pytest.mark.parametrize("name", CASES)
def test_transformers_computes_what_megatron_did(name, tmp_path):
    unrecorded = {"vocab_size": case_of(name)["vocab_size"]} if "precore" in name else {}
    reloom.convert(golden(name), tmp_path / "hf", set=unrecorded)
    assert error_of(name, tmp_path / "hf") < TOLERANCE


def test_control_the_other_gelu_shows(tmp_path):
    reloom.convert(golden("gpt2-legacy-tp2-pp2"), tmp_path / "hf", set={"activation_function": "gelu"})
    assert error_of("gpt2-legacy-tp2-pp2", tmp_path / "hf") > 5 * TOLERANCE


def weights(saved):
    """But for those whose size depends on the vocabulary's padding."""
    return {
        (chunk, name): tensor
        for chunk in saved
        if chunk.startswith("model")
        for name, tensor in saved[chunk].items()
        if not any(word in name for word in ("_extra_state", "word_embeddings", "output_layer"))
    }


@pytest.mark.parametrize("name", [name for name in CASES if "legacy" in name])
def test_rank_files_are_written_as_megatron_wrote_them(name, tmp_path):
    case = case_of(name)
    grouped = "--grouped-gemm" in case.get("write_flags", [])
    reloom.convert(golden(name), tmp_path / "hf")
    reloom.convert(
        tmp_path / "hf",
        tmp_path / "run",
        "megatron-legacy",
        impl=case["impl"],
        grouped_gemm=grouped,
        accept=["stock-builder"],  # Latent attention was saved from a mended local spec.
        **sizes(case),
    )
    originals = [file for file in rank_files(golden(name)) if file.name == "model_optim_rng.pt"]
    for original, file in zip(originals, rank_files(tmp_path / "run"), strict=True):
        assert original.parent.name == file.parent.name
        torch.testing.assert_close(
            weights(load_written_file(file)), weights(load_golden_file(original)), rtol=0, atol=0
        )


def sizes(case):
    parallel = dict(case["parallel"])
    flags = case.get("write_flags", [])
    if "--etp" in flags:
        parallel["etp"] = int(flags[flags.index("--etp") + 1])
    return parallel


@pytest.mark.parametrize("name", ["llama-dist-optimizer", "llama-legacy-optimizer"])
def test_optimizer_state_is_reported(name, tmp_path):
    report = reloom.convert(golden(name), tmp_path / "hf", dry_run=True)
    assert report.dropped["optimizer"] == "training state, not read"
