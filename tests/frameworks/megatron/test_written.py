"""megatron-core, given the flags that reloom printed, computes from reloom's files what transformers computes."""

import pytest
import torch

import reloom
from reloom.opening.hub import locate
from tests.files import GOLDEN, editing_tensors, stored_outputs
from tests.frameworks.megatron.judge import NEWEST, OLDER, megatron_outputs
from tests.frameworks.megatron.test_judge import LOCAL, TOLERANCE
from tests.megatron.runs import DECODERS, FORMATS
from tests.models import loaded, saved, token_ids


def logits_of(source, folder, to, tokens=None, lenient=False, also=(), release=NEWEST, **options):
    """From Megatron, cut to the true vocabulary, and from transformers."""
    tokens = token_ids() if tokens is None else tokens
    report = reloom.convert(source, folder, to, accept=["stock-builder"], **{"for_": "megatron-lm"} | options)
    with torch.no_grad():
        wanted = loaded(source)(input_ids=tokens).logits
    flags = set(report.load_flags)
    # The two kinds of latent attention that need --accept, since the newest release does not build them.
    is_older_only = "--multi-latent-attention" in flags and ("local" in flags or "--q-lora-rank" not in flags)
    how = {"release": OLDER if is_older_only else release, "lenient": lenient}
    got = megatron_outputs(folder, [*report.load_flags, *also], {"input_ids": tokens}, **how)["logits"]
    return got[..., : wanted.shape[-1]], wanted


def error(*arguments, **options):
    got, wanted = logits_of(*arguments, **options)
    return (got - wanted).abs().max().item()


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", DECODERS)
def test_every_family_on_four_ranks(recipe, to, hf_folder, tmp_path):
    source = hf_folder(recipe)
    sharding = {"ep": 2} if reloom.open(source).architecture.experts else {"pp": 2}
    assert error(source, tmp_path / "out", to, tp=2, **sharding) < TOLERANCE


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", ["llama-bias", "gpt2", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_the_local_spec(recipe, to, hf_folder, tmp_path):
    assert error(hf_folder(recipe), tmp_path / "out", to, tp=2, impl="local") < TOLERANCE


SHARDINGS = {
    "one rank": ("llama-tied", {}),
    "fewer key/value heads than ranks": ("llama-bias", {"tp": 4}),
    "virtual stages": ("llama", {"pp": 3, "vpp": 2}),
    "uneven ends": ("llama", {"stage_layers": "1,4,4,3"}),
    "uneven middle": ("llama", {"stage_layers": "3,2,4,3"}),
    "uneven virtual stages": ("llama", {"pp": 2, "vpp": 2, "stage_layers": "2,5,0,5"}),
    "whole experts": ("mixtral", {"tp": 2, "ep": 2, "etp": 1}),
    "experts in stages": ("deepseek_v3", {"ep": 3, "stage_layers": "3,1"}),
    "little padding": ("gpt2", {"tp": 2, "pad_vocab_multiple": 1}),
}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize(("recipe", "options"), SHARDINGS.values(), ids=SHARDINGS)
def test_shardings(recipe, options, to, hf_folder, tmp_path):
    assert error(hf_folder(recipe), tmp_path / "out", to, **options) < TOLERANCE


@pytest.mark.parametrize("recipe", ["llama-tied", "mixtral", "deepseek_v3"])
def test_torch_dist_loads_with_transformer_engine(recipe, hf_folder, tmp_path):
    assert error(hf_folder(recipe), tmp_path / "out", "megatron", impl=None, tp=2) < TOLERANCE


@pytest.mark.parametrize("recipe", ["llama-tied", "mixtral"])
def test_torch_dist_with_transformer_engine_names_loads_in_the_local_spec(recipe, hf_folder, tmp_path):
    assert (
        error(hf_folder(recipe), tmp_path / "out", "megatron", impl=None, tp=2, also=LOCAL.split())
        < TOLERANCE
    )


@pytest.mark.parametrize("to", FORMATS)
def test_bert_with_both_heads(to, hf_folder, tmp_path):
    source = hf_folder("megatron-bert")
    report = reloom.convert(source, tmp_path / "out", to, impl="local", tp=2, pp=2)
    inputs = {"input_ids": token_ids(), "token_type_ids": token_ids() % 2}
    got, wanted = megatron_outputs(tmp_path / "out", report.load_flags, inputs), loaded(source)(**inputs)
    for name in ("prediction_logits", "seq_relationship_logits"):
        assert (got[name][..., :101] - wanted[name]).abs().max() < TOLERANCE


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("release", [OLDER, NEWEST])
def test_prediction_layer_survives_a_visit_to_hugging_face(release, to, tmp_path):
    case = GOLDEN / "megatron-deepseekv3-dist-mtp"
    reloom.convert(case / "checkpoint", tmp_path / "hf")
    impl = "local" if release == OLDER else None
    report = reloom.convert(
        tmp_path / "hf", tmp_path / "out", to, impl=impl, tp=2, pp=2, accept=["stock-builder"]
    )
    stored = stored_outputs(case)
    inputs = {"input_ids": stored["input.input_ids"]}
    got = megatron_outputs(
        tmp_path / "out", report.load_flags, inputs, release=release, lenient=to != "megatron"
    )
    for name in ("logits", "mtp_logits"):
        wanted = stored[f"output.{name}"]
        assert (got[name][..., : wanted.shape[-1]] - wanted).abs().max() < TOLERANCE


def test_yarn_outside_latent_attention(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0}
    source = saved(tmp_path / "hf", "qwen3", rope_scaling=scaling)
    assert error(source, tmp_path / "out", "megatron", tp=2) < TOLERANCE


@pytest.mark.parametrize("recipe", ["llama-tied", "qwen3_moe"])
def test_the_older_release(recipe, hf_folder, tmp_path):
    assert error(hf_folder(recipe), tmp_path / "out", "megatron", tp=2, release=OLDER) < TOLERANCE


def test_each_layer_has_its_own_keys_for_slime(hf_folder, tmp_path):
    listed = ["--moe-layer-freq", "[1,1,1,1]"]
    assert error(hf_folder("mixtral"), tmp_path / "out", "megatron", for_="slime", also=listed) < TOLERANCE


def test_yarn_attention_factor_is_compensated(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "mscale": 0.5}
    source = saved(tmp_path / "hf", "deepseek_v3", rope_scaling=scaling)
    assert error(source, tmp_path / "out", "megatron") < TOLERANCE


def test_control_the_other_names_load_and_give_other_logits(hf_folder, tmp_path):
    as_local = {"impl": None, "also": LOCAL.split(), "lenient": True}
    assert error(hf_folder("llama-tied"), tmp_path / "out", "megatron-legacy", **as_local) > 0.1


@pytest.mark.parametrize("to", FORMATS)
def test_control_swapped_keys_and_values_show(to, hf_folder, tmp_path):
    source = hf_folder("qwen3")
    _, wanted = logits_of(source, tmp_path / "right", to)
    with editing_tensors(source) as tensors:
        key, value = (f"model.layers.2.self_attn.{part}_proj.weight" for part in "kv")
        tensors[key], tensors[value] = tensors[value], tensors[key]
    got, _ = logits_of(source, tmp_path / "wrong", to)
    assert (got - wanted).abs().max() > 0.1


@pytest.mark.hub
@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models(name, to, tmp_path):
    got, wanted = logits_of(locate(name).path, tmp_path / "out", to, token_ids(40_000), tp=3, pp=2)
    print(f"largest error {(got - wanted).abs().max():.1e} in logits of up to {wanted.abs().max():.0f}")
    assert (got - wanted).abs().max() < TOLERANCE * wanted.abs().max()
    assert torch.equal(got.argmax(-1), wanted.argmax(-1))
