"""`--for vllm` and `--for sglang`. tests/frameworks/engines has the real vLLM load these forms."""

import json

import peft
import pytest
import torch

import reloom
from tests.files import editing_tensors, tensors_in
from tests.models import build, first_output, loaded
from tests.peft_adapters.test_merging import BOTH, EXPERTS, adapted, assert_computes, prepared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")

UNEVEN = {"use_rslora": True, "rank_pattern": {"v_proj": 2, "down_proj": 5}, "alpha_pattern": {"up_proj": 11}}
CASES = {
    "uneven": ("qwen3", {"target_modules": ["v_proj", "up_proj", "down_proj", *BOTH], **UNEVEN}),
    "experts": ("qwen3_moe", {"target_parameters": EXPERTS}),
    "half of the experts": ("mixtral", {"target_parameters": EXPERTS[1:]}),
    "latents": ("deepseek_v3", {"target_modules": ["kv_a_proj_with_mqa", "q_b_proj"]}),
}


def served(folder, engine):
    report = reloom.convert(
        folder / "adapter", folder / engine, "peft", base=folder / "base", for_=engine, check=True
    )
    return (
        report,
        json.loads((folder / engine / "adapter_config.json").read_text()),
        tensors_in(folder / engine),
    )


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("case", CASES)
def test_one_rank_and_one_alpha_give_the_same_model(case, engine, tmp_path):
    wanted = prepared(tmp_path, CASES[case][0], **CASES[case][1])
    _, config, tensors = served(tmp_path, engine)
    assert not {"rank_pattern", "alpha_pattern", "use_rslora", "target_parameters"} & config.keys()
    # The update is added here as both engines add it, under the names that the base stores.
    reloom.convert(tmp_path / "base", tmp_path / "out")
    with editing_tensors(tmp_path / "out") as weights:
        for name, down in tensors.items():
            module, part = name.removeprefix("base_model.model.").split(".lora_")
            assert module.rpartition(".")[2] in config["target_modules"]
            if "A" in part:
                assert len(down) == config["r"]
                update = tensors[name.replace("_A", "_B")] @ down * config["lora_alpha"] / config["r"]
                weights[f"{module}.weight"] += update.T if "embedding" in part else update
    assert_computes(tmp_path, wanted)


@pytest.mark.parametrize(
    ("case", "engine", "filled"),
    [
        ("uneven", "sglang", ["q_proj", "k_proj", "gate_proj"]),
        ("latents", "sglang", ["q_a_proj"]),
        ("half of the experts", "vllm", ["experts.11.w1", "experts.11.w3"]),
    ],
)
def test_what_an_engine_takes_together_is_filled_with_zeros(case, engine, filled, tmp_path):
    prepared(tmp_path, CASES[case][0], **CASES[case][1])
    tensors = served(tmp_path, engine)[2]
    for module in filled:
        found = [tensor for name, tensor in tensors.items() if f".{module}.lora_B" in name]
        assert len(found) == 4
        assert not any(map(torch.any, found))


def test_vllm_gets_both_stacks_of_gpt_oss(tmp_path):
    wanted = prepared(tmp_path, "gpt_oss", target_parameters=EXPERTS[:1], r=20)
    report, _, tensors = served(tmp_path, "vllm")
    assert sum(".experts." in name for name in tensors) == 4 * 4
    assert "Start vLLM with --max-lora-rank 32." in report.warnings
    model = peft.PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "vllm")
    torch.testing.assert_close(first_output(model), wanted, atol=5e-5, rtol=0)


def test_an_adapter_of_the_text_model_gets_the_names_of_the_whole(tmp_path):
    (model := build("gemma3")).save_pretrained(tmp_path / "base")
    adapted(tmp_path, build("gemma3_text", **model.config.text_config.to_dict() | {"model_type": None}))
    assert all(".language_model.model.layers." in name for name in served(tmp_path, "vllm")[2])


@pytest.mark.parametrize(
    ("recipe", "settings", "engine", "cause"),
    [
        ("qwen2", {"use_dora": True}, "vllm", "vLLM does not serve DoRA"),
        ("qwen2", {"lora_bias": True}, "sglang", "no place for .*lora_B.bias"),
        ("qwen2", {"modules_to_save": ["lm_head"]}, "vllm", "no place for .*lm_head"),
        ("qwen2", {"target_modules": ["embed_tokens"]}, "vllm", "an adapter to model.embed_tokens"),
        ("gemma3", {}, "vllm", "an adapter to vision_tower"),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "vllm", "an adapter to .*kv_b_proj"),
        ("deepseek_v3-direct", {}, "sglang", "only together with .*k_proj"),
        ("qwen3_moe", {"target_parameters": ["mlp.gate.weight"]}, "sglang", "an adapter to .*mlp.gate"),
        ("gpt_oss", {"target_parameters": EXPERTS}, "sglang", "an adapter to .*gate_up_proj"),
        ("minimax_m3_vl", {"target_modules": ["gate_up_proj"]}, "vllm", "that transformers fuses"),
        ("qwen2", {"r": 513}, "vllm", "no rank above 512"),
    ],
)
def test_what_an_engine_would_not_apply_is_refused(recipe, settings, engine, cause, tmp_path):
    prepared(tmp_path, recipe, **settings)
    with pytest.raises(reloom.ReloomError, match=cause):
        served(tmp_path, engine)
