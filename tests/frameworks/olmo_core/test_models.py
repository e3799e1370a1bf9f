"""The real OLMo-core loads what reloom wrote, and transformers loads what OLMo-core saved."""

import pytest
import torch

import reloom
from reloom.layouts.olmo_core import keys, rope
from reloom.layouts.olmo_core.sections import Keys
from reloom.layouts.registry import LAYOUTS
from tests.files import config_of, editing_json, editing_tensors
from tests.frameworks.olmo_core.judge import in_olmo_core
from tests.models import LLAMA3, OLMO_YARN, first_output, loaded, saved, token_ids

TOLERANCE = 2e-5

# Each has the settings without which OLMo-core has no such model.
WRITTEN = {
    **{recipe: {} for recipe in ("olmo2", "olmo3", "olmo3-bases", "flex_olmo", "olmoe", "mistral", "qwen3")},
    **{
        recipe: {} for recipe in ("llama", "llama-tied", "llama-bias", "llama-linear", "mixtral", "qwen3_moe")
    },
    **{recipe: {} for recipe in ("gemma", "phi3", "smollm3", "exaone4", "ernie4_5", "minimax_m2")},
    "llama3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 40, "low_freq_factor": 1.5}},
    "llama-square": {"rope_scaling": OLMO_YARN | {"beta_fast": 2.0}},
    "gemma3_text": {"query_pre_attn_scalar": 8},
}
NATIVE = """olmo2 olmo2-fused olmo2-new-base olmo3 olmo3-shifted llama llama-linear llama-biased qwen3 gemma3_text
    exaone4 ernie4_5 flex_olmo flex_olmo-capacity flex_olmo-square olmoe minimax_m2"""


def error(logits, folder):
    largest = (torch.from_numpy(logits)[..., :101] - first_output(loaded(folder))).abs().max().item()
    print(f"{folder}: largest error {largest:.1e}")
    return largest


def test_every_family_of_the_layout_is_judged():
    assert set(LAYOUTS["olmo-core"].families) <= WRITTEN.keys()


@pytest.mark.parametrize("recipe", WRITTEN)
def test_olmo_core_builds_and_loads_what_reloom_wrote(recipe, tmp_path):
    source = saved(tmp_path / recipe, recipe, **WRITTEN[recipe])
    reloom.convert(source, tmp_path / "out", "olmo-core", check=True)
    assert error(in_olmo_core("logits", tmp_path / "out", token_ids()), source) < TOLERANCE


def test_a_padded_vocabulary_in_several_files(hf_folder, tmp_path):
    source = hf_folder("olmo3")
    reloom.convert(source, tmp_path / "out", "olmo-core", pad_vocab_multiple=128, max_shard_size="40kB")
    logits = in_olmo_core("logits", tmp_path / "out", token_ids())
    assert logits.shape[-1] == 128 and error(logits, source) < TOLERANCE


def test_control_two_norms_that_changed_places(hf_folder, tmp_path):
    with editing_tensors(faulty := saved(tmp_path / "faulty", "olmo2")) as tensors:
        first, second = (
            f"model.layers.2.post_{name}_layernorm.weight" for name in ("attention", "feedforward")
        )
        tensors[first], tensors[second] = tensors[second], tensors[first]
    reloom.convert(faulty, tmp_path / "out", "olmo-core")
    assert error(in_olmo_core("logits", tmp_path / "out", token_ids()), hf_folder("olmo2")) > 100 * TOLERANCE


@pytest.mark.parametrize("fault", ["yarn on every layer", "a window one longer"])
def test_control_a_wrong_setting(fault, hf_folder, tmp_path):
    reloom.convert(source := hf_folder("olmo3"), tmp_path / "out", "olmo-core")
    with editing_json(tmp_path / "out/config.json") as config:
        model = config["model"]
        if fault == "yarn on every layer":
            model["block"] = model["block_overrides"]["3"]
        else:
            model["block"]["sequence_mixer"]["sliding_window"]["pattern"][0] += 1
    assert error(in_olmo_core("logits", tmp_path / "out", token_ids()), source) > 100 * TOLERANCE


@pytest.mark.parametrize("name", NATIVE.split())
def test_what_olmo_core_saved_is_the_same_model(name, tmp_path):
    logits = in_olmo_core("save_native", name, tmp_path / "save", token_ids())
    accept = ["expert-capacity"] if name.startswith("flex_olmo-") else []
    report = reloom.convert(tmp_path / "save", tmp_path / name, check=True, accept=accept)
    config = config_of(tmp_path / name)
    assert (config["model_type"], config["vocab_size"], config["eos_token_id"]) == (
        name.split("-")[0],
        101,
        100,
    )
    assert report.accepted == accept
    assert error(logits, tmp_path / name) < TOLERANCE


def test_control_yarn_that_blends_past_the_last_frequency_is_another_rope(tmp_path):
    """Which is why reloom refuses it."""
    scaling = OLMO_YARN | {"original_max_position_embeddings": 64}
    source = saved(tmp_path / "hf", "olmo2", rope_scaling=scaling, rope_theta=5.0)
    with pytest.raises(reloom.ReloomError, match="blends past"):
        reloom.convert(source, tmp_path / "out", "olmo-core")
    reloom.convert(source, tmp_path / "out", "olmo-core", set={"rope_theta": 5000.0})
    with editing_json(tmp_path / "out/config.json") as config:
        config["model"]["block"]["sequence_mixer"]["rope"]["theta"] = 5
    assert error(in_olmo_core("logits", tmp_path / "out", token_ids()), source) > 100 * TOLERANCE


def test_no_key_of_its_model_config_is_overlooked():
    tables = [each for module in (keys, rope) for each in vars(module).values() if isinstance(each, Keys)]
    found = in_olmo_core("fields_of", [each.class_name for each in tables])
    assert len(tables) == 14
    assert [
        (each.of, fields - each.known)
        for each, fields in zip(tables, found, strict=True)
        if fields - each.known
    ] == []
