"""`load_into` and `stream` on the real megatron-core's ranks."""

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, tensors_in
from tests.frameworks.megatron.judge import megatron_calls
from tests.frameworks.megatron.test_judge import TOLERANCE
from tests.models import first_output, loaded, saved, token_ids

RUN = "--micro-batch-size 2 --seq-length 12"
SHARDINGS = {
    "llama3": {"pp": 2, "vpp": 2},
    "llama-tied": {"tp": 2, "pp": 2},
    "gpt2": {"tp": 2, "impl": "local"},
    "mixtral": {"ep": 2, "etp": 2},
    "gpt_oss": {"tp": 2, "ep": 2},
    "deepseek_v3": {"tp": 2},
    "qwen3_next": {"tp": 2},
}


def on_ranks(function, folder, more, options, **arguments):
    flags = reloom.convert(folder, folder.with_name("unused"), "megatron", dry_run=True, **options).load_flags
    return megatron_calls(f"{__package__}.live:{function}", flags + f"{RUN} {more}".split(), **arguments)


@pytest.mark.parametrize("recipe", SHARDINGS)
def test_a_filled_model_computes_the_same_and_streams_back(recipe, hf_folder):
    folder, inputs = hf_folder(recipe), {"input_ids": token_ids()}
    results = on_ranks("filled", folder, "--skip-train", SHARDINGS[recipe], source=folder, inputs=inputs)
    outputs, _, narrowed = results[-1]
    assert (outputs["logits"][..., :101] - first_output(loaded(folder))).abs().max() < TOLERANCE
    wanted = tensors_in(folder)
    for name in [name for name in wanted if "linear_attn.norm" in name]:  # Megatron holds these less one
        wanted[name] = wanted[name] - 1 + 1
    for _, everywhere, _ in results:
        assert_same_tensors(everywhere, wanted)
    assert_same_tensors(
        narrowed, {name: t if "e_score" in name else t.bfloat16() for name, t in wanted.items()}
    )
    assert results[0][2] == {}


def test_after_a_step_the_stream_is_what_a_save_converts_to(hf_folder, tmp_path):
    folder = hf_folder("qwen3")
    more = f"--lr 0.01 --train-iters 3 --rerun-mode disabled --save {tmp_path / 'run'} --save-interval 1"
    more += " --no-save-optim"
    [(before, after), *_] = on_ranks("stepped", folder, more, {"tp": 2}, source=folder, tokens=token_ids())
    reloom.convert(tmp_path / "run", tmp_path / "saved", set={"vocab_size": 101})
    assert_same_tensors(after, tensors_in(tmp_path / "saved"))
    assert not torch.equal(before["model.norm.weight"], after["model.norm.weight"])


def test_a_setting_that_differs_on_one_rank_is_refused_on_all(hf_folder, tmp_path):
    sources = [hf_folder("qwen3"), saved(tmp_path / "other", "qwen3", rope_theta=77.0)]
    for message in on_ranks("refusal", sources[0], "--skip-train", {"tp": 2}, sources=sources):
        assert "rope_theta is 77.0, but would become 5000.0" in message
