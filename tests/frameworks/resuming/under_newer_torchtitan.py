"""The same for torchtitan 0.3 and 0.4, whose models are their debug flavours with smaller layers."""

import os
import re
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.frameworks.resuming import course, titan_on_cpu

titan_on_cpu.stand_in()

from torchtitan.components.checkpointer.base import ModelWrapper  # noqa: E402
from torchtitan.models.common.moe import TokenChoiceTopKRouter  # noqa: E402
from torchtitan.models.common.nn_modules import RMSNorm  # noqa: E402

IS_0_3 = version("torchtitan").startswith("0.3")
OPTIMIZING = "torchtitan.components." + ("optimizer" if IS_0_3 else "optim")


def flavour(package, name, builder, layers):
    module = import_module(f"torchtitan.models.{package}" + ("" if IS_0_3 else ".flavors"))
    build = getattr(module, builder)

    def smaller(**given):
        if package == "deepseek_v3":
            length = "max_seq_len" if IS_0_3 else "max_context_length"
            given["rope"] = replace(given["rope"], scaling="none", rope_factor=1.0, **{length: 64})
            given |= {"router_score_func": "sigmoid", "router_route_norm": True} if IS_0_3 else {}
        return build(**given | layers)

    with patch.object(module, builder, smaller):
        if IS_0_3:
            return module.model_registry(name, attn_backend="flex").model
        parallelism = import_module("torchtitan.config.parallelism").ParallelismConfig()
        return module.build_model_config(name, parallelism=parallelism, seq_len=64, attn_backend="flex")


def take(package, name, builder, layers, load, save, muon=None):
    config = flavour(package, name, builder, layers)
    for _, norm, *_ in config.traverse(RMSNorm.Config):
        norm.eps = 1e-6
    for _, router, *_ in () if IS_0_3 else config.traverse(TokenChoiceTopKRouter.Config):
        router.aux_loss = None
    model = config.build()
    model.init_states()

    def logits_of(tokens):
        positions = torch.arange(course.LENGTH).expand_as(tokens)
        if IS_0_3:
            return model(tokens, positions, model.get_attention_masks(positions))
        packed = positions.flatten()
        return model(tokens.flatten(), packed, model._get_attention_metadata(packed)).view(*tokens.shape, -1)

    own = import_module(f"{OPTIMIZING}.optimizer")
    # Its scheduler takes the peak from here, and not from the checkpoint.
    if IS_0_3:
        optimizers = own.default_adamw(course.ADAM["lr"]).build(model_parts=[model])
    elif muon:
        optimizers = with_muon(model, own, muon)
    else:
        optimizers = own.OptimizersContainer.Config(
            optimizers=[own.AdamW.Config(pattern=".*", lr=course.ADAM["lr"])]
        )
        optimizers = optimizers.build(model_parts=[model])
    schedulers = import_module(f"{OPTIMIZING}.lr_scheduler").LRSchedulersContainer(optimizers, lambda _: 1.0)
    average = None
    if muon:
        average = import_module(f"{OPTIMIZING}.ema").EMA.Config(decays=[0.75]).build(model_parts=[model])
    return titan_on_cpu.load_step_and_save(
        ModelWrapper(model), optimizers, schedulers, logits_of, load, save, average
    )


def with_muon(model, own, pattern):
    """Its Muon takes only DTensors. It orthogonalises in float32 here, as `course.Float32Muon` does."""
    from torchtitan.distributed import flex_shard

    flex_shard.dist_muon.torch = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float32})
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,), mesh_dim_names=("dp",)))
    layout = flex_shard.ComputeLayout({"dp": flex_shard.Owned()}, compute_dtype=torch.float32)
    muon = own.DistMuon.Config(
        pattern=pattern,
        compute_sharding_by_fqn={
            name: layout for name, _ in model.named_parameters() if re.search(pattern, name)
        },
        bucket_configs=[flex_shard.BucketConfig(patterns=("*",))],
        lr=course.MUON["lr"],
    )
    adams = [own.AdamW.Config(pattern=each, lr=course.ADAM["lr"]) for each in ("norm", ".*")]
    return own.OptimizersContainer.Config(optimizers=[muon, *adams]).build(model_parts=[model])


if __name__ == "__main__":
    course.take_stretches(take)
