"""Takes stretches of the course under DeepSpeed, which loads a Universal Checkpoint and saves ZeRO's partitions."""

import os
import sys

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Its Muon would ask for a compiler.

import torch
import transformers.models.llama.modeling_llama

from tests.frameworks.deepspeed.ranks import run_ranks
from tests.frameworks.resuming import course

import deepspeed  # isort: skip
from deepspeed.runtime.zero.muon import original_muon  # isort: skip


def take(load, has_state, start, stop, save, stage=3, plan=None, offload=False, frozen_from=None):
    plan, ranks = course.Plan(**plan or {}), int(sys.argv[2])
    if frozen_from:  # Its loader restores none of those.
        model = transformers.AutoModelForCausalLM.from_pretrained(frozen_from).train()
    else:
        model = course.with_lora(plan.lora_on) if plan.lora_on else course.untrained(load)
    model = course.planned(model, plan)
    groups = course.groups_of(model, plan)
    zero = {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    config = {
        "train_micro_batch_size_per_gpu": course.BATCH // ranks,
        "gradient_clipping": 0.0,
        "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": plan.bf16},
        "checkpoint": {"load_universal": True},
    }
    if plan.muon:
        original_muon.ns_compute_dtype = lambda method: torch.float32
        config["optimizer"] = {"type": "Muon", "params": course.ADAM | {"torch_adam": True}}
        config["zero_optimization"]["reduce_scatter"] = False
        given = {"model_parameters": groups}
    else:
        given = {"optimizer": torch.optim.AdamW(groups, **course.ADAM, fused=stage == 3)}
    engine, _, _, scheduler = deepspeed.initialize(
        model=model, lr_scheduler=course.schedule, config=config, **given
    )
    if has_state or not plan.lora_on:
        engine.load_checkpoint(load, load_module_only=not has_state)
    for _ in range(0 if has_state else start):
        scheduler.step()
    losses = []
    for step in range(start, stop):
        tokens = course.batch(step, engine.global_rank, ranks)
        loss = course.loss_of(course.logits_of(engine, tokens, model.config), tokens)
        engine.backward(loss)
        engine.step()
        losses.append(course.mean_over_ranks(loss))
    if save:
        engine.save_checkpoint(save)
    return losses


def restored(load, settings):
    """The rates of the next steps under the printed config, and the state of the loss scaler."""
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}, **settings}
    config |= {"checkpoint": {"load_universal": True}}
    model = course.untrained(load)
    engine = deepspeed.initialize(model=model, optimizer=course.adamw(model), config=config)[0]
    engine.load_checkpoint(load)
    scaler, rates = engine.optimizer.loss_scaler, []
    scales = [scaler.update_scale(False) or scaler.loss_scale for _ in range(3)]
    for _ in range(course.STEPS // 2):
        rates.append(engine.get_lr()[0])
        engine.lr_scheduler.step()
    return rates, scales


def either(**order):
    return restored(**order) if "settings" in order else take(**order)


if __name__ == "__main__":
    run_ranks(int(sys.argv[2]), course.take_stretches, either)
