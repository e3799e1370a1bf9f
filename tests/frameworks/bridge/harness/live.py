"""What test_live.py runs on Bridge's ranks."""

import torch
from megatron.bridge.peft.dora import DoRA
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import checkpointing, model_load_save
from megatron.core.utils import unwrap_model

import reloom
from tests.frameworks.bridge.harness import families, jobs
from tests.frameworks.megatron.harness.forward import run_pipeline


def refilled(source, own=None, **arguments):
    """The outputs of the model that Bridge builds, with reloom in the place of its loader; and what it streams."""
    streamed = {}

    def load(path, chunks, **options):
        reloom.load_into(chunks, source)
        streamed.update(reloom.stream(chunks, config=source, set=own, bucket_size="20kB"))

    checkpointing._load_model_weights_from_checkpoint = load
    return (jobs if "hf_config" in arguments else families).outputs(**arguments), streamed


def _built(checkpoint, sizes):
    jobs._create_groups(**{name: size for name, size in sizes.items() if name.endswith("_parallel_size")})
    checkpointing._load_model_weights_from_checkpoint = lambda *_, **__: None
    overrides = jobs.IN_FLOAT32 | jobs.UNFUSED | sizes
    return model_load_save.load_megatron_model(str(jobs.iteration_folder(checkpoint)), mp_overrides=overrides)


@torch.no_grad()
def adapted(checkpoint, source, inputs, sizes, lora, out):
    """The outputs of Bridge's LoRA with random factors, and what is streamed with it and once it is turned off."""
    method = LoRA(dim=4, alpha=6, **lora)
    chunks = method(_built(checkpoint, sizes))
    left = reloom.load_into(chunks, source).left
    [model] = unwrap_model(chunks)
    for name in left:
        own = model.get_parameter(name)
        # Ranks that hold the same part of a factor must have the same values.
        is_cut = getattr(own, "tensor_model_parallel", False) and ".experts." not in name
        seed = sum(name.encode()) + torch.distributed.get_rank() * (is_cut or ".experts." in name)
        own.copy_(torch.randn(own.shape, generator=torch.Generator().manual_seed(seed)) / 8)
    outputs, merged = run_pipeline([model], inputs), dict(reloom.stream(chunks, config=source))
    reloom.convert(chunks, out, config=source)
    method.disable_adapter_layers(chunks)
    return outputs, merged, dict(reloom.stream(chunks, config=source))


def refusal(checkpoint, source, dora):
    chunks = (DoRA if dora else LoRA)(dim=4)(_built(checkpoint, {}))
    try:
        reloom.stream(chunks, config=source)
    except reloom.ReloomError as refused:
        return str(refused)
    return None
