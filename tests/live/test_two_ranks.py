"""A transformers model under the real FSDP2, on two ranks."""

from contextlib import suppress
from itertools import product

import pytest
import torch

import reloom
from reloom.live.placeholders import sending_device
from reloom.live.world import World
from tests.files import assert_same_tensors
from tests.live.ranks import on_ranks, sharded
from tests.models import build, first_output, loaded


def test_each_tensor_of_a_bucket_arrives_as_itself(tmp_path):
    """Shards of an odd number of bfloat16 values lie before those in float32."""
    model = build("qwen3", num_hidden_layers=2, head_dim=6)
    for layer in model.model.layers:
        layer.self_attn.q_norm.bfloat16()
    wanted = {name: tensor.clone() for name, tensor in reloom.stream(model)}

    def work(rank):
        sharded(model)
        assert_same_tensors(dict(reloom.stream(model, bucket_size="10kB")), wanted)
        assert_same_tensors(dict(reloom.stream(model, rank=1)), wanted if rank else {})

    on_ranks(work, tmp_path)


def test_a_rank_that_gives_up_before_the_first_tensor_still_sends(tmp_path):
    model = build("qwen3", num_hidden_layers=2)
    wanted = {name: tensor.clone() for name, tensor in reloom.stream(model)}

    def failing(pairs):
        raise RuntimeError("The engine is not ready.")

    def work(rank):
        sharded(model)
        for quitter, give_up in product((0, 1), (lambda pairs: pairs.close(), failing, lambda pairs: None)):
            if rank == quitter:
                with suppress(RuntimeError):
                    give_up(reloom.stream(model, bucket_size="10kB"))
            else:
                assert_same_tensors(dict(reloom.stream(model, bucket_size="10kB")), wanted)

    on_ranks(work, tmp_path)


def test_each_rank_fills_its_own_shards(hf_folder, tmp_path):
    """The vocabulary is odd, so the shards are uneven. A forward pass leaves the root's parameters gathered."""
    model = loaded(source := hf_folder("llama-tied"))
    wanted = first_output(model)
    for parameter in model.parameters():
        parameter.data.mul_(0.5)

    def work(rank):
        before = first_output(sharded(model))
        with pytest.raises(reloom.ReloomError, match="rope_theta"):
            reloom.load_into(model, source, set={"rope_theta": 7.0} if rank else {})
        assert torch.equal(first_output(model), before)
        assert not reloom.load_into(model, source).left
        assert torch.equal(first_output(model), wanted)

    on_ranks(work, tmp_path)


@pytest.mark.parametrize(("backends", "kind"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_offloaded_parameters_are_sent_from_a_device_that_has_a_backend(backends, kind, monkeypatch):
    """After a bare init_process_group, get_backend answers `undefined`, and only the config tells."""
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    assert sending_device({"weight": torch.ones(1)}, World(0, 2)).type == kind
