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
}


def step_and_save(model, optimizer, step, folder):
    optimizer.zero_grad()
    (loss := course.loss_of(model(course.batch(step)).logits, course.batch(step))).backward()
    optimizer.step()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    model.config.save_pretrained(folder)
    return loss.item()


def test_torchtitan_takes_the_same_step(tmp_path):
    orders, wanted = [], []
    for name, (settings, kind, titan) in CASES.items():
        model, work = randomised(name, **BASE | settings), tmp_path / name
        optimizer = torch.optim.AdamW(model.parameters(), **course.ADAM | {"eps": 1e-4})
        step_and_save(model, optimizer, 0, work / "first")
        wanted.append(step_and_save(model, optimizer, 1, work / "second"))
        reloom.convert(work / "first", work / "given", "torchtitan", optimizer=True, check=True)
        orders.append({"kind": kind, "settings": titan, "load": work / "given", "save": work / "step-2"})
    (file := tmp_path / "orders").write_text(json.dumps(orders, default=str))
    run_module("under_torchtitan", file)
    assert json.loads(file.with_suffix(".losses").read_text()) == pytest.approx(wanted, abs=1e-5)
    for work in map(tmp_path.joinpath, CASES):
        found = reloom.diff(
            work / "second", work / "step-2", config=work / "first", optimizer=True, atol=1e-5
        )
        assert found.b.layout == "torchtitan"
        assert found.equal, (work.name, found.settings, found.tensors[:3])
