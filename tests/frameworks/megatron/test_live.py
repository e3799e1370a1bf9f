"""`load_into`, `stream` and `convert` on the real megatron-core's ranks."""

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, tensors_in
from tests.frameworks.megatron.judge import megatron_calls
from tests.frameworks.megatron.test_judge import TOLERANCE
from tests.models import MEGATRON_RECIPES, first_output, loaded, saved, token_ids

RUN = "--micro-batch-size 2 --seq-length 12"
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")
SHARDINGS = {recipe: {"tp": 2} for recipe in MEGATRON_RECIPES if "-" not in recipe} | {
    "llama3": {"pp": 2, "vpp": 2},
    "llama-tied": {"tp": 2, "pp": 2},
    "gpt2": {"tp": 2, "impl": "local"},
    "megatron-bert": {"tp": 2, "bert": True},
    "mixtral": {"ep": 2, "etp": 2},
    "qwen3_moe": {"tp": 2, "pp": 2, "ep": 2, "etp": 1, "world_size": 8},  # and two copies of it all
    "gpt_oss": {"tp": 2, "ep": 2},
    "deepseek_v3": {"tp": 2},
    "qwen3_next": {"tp": 2},
    "nemotron_h-experts": {"tp": 2, "pp": 2},
}


def on_ranks(function, folder, more, options, **arguments):
    launch = {name: options[name] for name in ("world_size", "bert") if name in options}
    options = {name: value for name, value in options.items() if name not in launch}
    flags = reloom.convert(folder, folder.with_name("unused"), "megatron", dry_run=True, **options).load_flags
    flags += f"{RUN} {more}".split()
    return megatron_calls(f"{__package__}.live:{function}", flags, source=folder, **launch, **arguments)


def as_through_megatron(folder):
    """Megatron holds some norms less one and transformers others, and adding it back may round."""
    reloom.convert(folder, folder.with_name("there"), "megatron")
    reloom.convert(folder.with_name("there"), folder.with_name("back"), config=folder)
    wanted = tensors_in(folder.with_name("back"))
    torch.testing.assert_close(wanted, tensors_in(folder), atol=2e-7, rtol=0)
    return wanted


@pytest.mark.parametrize("recipe", SHARDINGS)
def test_a_filled_model_computes_the_same_and_streams_back(recipe, hf_folder):
    folder, inputs = hf_folder(recipe), {"input_ids": token_ids()}
    results = on_ranks("filled", folder, "--skip-train", SHARDINGS[recipe], inputs=inputs)
    outputs, _, narrowed = results[-1]
    logits = outputs.get("logits", outputs.get("prediction_logits"))
    assert (logits[..., :101] - first_output(loaded(folder))).abs().max() < TOLERANCE
    wanted = as_through_megatron(folder)
    for _, everywhere, _ in results:
        assert_same_tensors(everywhere, wanted)
        assert list(everywhere) == list(narrowed)
    assert_same_tensors(
        narrowed, {name: t if name.endswith(SELECTION_BIASES) else t.bfloat16() for name, t in wanted.items()}
    )
    assert results[0][2] == {}


@pytest.mark.parametrize(
    "flags", ["", "--bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"]
)
def test_after_a_step_the_stream_is_what_a_save_converts_to(flags, hf_folder, tmp_path):
    more = f"--lr 0.01 --train-iters 3 --rerun-mode disabled --save {tmp_path / 'run'} --save-interval 1"
    more += f" --no-save-optim {flags}"
    options = {"tp": 2, "world_size": 4 if flags else 2}
    results = on_ranks(
        "stepped", hf_folder("qwen3"), more, options, tokens=token_ids(), out=tmp_path / "live"
    )
    reloom.convert(tmp_path / "run", tmp_path / "saved", set={"vocab_size": 101})
    for before, after, written in results:
        assert_same_tensors(after, tensors_in(tmp_path / "saved"))
        assert not torch.equal(before["model.norm.weight"], after["model.norm.weight"])
        assert written > 0
    assert reloom.diff(tmp_path / "live", tmp_path / "saved").equal


@pytest.mark.parametrize(("recipe", "method"), [("qwen3_moe", "fp8"), ("gpt_oss", "mxfp4")])
def test_it_quantises_as_convert_does(recipe, method, tmp_path):
    wide = {"hidden_size": 160, "intermediate_size": 64}
    folder = saved(tmp_path / "hf", recipe, **wide)
    results = on_ranks("quantised", folder, "--skip-train", {"tp": 2}, out=tmp_path / "live", method=method)
    reloom.convert(folder, tmp_path / "stored", quantize=method)
    assert_same_tensors(results[1], tensors_in(tmp_path / "stored"))
    assert_same_tensors(tensors_in(tmp_path / "live"), tensors_in(tmp_path / "stored"))


def test_what_goes_wrong_on_one_rank_is_raised_on_all(hf_folder, tmp_path):
    folder, other = hf_folder("qwen3"), saved(tmp_path / "other", "qwen3", rope_theta=77.0)
    results = on_ranks("refusals", folder, "--skip-train", {"tp": 2}, other=other)
    assert [messages["abandoned"] for messages in results] == [1, len(tensors_in(folder))]
    for messages in results:
        assert "rope_theta is 77.0, but would become 5000.0" in messages["filling"]
        assert "tied is False, but would become True" in messages["tied"]
        assert "--overwrite" in messages["saving"]
        assert "holds 1e+06, which is beyond the range of float16" in messages["overflow"]
        assert "model.layers.0.mlp.down_proj.weight holds NaN" in messages["nan"]
        assert "the disk is full" in messages["writing"]
    assert [path.name for path in tmp_path.iterdir() if "new" in path.name] == []
