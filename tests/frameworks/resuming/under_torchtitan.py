"""torchtitan 0.2's own models, optimizer and scheduler load each checkpoint, take a step, and save again."""

import torch

from tests.frameworks.resuming import course, titan_on_cpu

titan_on_cpu.stand_in()

from torchtitan.components.checkpoint import ModelWrapper  # noqa: E402
from torchtitan.components.lr_scheduler import LRSchedulersContainer  # noqa: E402
from torchtitan.components.optimizer import OptimizersContainer  # noqa: E402
from torchtitan.models import deepseek_v3, gpt_oss, llama3, qwen3  # noqa: E402
from torchtitan.models.moe import MoEArgs  # noqa: E402

MODELS = {
    "llama": (llama3.Transformer, llama3.TransformerModelArgs),
    "qwen3": (qwen3.Qwen3Model, qwen3.Qwen3ModelArgs),
    "deepseek_v3": (deepseek_v3.DeepSeekV3Model, deepseek_v3.DeepSeekV3ModelArgs),
    "gpt_oss": (gpt_oss.GptOssModel, gpt_oss.GptOssModelArgs),
}


def take(kind, settings, load, save):
    if "moe_args" in settings:
        settings["moe_args"] = MoEArgs(
            **settings["moe_args"], score_before_experts=False, use_grouped_mm=False
        )
    arguments = MODELS[kind][1](**settings)
    arguments.moe_impl = "standard"  # which its trainer takes from the job's config
    model = MODELS[kind][0](arguments).float() if kind == "gpt_oss" else MODELS[kind][0](arguments)

    def logits_of(tokens):
        return model(tokens, model.get_attention_masks(tokens, None)) if kind == "gpt_oss" else model(tokens)

    optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": 0.5})
    schedulers = LRSchedulersContainer(optimizers, lambda step: 1.0)
    return titan_on_cpu.load_step_and_save(ModelWrapper(model), optimizers, schedulers, logits_of, load, save)


if __name__ == "__main__":
    course.take_stretches(take)
