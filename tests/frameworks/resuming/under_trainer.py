"""Takes stretches of the course under transformers' Trainer, through `resume_from_checkpoint`."""

import shutil
import tempfile

import torch
import transformers

from tests.frameworks.resuming import course


class Trainer(transformers.Trainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, **_):
        loss = course.loss_of(course.logits_of(model, inputs["input_ids"]), inputs["input_ids"])
        self.losses.append(loss.item())
        return loss


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == self.step


def take(load, has_state, start, stop, save, plan=None):
    plan = course.Plan(**plan or {})
    skipped = 0 if has_state else start  # with its state, Trainer skips them by itself
    steps, adam = range(skipped, course.STEPS), course.ADAM
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            max_steps=len(steps),
            per_device_train_batch_size=course.BATCH,
            learning_rate=adam["lr"] * len(steps) / course.STEPS,
            adam_beta1=adam["betas"][0],
            adam_beta2=adam["betas"][1],
            adam_epsilon=adam["eps"],
            weight_decay=adam["weight_decay"],
            max_grad_norm=0.0,
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        if plan.lora_on:
            model = course.with_lora(plan.lora_on)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(load, experts_implementation="eager")
        course.planned(model, plan)
        own = course.optimizers_for(model, plan)[0] if plan.embedding_lr else None
        rows = [{"input_ids": tokens} for step in steps for tokens in course.batch(step)]
        trainer = Trainer(
            model, arguments, train_dataset=rows, callbacks=[Stop(stop - skipped)], optimizers=(own, None)
        )
        trainer.losses = []
        trainer.train(resume_from_checkpoint=load if has_state else None)
        if save:
            shutil.move(f"{output}/checkpoint-{stop - skipped}", save)
    return trainer.losses


if __name__ == "__main__":
    torch.set_num_threads(1)
    course.take_stretches(take)
