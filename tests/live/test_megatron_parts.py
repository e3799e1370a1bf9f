"""The arithmetic on a live Megatron model's shards. tests/frameworks holds it to the real Megatron and Bridge."""

import numpy as np
import pytest
import torch
from torch import nn

from reloom.kernels.arrays import to_torch
from reloom.layouts.megatron.placement.gathering import Rank
from reloom.live import copying
from reloom.live.megatron.adapters import adapters_in, merged
from reloom.live.megatron.wide_norms import with_cut_norms, with_whole_norms
from reloom.live.on_device import OnDevice
from reloom.model.ledger import Ledger
from reloom.tensor.computed import affine
from reloom.tensor.stored import from_array

ALPHA, DIM = 10, 4


class ParallelLinearAdapter(nn.Module):
    alpha, dim = ALPHA, DIM


class LoRALinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_wrap, self.adapter = nn.Identity(), ParallelLinearAdapter()


def merged_shards(module, base, down, up, axis):
    """`base` is cut along `axis`. As in Bridge, so is `down`, and `up` is cut by its rows."""
    [(_, scale)] = adapters_in(nn.ModuleDict({"linear": LoRALinear()}))
    names = ("weight", "adapter.linear_in.weight", "adapter.linear_out.weight")
    shards = zip(base.chunk(2, axis), down.chunk(2, axis), up.chunk(2), strict=True)
    states = {
        Rank(tp): {
            f"{module}.{n}": from_array(t.contiguous().numpy()) for n, t in zip(names, own, strict=True)
        }
        for tp, own in enumerate(shards)
    }
    result = merged(states, {(rank, module): scale for rank in states}, Ledger())
    return torch.cat([to_torch(result[rank][f"{module}.weight"]) for rank in states], axis)


def factors():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in ((6, 8), (DIM, 8), (6, DIM))]


@pytest.mark.parametrize("axis", [0, 1])
def test_an_update_is_scaled_by_alpha_over_its_rank(axis):
    base, down, up = factors()
    found = merged_shards("mlp.linear_fc", base, down, up, axis)
    torch.testing.assert_close(found, base + ALPHA / DIM * up @ down)


def test_each_rank_of_an_expert_adds_its_own_rows_for_all():
    """Bridge does not sum between an expert's factors, and the dispatcher then adds up a copy from each rank."""
    base, down, up = factors()
    updates = [own @ part for own, part in zip(up.chunk(2), down.chunk(2, 1), strict=True)]
    found = merged_shards("mlp.experts.local_experts.0.linear_fc2", base, down, up, axis=1)
    torch.testing.assert_close(found, base + 2 * ALPHA / DIM * torch.block_diag(*updates))


def test_each_rank_has_its_own_heads_of_a_norm_across_heads():
    name, args = "self_attention.q_layernorm.weight", {"bridge_provider": "norms_across_heads"}
    cut = with_cut_norms({Rank(tp): {name: from_array(np.arange(6.0))} for tp in (0, 1)}, args, 2)
    assert [cut[Rank(tp)][name].read().tolist() for tp in (0, 1)] == [[0, 1, 2], [3, 4, 5]]
    assert with_whole_norms(cut, args, 2)[Rank(1)][name].read().tolist() == list(range(6))


def test_one_is_added_to_a_centred_norm_on_the_device():
    norm = affine(from_array(np.arange(3, dtype=np.float32)), "norm", shift=1.0)
    assert OnDevice(torch.device("cpu"), bytes_of=None).copy(norm).tolist() == [1, 2, 3]


def test_a_large_tensor_is_copied_to_its_last_row(monkeypatch):
    monkeypatch.setattr(copying, "_STEP_BYTES", 32)
    values, target = torch.arange(1.0, 29).view(7, 4), torch.zeros(7, 4)
    copying.copy_into(from_array(values.numpy()), target)
    assert torch.equal(target, values)
