"""What the judge asks of vLLM."""

# ruff: noqa: E402
import gc
import os
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

# PyPI's torchvision is built for CUDA. Its Python half loads without its library once these two are declared.
for operator in ("nms", "qnms"):
    torch.library.define(
        f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
    )
# vLLM chooses its kernels by these. With those for AVX2, every machine runs the same ones.
for feature in ("amx_fp16", "amx_tile", "avx512_bf16", "avx512"):
    setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.request import LoRARequest
from vllm.model_executor.models import registry

from . import kernels  # noqa: F401

# It would start a process, and import all of itself again, to look at each model's class.
registry._run_in_subprocess = lambda function: function()
# Its eight full collections would be most of the time that a tiny model takes.
gc.collect = lambda *generation: 0

SMALL = {
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 128,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "enable_prefix_caching": False,
    "distributed_executor_backend": "uni",
    # Its CPU kernel for the rotation is wrong for latent attention, as a test shows.
    "compilation_config": {"custom_ops": ["all", "-rotary_embedding"]},
}


@contextmanager
def started(folder, **options):
    llm = LLM(folder, **SMALL | options)
    yield llm
    _stop(llm)


def _stop(llm):
    llm.llm_engine.engine_core.shutdown()
    cleanup_dist_env_and_memory()


def _scored(llm, tokens, **request):
    asked = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": tokens}, asked, use_tqdm=False, **request)
    return [each[token].logprob for token, each in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]


def log_probabilities(folder, tokens, adapter=None, **options):
    with started(folder, enable_lora=bool(adapter), **options) as llm:
        return _scored(llm, tokens, lora_request=adapter and LoRARequest("adapter", 1, adapter))


def updates_of_experts(folder, adapter, out, **options):
    """Only Triton runs an adapter of experts, so this saves the updates that vLLM has loaded for its kernels."""

    def products(ups, downs):
        return torch.cat(
            [up[0].float() @ down[0].float() for up, down in zip(ups, downs, strict=True)], dim=1
        )

    def loaded(model):
        layers = dict.fromkeys(module for module in model.modules() if isinstance(module, FusedMoEWithLoRA))
        return [
            (
                products(m.w13_lora_b_stacked, m.w13_lora_a_stacked),
                products(m.w2_lora_b_stacked, m.w2_lora_a_stacked),
            )
            for m in layers
        ]

    with started(folder, enable_lora=True, **options) as llm:
        llm.llm_engine.add_lora(LoRARequest("adapter", 1, adapter))
        torch.save(llm.apply_model(loaded)[0], out)


def following_the_guide(code, source, folder, tokens):
    """Trains `source` under the guide's code, saves it in `folder`, and asks the engine that the code left running."""
    import transformers

    os.chdir(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    optimizer, ids = torch.optim.Adam(model.parameters(), lr=1e-3), torch.tensor([tokens])

    def train_step():
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()

    with patch("vllm.LLM", partial(LLM, **SMALL)):
        exec(code, names := {"model": model, "train_step": train_step})
    model.save_pretrained("trained")
    scores = _scored(names["llm"], tokens)
    _stop(names["llm"])
    return scores
