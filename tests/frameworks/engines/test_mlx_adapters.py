"""The layout `mlx-lora`. mlx-lm saves adapters, and loads those that reloom writes."""

import shutil

import peft
import pytest

import reloom
from reloom.errors import ReloomError
from reloom.layouts.mlx_lora.names import ADAPTED_TYPES, MODEL_TYPES
from tests.files import config_of, editing_json, run_main
from tests.frameworks.engines.judge import gap, log_probabilities
from tests.frameworks.engines.sizes import TOKENS, in_transformers, wide
from tests.frameworks.engines.test_families import IN_MLX, TOLERANCE
from tests.models import YARN, loaded
from tests.peft_adapters.test_merging import EXPERTS, adapted
from tests.peft_adapters.test_serving import UNEVEN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

_PARAMETERS = {"rank": 3, "scale": 2.5, "dropout": 0.0}
_RECIPES = {"llama": "llama3"}
_SETTINGS = IN_MLX | {"gpt_oss": {"swiglu_limit": 7.0, "rope_scaling": YARN}}


def base_in(folder, recipe):
    """Gives the folder that mlx-lm loads. It has gpt-oss only in MXFP4, so `base` then gets the same values."""
    wide(recipe, **_SETTINGS.get(recipe, {})).save_pretrained(folder / "saved")
    reloom.convert(folder / "saved", folder / "for-mlx", quantize="mxfp4" if recipe == "gpt_oss" else None)
    reloom.convert(folder / "for-mlx", folder / "base", dtype="fp32")
    return folder / "for-mlx"


def saved_by_mlx(mlx, folder, recipe, kind="lora", layers=3, **parameters):
    """Gives what mlx-lm computes with the adapter, which is far from what the base does."""
    base, adapter = base_in(folder, recipe), folder / "adapter"
    settings = {"fine_tune_type": kind, "num_layers": layers, "lora_parameters": _PARAMETERS | parameters}
    mlx.call("random_adapter", folder=base, adapter=adapter, **settings)
    wanted = mlx.log_probabilities(base, TOKENS, adapter=adapter)
    assert gap(mlx.log_probabilities(base, TOKENS), wanted).max() > 10 * TOLERANCE
    return wanted


def assert_merges(folder, wanted):
    reloom.convert(folder / "adapter", folder / "merged", base=folder / "base", check=True)
    assert gap(in_transformers(folder / "merged"), wanted).max() < TOLERANCE


def assert_goes_to_peft_and_back(mlx, folder, wanted):
    reloom.convert(folder / "adapter", folder / "peft", "peft", base=folder / "base", check=True)
    model = peft.PeftModel.from_pretrained(loaded(folder / "base"), folder / "peft").eval()
    assert gap(log_probabilities(model, TOKENS), wanted).max() < TOLERANCE
    reloom.convert(folder / "peft", folder / "back", "mlx-lora", base=folder / "base", check=True)
    assert (
        gap(mlx.log_probabilities(folder / "for-mlx", TOKENS, adapter=folder / "back"), wanted).max()
        < TOLERANCE
    )


@pytest.mark.parametrize("model_type", ADAPTED_TYPES)
def test_a_lora_on_all_that_mlx_adapts_by_default(model_type, mlx, tmp_path):
    wanted = saved_by_mlx(mlx, tmp_path, _RECIPES.get(model_type, model_type))
    assert_merges(tmp_path, wanted)
    assert_goes_to_peft_and_back(mlx, tmp_path, wanted)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_full_fine_tune_of_the_last_layers(model_type, mlx, tmp_path):
    assert_merges(tmp_path, saved_by_mlx(mlx, tmp_path, _RECIPES.get(model_type, model_type), "full"))
    with pytest.raises(ReloomError, match="only be merged"):
        reloom.convert(tmp_path / "adapter", tmp_path / "peft", "peft")


@pytest.mark.parametrize(
    ("recipe", "kind", "keys"),
    [
        ("qwen2", "dora", None),
        ("qwen3", "lora", ["self_attn.v_proj", "model.embed_tokens", "lm_head"]),
        ("llama-tied", "lora", ["model.embed_tokens"]),
        ("qwen3_moe", "lora", ["mlp.switch_mlp.up_proj"]),
    ],
)
def test_dora_and_chosen_keys(recipe, kind, keys, mlx, tmp_path):
    wanted = saved_by_mlx(mlx, tmp_path, recipe, kind, -1, keys=keys)
    assert_merges(tmp_path, wanted)
    assert config_of(tmp_path / "merged")["tie_word_embeddings"] == (recipe == "llama-tied")
    assert_goes_to_peft_and_back(mlx, tmp_path, wanted)


@pytest.mark.parametrize("recipe", ["llama3", "mixtral"])
def test_an_adapter_of_mlx_becomes_llama_cpps(recipe, mlx, tmp_path):
    wanted = saved_by_mlx(mlx, tmp_path, recipe)
    reloom.convert(tmp_path / "adapter", tmp_path / "gguf", "gguf-lora", check=True)
    reloom.convert(tmp_path / "gguf", tmp_path / "merged", base=tmp_path / "base")
    assert gap(in_transformers(tmp_path / "merged"), wanted).max() < TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("qwen3", {"target_modules": ["q_proj", "k_proj", "v_proj", "down_proj", "embed_tokens"], **UNEVEN}),
        ("qwen2", {"target_modules": "all-linear", "use_dora": True, "layers_to_transform": None}),
        ("llama3", {"target_modules": ["o_proj"], "layers_to_transform": [1], "use_rslora": True}),
        ("mixtral", {"target_modules": ["v_proj"], "target_parameters": EXPERTS}),
    ],
)
def test_mlx_computes_what_peft_does_and_not_at_another_scale(recipe, settings, mlx, tmp_path):
    model = loaded(base := base_in(tmp_path, recipe))
    adapted(tmp_path, model, size=0.05, **settings)
    wanted = log_probabilities(model, TOKENS)
    reloom.convert(tmp_path / "adapter", out := tmp_path / "out", "mlx-lora", base=base, check=True)
    assert gap(mlx.log_probabilities(base, TOKENS, adapter=out), wanted).max() < TOLERANCE
    with editing_json(out / "adapter_config.json") as keys:
        keys["lora_parameters"]["scale"] *= 2
    assert gap(mlx.log_probabilities(base, TOKENS, adapter=out), wanted).max() > 10 * TOLERANCE


def test_each_save_of_a_real_run(mlx, tmp_path):
    base, run = base_in(tmp_path, "qwen3"), tmp_path / "run"
    mlx.call(
        "train",
        folder=base,
        adapter=run,
        tokens=TOKENS,
        iters=5,
        save_every=2,
        num_layers=2,
        learning_rate=1e-3,
    )
    assert run_main("convert", run, tmp_path / "all", "--iterations", "2,4")[0] == 0
    reloom.convert(run, tmp_path / "last")
    last = mlx.log_probabilities(base, TOKENS, adapter=run)
    assert gap(in_transformers(tmp_path / "last"), last).max() < TOLERANCE
    for name in ("0000002_adapters", "0000004_adapters"):
        shutil.copy(run / f"{name}.safetensors", run / "adapters.safetensors")
        found = in_transformers(tmp_path / "all" / name)
        assert gap(found, mlx.log_probabilities(base, TOKENS, adapter=run)).max() < TOLERANCE
        assert gap(found, last).max() > 10 * TOLERANCE
