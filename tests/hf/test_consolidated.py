"""Meta's and Mistral's folders as users have them. Their own code judges the values in tests/frameworks."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

import reloom
from reloom.layouts.consolidated.meta_params import SCALING, config_of, params_for, unstated
from tests.files import editing_json
from tests.models import LLAMA3, saved

_SIZES = {"hidden_size": 48, "head_dim": 12, "vocab_size": 104, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), "llama", **_SIZES)


def written(source, folder, params=None, **options):
    reloom.convert(source, folder, "consolidated", **options)
    (folder / "reloom.json").unlink()
    with editing_json(folder / "params.json") as content:
        content |= params or {}
    return folder


def refusal(source, out, *arguments, **options):
    with pytest.raises(reloom.ReloomError) as refused:
        reloom.convert(source, out, *arguments, **options)
    return refused.value


@pytest.mark.parametrize("options", [{"tp": 4}, {"tp": 2, "for_": "llama2"}])
def test_ranks_are_joined_whichever_heads_and_vocabulary_are_stated(options, llama, tmp_path):
    assert reloom.diff(
        llama, written(llama, tmp_path / "in", {"n_kv_heads": 2, "vocab_size": -1}, **options)
    ).equal


def test_any_size_of_mlp_has_a_multiple_and_a_multiplier(llama):
    structure, chance = reloom.open(llama).structure, random.Random(0)
    for _ in range(100):
        sizes = {"hidden_size": 8 * chance.randrange(1, 2000), "ffn_size": chance.randrange(1, 60000)}
        assert (
            config_of(params_for(structure.changed(**sizes), False))["intermediate_size"] == sizes["ffn_size"]
        )


def test_the_published_llama_3_1_needs_no_flag_and_3_2_does():
    params = {"n_heads": 32, "norm_eps": 1e-5, "rope_theta": 5e5, "use_scaled_rope": True}
    large = config_of(params | {"dim": 4096, "n_layers": 32, "ffn_dim_multiplier": 1.3, "multiple_of": 1024})
    assert large["intermediate_size"] == 14336 and unstated(large, None)["rope_scaling"] == SCALING
    assert not unstated(config_of(params | {"dim": 2048, "n_layers": 16}), None)["rope_scaling"].harmless


def test_the_ropes_factor_comes_from_the_config_above_original_and_is_never_guessed(tmp_path):
    scaling = LLAMA3 | {"factor": 32.0}
    hub = saved(tmp_path / "hub", "llama3", rope_scaling=scaling, **_SIZES)
    assert refusal(hub, tmp_path / "out", "consolidated").accept == ["fixed-rope"]
    alone = written(hub, tmp_path / "alone", accept=["fixed-rope"])
    assert refusal(alone, tmp_path / "out").accept == ["guessed-setting"]
    assert reloom.open(alone, config=hub).structure["rope_scaling"] == scaling
    reloom.convert(alone.rename(hub / "original"), tmp_path / "out")
    assert reloom.diff(hub, tmp_path / "out").equal


@pytest.mark.parametrize("theta", [1e4, 1e6])
def test_rope_freqs_confirm_the_base_that_llama_2_does_not_state(theta, llama, tmp_path):
    file = written(llama, tmp_path / "in", {"rope_theta": None}) / "consolidated.00.pth"
    torch.save(torch.load(file) | {"rope.freqs": (theta ** -(torch.arange(6) / 6)).bfloat16()}, file)
    model = reloom.open(tmp_path / "in")
    assert "rope.freqs" in model.remarks.dropped
    assert model.remarks.differences if theta > 1e4 else not model.remarks.differences
    assert theta > 1e4 or model.structure["rope_theta"] == theta


def test_a_folder_with_both_kinds_of_file_is_hugging_faces_unless_the_other_is_named(llama, tmp_path):
    both = written(llama, tmp_path / "both", {"rope_theta": None}, for_="mistral")
    assert refusal(both, tmp_path / "out").accept == ["guessed-setting"]
    for file in ("config.json", "model.safetensors"):
        (both / file).write_bytes((llama / file).read_bytes())
    assert reloom.open(both).source.layout == "hf"
    assert reloom.open(both / "consolidated.safetensors").source.layout == "consolidated"
    assert reloom.diff(both, both / "consolidated.safetensors").equal


@pytest.mark.parametrize(
    ("loader", "params", "complaint"),
    [
        ("llama3", {"use_hf_rope": False}, "use_hf_rope"),
        ("llama3", {"vision_chunk_size": 448}, "Llama 3.2 Vision"),
        ("llama3", {"moe_args": {"num_experts": 16}}, "Llama 4"),
        ("llama3", {"norm_eps": None}, "lacks norm_eps"),
        ("llama3", {"n_heads": 0}, "must be positive"),
        ("mistral", {"kv_lora_rank": 512}, "latent attention"),
        ("mistral", {"quantization": {"qformat_weight": "fp8_e4m3"}}, "quantised"),
        ("mistral", {"moe": {"num_experts": 8, "routed_scale": 2}}, "moe.routed_scale"),
        ("mistral", {"vision_encoder": {"hidden_size": 8}}, "Pixtral"),
        ("mistral", {"model_type": "mamba"}, "mamba"),
        ("mistral", {"sliding_window": [3, 4]}, "one size"),
        (
            "mistral",
            {"sliding_window": [3, None], "moe": {"num_experts": 4, "num_experts_per_tok": 2}},
            "only in Ministral",
        ),
    ],
)
def test_a_key_that_is_not_mapped_is_refused_by_name(loader, params, complaint, llama, tmp_path):
    assert complaint in str(refusal(written(llama, tmp_path / "in", params, for_=loader), tmp_path / "out"))


def test_ranks_that_are_lost_swapped_or_of_another_save_are_refused(llama, tmp_path):
    folder, out = written(llama, tmp_path / "in", tp=4), tmp_path / "out"
    files = sorted(folder.glob("*.pth"))
    state = torch.load(files[3])
    for name in ("norm.weight", "layers.1.attention.wk.weight"):
        torch.save(state | {name: state[name] + 1}, files[3])
        assert f"{name} should be the same" in str(refusal(folder, out))
    files[3].replace(files[2])
    assert "swapped" in str(refusal(folder, out))
    files[2].unlink()
    assert "consolidated.02.pth is missing" in str(refusal(folder, out))
    files[0].unlink()
    assert "consolidated.00.pth is missing" in str(refusal(folder, out))


def test_a_model_that_params_json_cannot_state_is_refused(llama, hf_folder, tmp_path):
    out = tmp_path / "out"
    assert "head_size" in str(refusal(hf_folder("llama-tied"), out, "consolidated"))
    for recipe, complaint in (
        ("llama-bias", "bias"),
        ("llama-linear", "rope_scaling"),
        ("qwen2", "not qwen2"),
    ):
        assert complaint in str(refusal(hf_folder(recipe), out, "consolidated", for_="mistral"))
    assert "does not divide" in str(refusal(llama, out, "consolidated", tp=3))


def test_these_names_without_a_params_json_are_named(tmp_path):
    state = {"tok_embeddings.weight": torch.ones(4, 2), "layers.0.attention.wq.weight": torch.ones(2, 2)}
    save_file(state, tmp_path / "consolidated.safetensors")
    assert "params.json" in str(refusal(tmp_path, tmp_path.with_name("never")))
    (tmp_path / "params.json").write_text(json.dumps({"dim": 2}))
    assert "lacks n_layers" in str(refusal(tmp_path, tmp_path.with_name("never")))
