"""Trains peft's LoRA under FSDP, and has verl or torch save it. The results are the logits of the next batch."""

from functools import partial
from pathlib import Path

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.frameworks.resuming import course
from tests.frameworks.resuming.under_fsdp import step_once
from tests.frameworks.resuming.under_savers import LINE, by_torch, by_verl, main, mesh_of, verls_fsdp2


def verls_fsdp1(model):
    from verl.utils.fsdp_utils import get_fsdp_wrap_policy

    policy = get_fsdp_wrap_policy(model, is_lora=True)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), device_mesh=mesh_of(LINE)
    )


WRAPPERS = {
    "verl": (partial(verls_fsdp2, sizes=LINE), by_verl),
    "verl-alone": (partial(verls_fsdp2, sizes=LINE), partial(by_verl, save_lora_only=True)),
    "verl-fsdp1": (verls_fsdp1, by_verl),
    "dcp": (partial(verls_fsdp2, sizes=LINE), by_torch),
}


def take(wrapper, start, save):
    wrap, saver = WRAPPERS[wrapper]
    model = wrap(course.with_lora(start))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    scheduler = course.schedule(optimizer := torch.optim.AdamW(trained, **course.ADAM))
    for step in range(3):
        step_once(model, optimizer, scheduler, step)
    saver(model, optimizer, scheduler, Path(save))
    with torch.no_grad():
        return model(course.batch(3)).logits.tolist()


if __name__ == "__main__":
    main(take)
