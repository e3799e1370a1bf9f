"""A transformers model under the real FSDP2, on two ranks."""

import reloom
from tests.files import assert_same_tensors
from tests.live.ranks import on_ranks, sharded
from tests.models import build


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
