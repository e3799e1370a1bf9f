"""Each family that an engine runs on a CPU, after a way through Megatron that leaves nothing but Megatron's files."""

import pytest

import reloom
from tests.files import editing_tensors
from tests.frameworks.engines.judge import gap, log_probabilities
from tests.frameworks.engines.sizes import TOKENS, wide

TOLERANCE = 1e-3
_NO_WINDOW = {"sliding_window": 128}
_USUAL_EPS = {"rms_norm_eps": 1e-5}

_IN_BOTH = """llama3 qwen2 qwen3 phi3 mixtral qwen3_moe glm4_moe deepseek_v3 deepseek_v2 glm4_moe_lite nemotron
    nemotron_h smollm3 seed_oss ernie4_5 ministral3 exaone4 exaone_moe gemma gemma3_text gemma4_text gemma4_text-experts
    qwen2_5_vl qwen3_vl qwen3_vl_moe mistral3"""
_IN_VLLM = "mistral gpt2 gpt_neox qwen2_moe gemma2 gemma3 gemma4 falcon_h1 hy_v3 glm4v_moe"
_IN_MLX = "olmoe minimax_m2 qwen3_next qwen3_5 nemotron_h-experts deepseek_v32"
# Where a recipe has settings here, the engine ignores those keys and computes as if they had these values.
IN_VLLM = {recipe: {} for recipe in f"{_IN_BOTH} {_IN_VLLM}".split()} | {
    "olmoe": _USUAL_EPS,
    "gpt_oss": _USUAL_EPS | {"swiglu_limit": 7.0},
}
IN_MLX = {recipe: {} for recipe in f"{_IN_BOTH} {_IN_MLX}".split()} | {
    "mistral": _NO_WINDOW,
    "gemma2": _NO_WINDOW,
    "qwen2_moe": {"mlp_only_layers": []},
    "gpt_neox": {"intermediate_size": 512},
    "glm_moe_dsa": {"index_topk_pattern": "FFFF"},
    "mimo_v2_flash": _NO_WINDOW | {"attention_value_scale": 1.0},
    "falcon_h1": {"mamba_n_groups": 1, "key_multiplier": 1.0, "attention_in_multiplier": 1.0},
}
# Megatron does not tell these from another family that computes the same.
_NAMED = ("hy_v3", "glm4_moe_lite", "seed_oss", "ministral3")


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """Gives the folder, and what transformers computed from the source."""
    made = {}

    def make(recipe, **settings):
        if (key := repr((recipe, settings))) not in made:
            folder, model = tmp_path_factory.mktemp(recipe), wide(recipe, **settings)
            model.save_pretrained(folder / "source")
            reloom.convert(folder / "source", folder / "run", "megatron", accept=["framework-gap"])
            (folder / "run/reloom.json").unlink()
            named = {"model_type": recipe} if recipe in _NAMED else {}
            reloom.convert(folder / "run", folder / "back", set=named, accept=["framework-gap"])
            made[key] = folder / "back", log_probabilities(model, TOKENS)
        return made[key]

    return make


@pytest.mark.parametrize("recipe", IN_VLLM)
def test_vllm_computes_what_transformers_does(recipe, vllm, round_trip):
    folder, wanted = round_trip(recipe, **IN_VLLM[recipe])
    got = vllm.log_probabilities(folder, TOKENS, dtype="float32", language_model_only=True)
    assert gap(got, wanted).max() < TOLERANCE


@pytest.mark.parametrize("recipe", ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_text"])
def test_vllm_runs_delta_net_in_bfloat16_only(recipe, vllm, round_trip):
    # With every expert chosen, rounding cannot change the choice.
    folder, wanted = round_trip(
        recipe, **{"num_experts_per_tok": 12} if recipe.endswith(("next", "moe")) else {}
    )
    got = vllm.log_probabilities(folder, TOKENS, dtype="bfloat16", language_model_only=True)
    assert gap(got, wanted).mean() < 0.04


@pytest.mark.parametrize("recipe", IN_MLX)
def test_mlx_computes_what_transformers_does(recipe, mlx, round_trip):
    folder, wanted = round_trip(recipe, **IN_MLX[recipe])
    assert gap(mlx.log_probabilities(folder, TOKENS), wanted).max() < TOLERANCE


def test_control_both_notice_a_gate_in_the_place_of_an_up(vllm, mlx, round_trip, tmp_path):
    folder, wanted = round_trip("qwen3")
    reloom.convert(folder, tmp_path / "out")
    with editing_tensors(tmp_path / "out") as tensors:
        gate, up = (f"model.layers.2.mlp.{name}_proj.weight" for name in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]
    assert gap(vllm.log_probabilities(tmp_path / "out", TOKENS, dtype="float32"), wanted).mean() > 0.1
    assert gap(mlx.log_probabilities(tmp_path / "out", TOKENS), wanted).mean() > 0.1


def test_control_vllms_cpu_kernel_rotates_latent_attention_wrongly(vllm, round_trip):
    """With YaRN, or with that one kernel turned off as in the other tests, the same folder is served rightly."""
    folder, wanted = round_trip("glm4_moe_lite")
    got = vllm.log_probabilities(folder, TOKENS, dtype="float32", compilation_config={})
    assert gap(got, wanted).max() > 50 * TOLERANCE
