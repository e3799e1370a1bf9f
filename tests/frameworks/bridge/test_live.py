"""`load_into`, `stream` and `convert` on the models that Megatron-Bridge builds, and on its LoRA."""

import pytest
import torch

import reloom
from examples.serve_while_training import on_a_cpu
from tests.files import assert_same_tensors, tensors_in
from tests.frameworks.bridge.judge import bridge_calls
from tests.frameworks.bridge.test_families import eager, error, given_to, overrides_for, release_for
from tests.frameworks.bridge.test_judge import TOLERANCE
from tests.models import BRIDGE_RECIPES, inputs_for, loaded, token_ids
from tests.predictions import with_prediction_layer

TP2 = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}


def on_ranks(function, recipe, source, world_size, **arguments):
    """reloom's output serves only to tell Bridge what to build."""
    described = source.with_name("described")
    reloom.convert(source, described, "megatron", for_="bridge", tp=world_size)
    return bridge_calls(
        f"{__package__}.harness.live:{function}",
        world_size,
        release=release_for(recipe),
        checkpoint=described,
        source=source,
        **arguments,
    )


@pytest.mark.parametrize("recipe", [*(recipe for recipe in BRIDGE_RECIPES if "-" not in recipe), "t5-untied"])
def test_a_filled_model_computes_the_same_and_streams_back(recipe, hf_folder):
    model = eager(source := hf_folder(recipe))
    tp = 1 if recipe == "deepseek_v4" else 2  # which Megatron builds at no other
    arguments = {"inputs": given_to(model), "lenient": True, "overrides": overrides_for(recipe, tp)}
    own = {"tie_word_embeddings": False} if recipe == "t5-untied" else {}  # transformers 5 saves it as true
    results = on_ranks("refilled", recipe, source, tp, own=own, **arguments)
    assert error(recipe, results[-1][0], model) < TOLERANCE
    for _, streamed in results:
        # Megatron has DeepSeek-V4's table of experts in int32.
        streamed = {name: tensor.long() if "tid2eid" in name else tensor for name, tensor in streamed.items()}
        torch.testing.assert_close(streamed, dict(reloom.stream(source)), atol=2e-7, rtol=0)


@pytest.mark.parametrize("recipe", ["qwen3_5_text", "nemotron_h-experts"])
def test_a_hybrid_as_bridge_builds_it_with_its_prediction_layer(recipe, hf_folder):
    model = eager(source := with_prediction_layer(hf_folder(recipe)))
    arguments = {"inputs": inputs_for(model.config), "lenient": True, "hf_config": source}
    arguments["overrides"] = TP2 | {"should_pad_vocab": True}
    outputs, streamed = on_ranks("refilled", recipe, source, 2, **arguments)[-1]
    assert error("as a hybrid", outputs, model) < TOLERANCE
    torch.testing.assert_close(streamed, dict(reloom.stream(source)), atol=2e-7, rtol=0)


EP2 = {"expert_model_parallel_size": 2}
ADAPTED = {
    "dense": ("qwen3", TP2, {}),
    "overlapped": (
        "qwen2_moe",
        TP2 | EP2 | {"moe_shared_expert_overlap": True, "moe_token_dispatcher_type": "alltoall"},
        {},
    ),
    "experts share it": ("qwen3_moe", TP2 | EP2, {}),
    "each expert's own": ("qwen3_moe", TP2 | EP2, {"share_expert_adapters": False}),
    "cut experts share it": ("qwen3_moe", TP2 | {"expert_tensor_parallel_size": 2}, {}),
    "each cut expert's own": (
        "qwen3_moe",
        TP2 | {"expert_tensor_parallel_size": 2},
        {"share_expert_adapters": False},
    ),
}


@pytest.mark.parametrize("case", ADAPTED)
def test_live_lora_is_merged(case, hf_folder, tmp_path):
    recipe, sizes, lora = ADAPTED[case]
    sizes = sizes | {"moe_grouped_gemm": True, "sequence_parallel": False}
    source, out = hf_folder(recipe), tmp_path / "merged"
    arguments = {"inputs": {"input_ids": token_ids()}, "sizes": sizes, "lora": lora, "out": out}
    outputs, merged, turned_off = on_ranks("adapted", recipe, source, 2, **arguments)[-1]
    assert error(case, outputs, loaded(out)) < TOLERANCE
    assert error("the base", outputs, loaded(source)) > 100 * TOLERANCE
    torch.testing.assert_close(merged, tensors_in(out), atol=1e-6, rtol=0)
    assert_same_tensors(turned_off, tensors_in(source))


@pytest.mark.parametrize(
    ("recipe", "dora", "cause"), [("qwen3", True, "is a DoRALinear"), ("gemma3_text", False, "after a norm")]
)
def test_an_adapter_that_is_no_plain_sum_is_refused(recipe, dora, cause, hf_folder):
    [message] = on_ranks("refusal", recipe, hf_folder(recipe), 1, dora=dora)
    assert cause in message


def test_the_example_serves_what_it_trains():
    trained, served = torch.tensor(on_a_cpu()).T
    torch.testing.assert_close(served, trained, atol=1e-4, rtol=0)
    assert (trained.diff() < -0.01).all()
