"""Stands in for the GPU kernels of torchtitan, in float32, and for what it imports for data and logging."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._functorch.partitioners  # which must find that there is no triton
import torch.distributed.checkpoint as dcp
from torch.nn.attention.flex_attention import create_mask

from tests.frameworks.resuming import course

_UNUSED = """datasets datasets.distributed torch.utils.tensorboard triton triton.language
    torchtitan.models.moe.kernels torchtitan.models.common.dist_moe.runtime"""


def stand_in():
    sys.modules |= {name: MagicMock() for name in _UNUSED.split()}
    torch.set_num_threads(1)
    histc = torch.histc  # which counts whole numbers only on a GPU
    torch.histc = lambda values, **bins: histc(values.float(), **bins).long()
    torch.Tensor.bfloat16 = lambda self: self
    torch._grouped_mm = _grouped_mm
    torch.compile = lambda function=None, **_: _compiled(function) if function else _compiled


def _compiled(function):
    return _flex_attention if getattr(function, "__name__", "") == "flex_attention" else function


def _flex_attention(query, key, value, *, block_mask, scale, return_lse=False, return_aux=None, **_):
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    allowed = create_mask(block_mask.mask_mod, 1, 1, query.shape[2], key.shape[2], "cpu")
    scores = (query @ key.mT * (scale or query.shape[-1] ** -0.5)).masked_fill(~allowed, -torch.inf)
    output, lse = scores.softmax(-1) @ value, scores.logsumexp(-1)
    return (output, SimpleNamespace(lse=lse)) if return_aux else (output, lse) if return_lse else output


def _grouped_mm(rows, matrices, offs):
    *parts, rest = rows.tensor_split(offs.tolist())
    return torch.cat([*map(torch.matmul, parts, matrices), rest.new_zeros(len(rest), matrices.shape[-1])])


def load_step_and_save(wrapper, optimizers, schedulers, logits_of, load, save, average=None):
    """With the keys of torchtitan's checkpoint manager."""
    states = {"optimizer": optimizers, "lr_scheduler": schedulers}
    weights = wrapper.state_dict()
    dcp.load(loaded := weights | states, checkpoint_id=load, no_dist=True)
    wrapper.load_state_dict({name: loaded[name] for name in weights})
    if average:
        average.load_state_dict({})  # as its manager does where a save has none
        states["ema"] = average
    loss = course.loss_of(logits_of(tokens := course.batch(1)), tokens)
    loss.backward()
    optimizers.step()
    schedulers.step()
    if average:
        average.step(1)
    dcp.save(wrapper.state_dict() | states, checkpoint_id=save, no_dist=True)
    return loss.item()
