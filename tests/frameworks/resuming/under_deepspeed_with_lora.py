"""Trains peft's LoRA under ZeRO, which saves it. The results are the logits of the next batch."""

import peft  # noqa: F401 (once, before the ranks fork)
import torch

from tests.frameworks.deepspeed.ranks import engine_for, run_ranks
from tests.frameworks.resuming import course

RANKS = 2


def take(start, save, stage, alone):
    zero = {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    engine = engine_for(course.with_lora(start, modules_to_save=["lm_head"]), zero_optimization=zero)
    for step in range(3):
        tokens = course.batch(step, engine.global_rank, RANKS)
        engine.backward(course.loss_of(engine(tokens).logits, tokens))
        engine.step()
    engine.save_checkpoint(save, exclude_frozen_parameters=alone)
    with torch.no_grad():
        return engine(course.batch(3)).logits.tolist()


if __name__ == "__main__":
    run_ranks(RANKS, course.take_stretches, take)
