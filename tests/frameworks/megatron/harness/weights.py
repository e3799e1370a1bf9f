"""Fills a model with random weights, the same whatever its sharding."""

import zlib

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import (
    ShardedTensor,
    ShardedTensorFactory,
    apply_factories,
    apply_factory_merges,
)


def sharded_state(chunk, **metadata):
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return chunk.sharded_state_dict(metadata=metadata | {"dp_cp_group": replicas})


def randomise(chunk, seed):
    """Every rank draws each whole tensor, and keeps the part that Megatron says is its own."""
    shards = sharded_state(chunk)
    shards = {name: s for name, s in shards.items() if isinstance(s, ShardedTensor | ShardedTensorFactory)}
    factories = {name: s for name, s in shards.items() if isinstance(s, ShardedTensorFactory)}
    apply_factories(shards)
    parts = dict_list_map_outplace(lambda shard: _part(shard, chunk.config, seed), shards)
    left = chunk.load_state_dict(apply_factory_merges(parts, factories), strict=False).missing_keys
    assert all("_extra_state" in name for name in left), f"not in the sharded state dict: {left}"


def _part(shard, config, seed):
    whole = _whole(shard, config, torch.Generator().manual_seed(seed + zlib.crc32(shard.key.encode())))
    sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    where = tuple(slice(start, start + size) for start, size in zip(shard.global_offset, sizes, strict=True))
    return whole[where].reshape(shard.local_shape).to(shard.dtype)


def _whole(shard, config, generator):
    shape = shard.global_shape
    if not shard.dtype.is_floating_point:  # a table of different experts for each token
        return torch.rand(*shape[:-1], config.num_moe_experts, generator=generator).argsort()[
            ..., : shape[-1]
        ]
    noise = torch.randn(shape, generator=generator)
    if len(shard.local_shape) > 1:
        return noise * shape[-1] ** -0.5
    is_gain = (
        "norm" in shard.key and shard.key.endswith("weight") and not config.layernorm_zero_centered_gamma
    )
    return noise * 0.3 + is_gain
