"""Three steps under Lightning, with FSDP2 or with DDP and an average. The losses are those of the next three."""

import os

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from tests.frameworks.resuming import course

RANKS = 2


class Run(lightning.LightningModule):
    def __init__(self, start, save):
        super().__init__()
        self.net = transformers.AutoModelForCausalLM.from_pretrained(start).train()
        self.save_in, self.losses = save, []

    def configure_model(self):
        if self.device_mesh is None:
            return
        for module in (*self.net.model.layers, self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), **course.ADAM)
        return [optimizer], [{"scheduler": course.schedule(optimizer), "interval": "step"}]

    def training_step(self, tokens):
        loss = course.loss_of(self.net(tokens).logits, tokens)
        self.losses.append(course.mean_over_ranks(loss))
        return loss

    def on_train_batch_end(self, *_):
        if self.global_step == 3:
            self.trainer.save_checkpoint(self.save_in)


def take(start, save, in_one_file=False):
    os.environ["LOCAL_RANK"] = os.environ["RANK"]  # so that Lightning starts no ranks of its own
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy=DDPStrategy() if in_one_file else ModelParallelStrategy(RANKS, tensor_parallel_size=1),
        callbacks=[WeightAveraging()] if in_one_file else [],
        plugins=[LightningEnvironment()],
        max_epochs=1,
        barebones=True,
    )
    rank = torch.distributed.get_rank()
    trainer.fit(run := Run(start, save), iter([course.batch(step, rank, RANKS) for step in range(6)]))
    return run.losses[3:]


if __name__ == "__main__":
    course.on_gloo_ranks(RANKS, course.take_stretches, take)
