"""A run takes one step under transformers and the next under the real torchtitan, and comes back."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import reloom
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import run_module
from tests.models import DECODER, LLAMA3, randomised

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

BASE = DECODER | {"num_hidden_layers": 2, "pad_token_id": None, "rms_norm_eps": 1e-6}
TITAN = {"dim": 24, "n_layers": 2, "n_heads": 4, "vocab_size": 101, "norm_eps": 1e-6, "rope_theta": 5000.0}
TITAN |= {"max_seq_len": 64}
QWEN = TITAN | {"n_kv_heads": 2, "head_dim": 8, "hidden_dim": 40}
LATENT = {
    "q_lora_rank": 12,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 6,
}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 20, "norm_topk_prob": True}
MOE_ARGS = {"num_experts": 5, "top_k": 2, "route_norm": True}
GPT_OSS = {"num_local_experts": 5, "num_experts_per_tok": 2, "max_position_embeddings": 131072}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
GPT_OSS |= {"rope_scaling": YARN, "rope_theta": 150000.0, "head_dim": 64}
CASES = {
    "LlamaForCausalLM": (
        {"intermediate_size": 64, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
        "llama",
        TITAN | {"n_kv_heads": 2, "multiple_of": 8},
    ),
    "Qwen3ForCausalLM": ({"head_dim": 8}, "qwen3", QWEN),
    "Qwen3MoeForCausalLM": (
        MIXTURE | {"head_dim": 8, "num_experts": 5},
        "qwen3",
        QWEN
        | {"moe_enabled": True, "moe_inter_dim": 20}
        | {"moe_args": MOE_ARGS | {"num_shared_experts": 0, "score_func": "softmax"}},
    ),
    "DeepseekV3ForCausalLM": (
        LATENT
        | MIXTURE
        | {"num_key_value_heads": 4, "n_routed_experts": 5, "n_group": 1, "topk_group": 1}
        | {"first_k_dense_replace": 1, "routed_scaling_factor": 1.7},
        "deepseek_v3",
        TITAN | LATENT | {"inter_dim": 40, "moe_inter_dim": 20, "moe_args": MOE_ARGS | {"route_scale": 1.7}},
    ),
    "GptOssForCausalLM": (
        GPT_OSS | {"sliding_window": 3},
        "gpt_oss",
        TITAN
        | {"n_kv_heads": 2, "moe_inter_dim": 40, "sliding_window_size": 3, "rope_theta": 150000.0}
        | {"moe_args": MOE_ARGS | {"num_shared_experts": 0, "score_func": "softmax", "gate_bias": True}},
    ),
}

# What the debug flavours of 0.3 and 0.4 fix, and then by class: the config, the flavour, and its layers' sizes.
DEBUG = {"hidden_size": 256, "vocab_size": 2048}
DEBUG_QWEN = {"head_dim": 128, "rope_theta": 1e6}
HEADS, EXPERTS = {"n_heads": 4, "n_kv_heads": 2}, {"num_experts": 5, "moe_hidden_dim": 20}
NEWER = {
    "LlamaForCausalLM": (
        CASES["LlamaForCausalLM"][0] | {"num_attention_heads": 16, "rope_theta": 5e5},
        ("llama3", "debugmodel", "_build_llama3_layers"),
        {"n_kv_heads": 2, "hidden_dim": 64},
    ),
    "Qwen3ForCausalLM": (
        DEBUG_QWEN | {"tie_word_embeddings": True},
        ("qwen3", "debugmodel", "_build_qwen3_layers"),
        HEADS | {"hidden_dim": 40},
    ),
    "Qwen3MoeForCausalLM": (
        DEBUG_QWEN | MIXTURE | {"num_experts": 5},
        ("qwen3", "debugmodel_moe", "_build_qwen3_moe_layers"),
        HEADS | EXPERTS | {"top_k": 2},
    ),
    "DeepseekV3ForCausalLM": (
        CASES["DeepseekV3ForCausalLM"][0]
        | {"qk_rope_head_dim": 64, "rope_theta": 1e4, "n_shared_experts": 2},
        ("deepseek_v3", "debugmodel", "_build_dsv3_layers"),
        LATENT
        | EXPERTS
        | {"qk_rope_head_dim": 64, "n_heads": 4, "dense_hidden_dim": 40}
        | {"router_top_k": 2, "router_route_scale": 1.7},
    ),
    "GptOssForCausalLM": (
        GPT_OSS | {"num_attention_heads": 64, "num_key_value_heads": 8},
        ("gpt_oss", "debugmodel", "_build_gptoss_layers"),
        {"hidden_dim": 40, "num_experts": 5, "top_k": 2},
    ),
}


def step_and_save(model, optimizers, step, folder):
    model.zero_grad()
    (loss := course.loss_of(model(course.batch(step)).logits, course.batch(step))).backward()
    for optimizer in optimizers:
        optimizer.step()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizers), strict=True))
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    model.config.save_pretrained(folder)
    return loss.item()


def cases_of(release):
    """By class, the config and the order for torchtitan."""
    if release == "0.2":
        return {name: (own, {"kind": kind, "settings": titan}) for name, (own, kind, titan) in CASES.items()}
    keys = ("package", "name", "builder")
    return {
        name: (DEBUG | own, dict(zip(keys, flavour, strict=True), layers=layers | {"n_layers": 2}))
        for name, (own, flavour, layers) in NEWER.items()
    }


@pytest.mark.parametrize("release", ["0.2", "0.3", "0.4"])
def test_torchtitan_takes_the_same_step(release, tmp_path):
    orders, wanted = [], []
    eps = 1e-4 if release == "0.2" else 1e-2  # Adam magnifies the rounding of the wider models' gradients
    for name, (settings, order) in cases_of(release).items():
        model, work = randomised(name, **BASE | settings), tmp_path / name
        optimizer = torch.optim.AdamW(model.parameters(), **course.ADAM | {"eps": eps})
        step_and_save(model, [optimizer], 0, work / "first")
        wanted.append(step_and_save(model, [optimizer], 1, work / "second"))
        given = work / "given"
        reloom.convert(work / "first", given, "torchtitan", optimizer=True, check=True, titan_release=release)
        orders.append(order | {"load": given, "save": work / "step-2"})
    (file := tmp_path / "orders").write_text(json.dumps(orders, default=str))
    if release == "0.2":
        run_module("under_torchtitan", file)
    else:
        run_module("under_newer_torchtitan", file, beside=f"torchtitan-{release}")
    assert json.loads(file.with_suffix(".losses").read_text()) == pytest.approx(wanted, abs=1e-5)
    for work in map(tmp_path.joinpath, CASES):
        found = reloom.diff(
            work / "second", work / "step-2", config=work / "first", optimizer=True, atol=1e-5
        )
        assert found.b.layout == "torchtitan"
        assert found.equal, (work.name, found.settings, found.tensors[:3])


def test_muon_beside_adam_and_the_average(tmp_path):
    """DeepSeek's attention has no fused projection. torch's Muon takes no stack of experts, so those have Adam."""
    settings, order = cases_of("0.4")[name := "DeepseekV3ForCausalLM"]
    model = randomised(name, **BASE | settings)
    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.endswith(("_proj.weight", "_mqa.weight"))]
    norms = [named.pop(name) for name in list(named) if "norm" in name]
    groups = [{"params": list(named.values())}, {"params": norms, "weight_decay": 0.0}]
    optimizers = [
        course.Float32Muon(matrices, **course.MUON, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, **course.ADAM | {"eps": 1e-2}),
    ]
    step_and_save(model, optimizers, 0, tmp_path / "first")
    wanted = step_and_save(model, optimizers, 1, tmp_path / "second")
    reloom.convert(
        tmp_path / "first", tmp_path / "given", "torchtitan", optimizer=True, check=True, titan_release="0.4"
    )
    order |= {"load": tmp_path / "given", "save": tmp_path / "step-2"}
    order["muon"] = r"\.(wq_[ab]|wkv_[ab]|wo)\.|(feed_forward|shared_experts)\.w(13|2)\."
    (file := tmp_path / "orders").write_text(json.dumps([order], default=str))
    run_module("under_newer_torchtitan", file, beside="torchtitan-0.4")
    assert json.loads(file.with_suffix(".losses").read_text()) == pytest.approx([wanted], abs=1e-5)
    options = {"config": tmp_path / "first", "set": {"optimizer.by_head": False}, "optimizer": True}
    reloom.convert(tmp_path / "step-2", tmp_path / "back", "dcp", **options)
    found = reloom.diff(tmp_path / "second", tmp_path / "back", optimizer=True, atol=1e-5)
    assert found.equal, (found.settings, found.tensors[:3])
    average = reloom.open(tmp_path / "step-2", config=tmp_path / "first", pick="ema").weights
    before, after = (reloom.open(tmp_path / each).weights for each in ("first", "second"))
    for role, tensor in average.items():
        assert tensor.read() == pytest.approx(
            0.75 * before[role].read() + 0.25 * after[role].read(), abs=1e-5
        )
