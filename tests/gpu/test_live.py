"""`stream` and `load_into` under NCCL, on two GPUs or on the only one. The streams are also timed."""

import importlib.util
import time
from collections import deque

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import distributed

import reloom
from tests.gpu.conftest import DEVICE, needs_device

pytestmark = needs_device
WIDTH, WIDE, HEADS, KEY_HEADS, LAYERS, VOCABULARY = 1024, 2816, 16, 4, 4, 8192


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDE,
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
    }
    config = transformers.LlamaConfig(**sizes, num_attention_heads=HEADS, num_key_value_heads=KEY_HEADS)
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.05)
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


def on_each_rank(check, source, scratch):
    ranks = min(torch.cuda.device_count(), 2) if DEVICE == "cuda" else 2
    torch.multiprocessing.spawn(_rank, (ranks, check, source, scratch), nprocs=ranks)


def _rank(rank, ranks, check, source, scratch):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{scratch}/store", rank=rank, world_size=ranks)
    check(source, scratch)
    distributed.barrier()
    distributed.destroy_process_group()


def assert_streams(model, source, scratch):
    """The device's casts and codes must have the bits that `convert` computes on the CPU."""
    for number, options in enumerate([{}, {"dtype": "bf16"}, {"quantize": "fp8"}]):
        folder = scratch / str(number)
        if distributed.get_rank() == 0:
            reloom.convert(source, folder, to="hf", **options)
        distributed.barrier()
        wanted = load_file(folder / "model.safetensors")
        found = dict(reloom.stream(model, config=source, bucket_size="16MB", **options))
        assert found.keys() == wanted.keys()
        for name, tensor in found.items():
            assert (tensor.device.type, tensor.dtype) == (DEVICE, wanted[name].dtype), name
            assert torch.equal(tensor.cpu().view(torch.uint8), wanted[name].view(torch.uint8)), name
    first_only = dict(reloom.stream(model, config=source, rank=0))
    assert bool(first_only) == (distributed.get_rank() == 0)

    size, ranks = (
        sum(each.nbytes for each in load_file(source / "model.safetensors").values()),
        distributed.get_world_size(),
    )
    whole, part = (torch.empty(count, dtype=torch.uint8, device=DEVICE) for count in (size, size // ranks))
    calls = {
        "a bare all-gather": lambda: distributed.all_gather_into_tensor(whole, part),
        "reloom.stream": lambda: deque(reloom.stream(model, config=source), maxlen=0),
    }
    for name, call in calls.items():
        seconds = min(_timed(call) for _ in range(3))
        if distributed.get_rank() == 0:
            print(f"\n{name}: {size / 1e6:.0f} MB on {ranks} ranks in {seconds * 1e3:.1f} ms")


def _timed(call):
    distributed.barrier()
    start = time.perf_counter()
    call()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def under_fsdp(source, scratch):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(source)).to(DEVICE)
    reloom.load_into(model, source)
    mesh = init_device_mesh(DEVICE, (distributed.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert_streams(model, source, scratch)


def under_megatron(source, scratch):
    if DEVICE == "cpu":
        from tests.frameworks.megatron.harness.cpu import run_megatron_on_cpu

        run_megatron_on_cpu()
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(distributed.get_world_size())
    config = TransformerConfig(
        tensor_model_parallel_size=distributed.get_world_size(),
        num_layers=LAYERS,
        hidden_size=WIDTH,
        ffn_hidden_size=WIDE,
        num_attention_heads=HEADS,
        num_query_groups=KEY_HEADS,
        normalization="RMSNorm",
        layernorm_epsilon=1e-6,
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        use_cpu_initialization=True,
    )
    layers = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, layers, VOCABULARY, 2048, position_embedding_type="rope").to(DEVICE)
    reloom.load_into(model, source)
    assert_streams(model, source, scratch)


def test_a_transformers_model_under_fsdp(source, tmp_path):
    on_each_rank(under_fsdp, source, tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_a_megatron_model(source, tmp_path):
    on_each_rank(under_megatron, source, tmp_path)
