"""Lets megatron-core run without a GPU, and on Python 3.11. No tensor name, shape or formula is changed."""

import functools
import logging
import os
import sys
import types
import typing
import warnings

import torch
import typing_extensions

from . import triton

CPU = torch.device("cpu")


def run_megatron_on_cpu():
    os.environ |= {
        "TORCHDYNAMO_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "WANDB_MODE": "disabled",
        "HF_HUB_OFFLINE": "1",
        "OTEL_SDK_DISABLED": "true",
    }
    logging.getLogger("megatron.core.tensor_parallel.random").disabled = True  # complains of each weight
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    __import__("torch._dynamo")  # it indexes torch's functions, so it must see the real ones
    sys.modules["triton"] = triton  # only now, when torch has found that there is none
    warnings.simplefilter("ignore")
    warnings.warn = _nothing  # Megatron passes it an argument of Python 3.12
    typing.override = typing_extensions.override
    _pretend_a_gpu()
    _redirect_tensors()
    _mend_gloo()


def _nothing(*args, **kwargs):
    return None


def _pretend_a_gpu():
    cuda = torch.cuda
    cuda.current_device = lambda: CPU
    cuda.device_count = lambda: 1
    cuda.get_device_properties = lambda *_: types.SimpleNamespace(
        major=9, minor=0, total_memory=1, name="CPU"
    )
    cuda.get_device_capability = lambda *_: (9, 0)
    cuda.is_current_stream_capturing = lambda: False
    cuda.synchronize = cuda.manual_seed = cuda.set_device = cuda.set_rng_state = _nothing
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.zeros(16).byte()
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = cuda.stream = _Idle
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing


def _redirect_tensors():
    def moved(value):
        is_cuda = isinstance(value, str | device) and str(value).startswith("cuda")
        return CPU if is_cuda else value

    def on_cpu(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            kwargs.pop("pin_memory", None)
            return function(*map(moved, args), **{key: moved(value) for key, value in kwargs.items()})

        return call

    def type_on_gpu(self, *args, **kwargs):
        found = plain_type(self, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    device, plain_type = torch.device, torch.Tensor.type

    class Devices(type):
        def __call__(cls, *args, **kwargs):
            return CPU if CPU in args or "cuda:cpu" in args else moved(device(*args, **kwargs))

        def __instancecheck__(cls, value):
            return isinstance(value, device)

    torch.device = Devices("device", (), {})
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    torch.Tensor.type = type_on_gpu  # the optimizers tell parameters apart by these names
    torch.Tensor.record_stream = _nothing
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    for name in ("arange", "empty", "empty_like", "full", "ones", "rand", "randn", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))


class _Idle:
    """A CUDA stream or event with nothing to wait for."""

    def __init__(self, *args, **kwargs):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False

    def __getattr__(self, method):
        return _Idle


def _mend_gloo():
    exchange = torch.distributed.all_to_all_single

    def with_plain_sizes(output, input, output_split_sizes=None, input_split_sizes=None, **kwargs):
        sizes = [s if s is None else [int(n) for n in s] for s in (output_split_sizes, input_split_sizes)]
        return exchange(output, input, *sizes, **kwargs)

    torch.distributed.all_to_all_single = with_plain_sizes
