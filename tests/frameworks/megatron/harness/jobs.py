"""What the judge asks of a release that has `megatron.training`. Each function runs on every rank."""

import dataclasses
import pkgutil

import torch
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import save_checkpoint

from . import sparse_attention  # noqa: F401
from .checkpoints import Audit, holds_bert, iteration_folder
from .forward import run_pipeline
from .training import configure, set_up, start
from .weights import randomise

WEIGHTS_ONLY = ["--skip-train", "--no-load-optim", "--no-load-rng", "--no-save-optim"]


def outputs(checkpoint, flags, inputs, lenient):
    folder, audit = iteration_folder(checkpoint), Audit()
    start([*_batch_flags(inputs), *flags, *WEIGHTS_ONLY, "--load", str(checkpoint)], bert=holds_bert(folder))
    chunks, _, _ = set_up() if lenient else set_up(audit.watch)
    if not lenient:
        audit.check(folder)
    return run_pipeline(unwrap_model(chunks), inputs)


def save(flags, inputs, seed, bert):
    start([*_batch_flags(inputs), "--save-interval", "1", *flags, *WEIGHTS_ONLY], bert=bert)
    chunks, _, _ = set_up()
    for chunk in unwrap_model(chunks):
        randomise(chunk, seed)
    save_checkpoint(1, chunks, None, None, 0)
    chunks = unwrap_model(chunks)
    return run_pipeline(chunks, inputs) if chunks[0].config.params_dtype == torch.float32 else None


def call(function, flags, arguments, bert):
    start(flags, bert=bert)
    return pkgutil.resolve_name(function)(**arguments)


def settings(checkpoint, flags, inputs):
    """The plain values that the flags give to the model's config and to its transformer's."""
    bert = holds_bert(iteration_folder(checkpoint))
    model = configure([*_batch_flags(inputs), *flags, *WEIGHTS_ONLY], bert=bert).model
    transformer = model.transformer
    values = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)} | vars(
        transformer
    )
    plain = {name: v for name, v in values.items() if isinstance(v, int | float | str | list | tuple | None)}
    layout = transformer.pipeline_model_parallel_layout
    return plain | {
        "activation": f"{transformer.activation_func.__module__}:{transformer.activation_func.__name__}",
        "pipeline_model_parallel_layout": layout and layout.input_data,
    }


def _batch_flags(inputs):
    batch, length = inputs["input_ids"].shape
    return ["--micro-batch-size", str(batch), "--seq-length", str(length)]
