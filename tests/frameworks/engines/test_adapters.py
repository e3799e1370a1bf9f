"""`--to peft --for vllm`, loaded by vLLM with no option but `enable_lora`."""

import pytest
import torch

import reloom
from tests.frameworks.engines.judge import gap, log_probabilities
from tests.frameworks.engines.sizes import TOKENS, wide
from tests.peft_adapters.test_merging import BOTH, EXPERTS, adapted
from tests.peft_adapters.test_serving import UNEVEN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

_LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
_IN_LANGUAGE_MODEL = r".*language_model.*_proj(_\w+)?"
CASES = {
    "qwen3": {"target_modules": [*_LINEARS, *BOTH], **UNEVEN},
    "llama-tied": {"target_modules": ["v_proj", *BOTH]},
    "phi3": {"target_modules": "all-linear"},
    "gemma3": {"target_modules": _IN_LANGUAGE_MODEL},
    "gemma4": {"target_modules": _IN_LANGUAGE_MODEL},
    "qwen3_5": {"target_modules": _IN_LANGUAGE_MODEL},
    "deepseek_v3": {"target_modules": r".*(q_[ab]_proj|kv_a_proj_with_mqa|o_proj)"},
}


_OPTIONS = {"dtype": "bfloat16", "language_model_only": True}  # It runs adapters in 16 bits only.


def exported(folder, model, **settings):
    """peft leaves its layers in `model`."""
    model.save_pretrained(folder / "saved")
    reloom.convert(folder / "saved", folder / "base")
    adapted(folder, model, size=0.05, **settings)
    reloom.convert(folder / "adapter", folder / "served", "peft", base=folder / "base", for_="vllm")


@pytest.mark.parametrize("recipe", CASES)
def test_vllm_computes_what_peft_does(recipe, vllm, tmp_path):
    model = wide(recipe, **{"first_k_dense_replace": 4} if recipe == "deepseek_v3" else {})
    without = log_probabilities(model, TOKENS)
    exported(tmp_path, model, **CASES[recipe])
    wanted = log_probabilities(model, TOKENS)
    got = vllm.log_probabilities(tmp_path / "base", TOKENS, adapter=tmp_path / "served", **_OPTIONS)
    assert gap(got, wanted).mean() < 0.1 * gap(without, wanted).mean()


@pytest.mark.parametrize(
    ("recipe", "stacks"),
    [("deepseek_v3", EXPERTS), ("mixtral", EXPERTS[1:]), ("qwen3_vl_moe", EXPERTS), ("gpt_oss", EXPERTS[:1])],
)
def test_vllm_loads_for_each_expert_the_update_that_peft_merges(recipe, stacks, vllm, tmp_path):
    model = wide(recipe)
    weights = [p for name, p in model.named_parameters() if name.endswith(tuple(EXPERTS))]
    before = [weight.detach().clone() for weight in weights]
    exported(tmp_path, model, target_modules=[], target_parameters=stacks)
    for module in [module for module in model.modules() if hasattr(module, "merge")]:
        module.merge()
    out = tmp_path / "updates.pt"
    vllm.call(
        "updates_of_experts", folder=tmp_path / "base", adapter=tmp_path / "served", out=out, **_OPTIONS
    )
    loaded = [update.mT if recipe == "gpt_oss" else update for pair in torch.load(out) for update in pair]
    wanted = [after.detach() - old for after, old in zip(weights, before, strict=True)]
    assert max(update.abs().max() for update in wanted) > 0.03
    torch.testing.assert_close(loaded, wanted, atol=1e-3, rtol=0)
