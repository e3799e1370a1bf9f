"""Takes stretches of the course under DeepSpeed, which loads a Universal Checkpoint and saves ZeRO's partitions."""

import sys

import transformers.models.llama.modeling_llama  # noqa: F401 (once, before the ranks fork)

from tests.frameworks.deepspeed.ranks import run_ranks
from tests.frameworks.resuming import course

import deepspeed  # isort: skip


def take(load, has_state, start, stop, save, stage=3):
    model, ranks = course.untrained(load), int(sys.argv[2])
    scheduler = course.schedule(optimizer := course.adamw(model, fused=stage == 3))
    config = {
        "train_micro_batch_size_per_gpu": course.BATCH // ranks,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000},
        "checkpoint": {"load_universal": True},
    }
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    engine.load_checkpoint(load, load_module_only=not has_state)
    for _ in range(0 if has_state else start):
        scheduler.step()
    losses = []
    for step in range(start, stop):
        tokens = course.batch(step, engine.global_rank, ranks)
        loss = course.loss_of(engine(tokens).logits, tokens)
        engine.backward(loss)
        engine.step()
        losses.append(course.mean_over_ranks(loss))
    if save:
        engine.save_checkpoint(save)
    return losses


if __name__ == "__main__":
    run_ranks(int(sys.argv[2]), course.take_stretches, take)
