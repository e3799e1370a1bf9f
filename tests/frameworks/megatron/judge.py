"""Asks the real megatron-core what a checkpoint computes, or has it save one.

Flags go to Megatron-LM's own parser. Transformer Engine, in plain torch, counts as installed unless the flags
say `--transformer-impl local`; the keyword `engine` overrides that.
"""

import argparse
import math
from pathlib import Path

import torch

from tests.frameworks.environments import ENVIRONMENTS
from tests.frameworks.megatron.workers import KERNELS, TRANSFORMER_ENGINE, MegatronError, Worker

__all__ = ["MegatronError", "megatron_calls", "megatron_fields", "megatron_outputs", "megatron_saves"]

NEWEST, OLDER = "0.21.0", "0.16.1"
_HARNESS = f"{__package__}.harness"
_HALF_PRECISION = ("--bf16", "--fp16")

Tensors = dict[str, torch.Tensor]


def megatron_outputs(
    checkpoint: Path, flags: list[str], inputs: Tensors, *, release=NEWEST, lenient=False, engine=None
) -> Tensors:
    """The outputs of the model that `flags` describe, loaded from `checkpoint` and run in float32.

    `inputs` has `input_ids`, and may have `attention_mask` and `token_type_ids`. GPT answers with `logits`
    (and `mtp_logits`, `mtp_logits_2`, ...), BERT with `prediction_logits` and `seq_relationship_logits`.
    Logits cover the padded vocabulary.

    Megatron lets missing and unexpected weights pass. They are an error here, unless `lenient`.
    """
    flags = [flag for flag in flags if flag not in _HALF_PRECISION]
    call = {"checkpoint": checkpoint.resolve(), "flags": flags, "inputs": dict(inputs)}
    if release == NEWEST:
        return _on_ranks(f"{_HARNESS}.jobs:outputs", engine, lenient=lenient, **call)[-1]
    # That wheel has no parser, so the newest one says what the flags mean.
    settings = _on_ranks(f"{_HARNESS}.jobs:settings", engine, **call)[0]
    older = _worker(release, flags, engine)
    return older.call(
        f"{_HARNESS}.older:outputs", _world_size(flags), settings=settings, lenient=lenient, **call
    )[-1]


def megatron_saves(
    folder: Path, flags: list[str], inputs: Tensors, *, seed=0, bert=False, engine=None
) -> Tensors:
    """Has Megatron save a model with random weights in `folder`, and returns its float32 outputs.

    The weights depend on `seed` and on their torch_dist keys, and not on the sharding or the format.
    """
    saving = [*flags, "--save", str(folder.resolve())]
    call = {"flags": saving, "inputs": dict(inputs), "seed": seed, "bert": bert}
    outputs = _on_ranks(f"{_HARNESS}.jobs:save", engine, **call)[-1]
    return outputs or megatron_outputs(folder, flags, inputs, engine=engine)


def megatron_calls(
    function: str, flags: list[str], *, world_size=None, engine=None, bert=False, beside=(), **arguments
) -> list:
    """What `module:name` returns on each rank, given `arguments`, after `initialize_megatron` with `flags`.

    The module is imported in Megatron's environment, where `harness.training.set_up` gives it the model and
    the optimizer. Results are tensors and plain values. Ranks beyond what the flags need are data-parallel.
    `beside` lists folders of further packages.
    """
    call = {"function": function, "flags": flags, "arguments": arguments, "bert": bert}
    return _worker(NEWEST, flags, engine, beside).call(
        f"{_HARNESS}.jobs:call", world_size or _world_size(flags), **call
    )


def megatron_fields() -> dict[str, dict]:
    """By the name of each config class, its fields' defaults; under `parser`, each flag of Megatron-LM."""
    return _worker(NEWEST, [], None).call(f"{_HARNESS}.fields:fields", 1)[0]


def _on_ranks(function, engine, flags, **arguments):
    return _worker(NEWEST, flags, engine).call(function, _world_size(flags), flags=flags, **arguments)


def _worker(release, flags, engine, beside=()):
    if engine is None:
        engine = _peek(flags).transformer_impl != "local"
    path = (
        ENVIRONMENTS / "megatron" / "releases" / release,
        KERNELS,
        *[TRANSFORMER_ENGINE] * engine,
        *beside,
    )
    return Worker("megatron", f"{_HARNESS}.{'jobs' if release == NEWEST else 'older'}", path)


def _world_size(flags):
    sizes = _peek(flags)
    experts = (sizes.etp or sizes.tp) * sizes.ep
    return math.lcm(sizes.tp, experts) * sizes.pp


def _peek(flags):
    """The flags that a launcher must know."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--transformer-impl")
    parser.add_argument("--tensor-model-parallel-size", dest="tp", type=int, default=1)
    parser.add_argument("--pipeline-model-parallel-size", dest="pp", type=int, default=1)
    parser.add_argument("--expert-model-parallel-size", dest="ep", type=int, default=1)
    parser.add_argument("--expert-tensor-parallel-size", dest="etp", type=int)
    return parser.parse_known_args(flags)[0]
