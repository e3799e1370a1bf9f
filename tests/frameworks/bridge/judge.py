"""Has the real Megatron-Bridge write a checkpoint, or asks it what one computes."""

from pathlib import Path

import torch

from tests.frameworks.environments import ENVIRONMENTS
from tests.frameworks.megatron.workers import KERNELS, TRANSFORMER_ENGINE, MegatronError, Worker

__all__ = ["MegatronError", "bridge_calls", "bridge_imports", "bridge_outputs"]

NEWEST = "0.8.0"
OLDER = "0.6.2"  # the last that has Gemma, Gemma 2, DeepSeek-V2 and Nemotron-4
_JOBS = f"{__package__}.harness.jobs"


def bridge_imports(hf_folder: Path, out: Path, *, release=NEWEST, **options) -> None:
    """`AutoBridge.import_ckpt`, which needs a tokenizer in `hf_folder` and keeps the config's dtype."""
    _worker(release).call(
        f"{_JOBS}:import_model", 1, source=hf_folder.resolve(), out=out.resolve(), **options
    )


def bridge_outputs(
    checkpoint: Path,
    inputs: dict[str, torch.Tensor],
    *,
    tp=1,
    ep=1,
    hf_config: Path | None = None,
    lenient=False,
    release=NEWEST,
    **overrides,
) -> dict[str, torch.Tensor]:
    """The float32 `logits` (and `mtp_logits`) of a torch_dist checkpoint, over the vocabulary as Bridge pads it.

    The model is the one that the checkpoint's run_config.yaml describes or, given the folder `hf_config`,
    the one that Bridge makes of that config.json. `overrides` are set on its configuration.
    Beside `input_ids`, `inputs` may have what a vision model takes, such as `pixel_values`.

    Bridge lets missing and unexpected weights pass. They are an error here, unless `lenient`.
    """
    sizes = {
        "tensor_model_parallel_size": tp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": 1,
    }
    return _worker(release).call(
        f"{_JOBS}:outputs",
        max(tp, ep),
        checkpoint=checkpoint.resolve(),
        hf_config=hf_config and hf_config.resolve(),
        inputs=dict(inputs),
        lenient=lenient,
        overrides=sizes | overrides,
    )[-1]


def bridge_calls(function: str, world_size: int, *, release=NEWEST, **arguments) -> list:
    """What `module:name` returns on each rank. It is imported in Bridge's environment."""
    return _worker(release).call(function, world_size, **arguments)


def _worker(release):
    return Worker(
        "bridge", _JOBS, (ENVIRONMENTS / "bridge" / "releases" / release, KERNELS, TRANSFORMER_ENGINE)
    )
