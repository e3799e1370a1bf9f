"""What test_live.py runs on Megatron's ranks."""

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import unwrap_model
from megatron.training import training
from megatron.training.checkpointing import save_checkpoint

import reloom
from reloom.publish import jobs, local

from .harness.forward import run_pipeline
from .harness.training import set_up


def filled(source, inputs):
    """The outputs; what every rank gets in small buckets; and what the last rank alone gets."""
    chunks, _, _ = set_up()
    reloom.load_into(chunks, source)
    everywhere = dict(reloom.stream(chunks, config=source, bucket_size="10kB"))
    last = torch.distributed.get_world_size() - 1
    narrowed = dict(reloom.stream(chunks, config=source, rank=last, dtype="bf16"))
    return run_pipeline(unwrap_model(chunks), inputs), everywhere, narrowed


def message_of(call):
    try:
        call()
    except reloom.ReloomError as refused:
        return str(refused)
    return None


def refusals(source, other):
    """Each rank's messages, from calls that go wrong on one rank alone, and then a stream that does not."""
    chunks, _, _ = set_up()
    rank = torch.distributed.get_rank()
    messages = {"filling": message_of(lambda: reloom.load_into(chunks, other if rank else source))}
    reloom.load_into(chunks, source)
    messages["tied"] = message_of(
        lambda: reloom.stream(chunks, config=source, set={"tie_word_embeddings": True})
    )
    messages["saving"] = message_of(lambda: reloom.convert(chunks, other, config=source))

    pairs = reloom.stream(chunks, config=source, bucket_size="10kB")
    messages["abandoned"] = len(list(pairs) if rank else [next(pairs)])
    del pairs

    weight = unwrap_model(chunks[0]).decoder.layers[0].mlp.linear_fc2.weight.data
    weight[0, 0] = 1e6 if rank else 0
    to_first = {"config": source, "rank": 0, "bucket_size": "10kB"}
    messages["overflow"] = message_of(lambda: list(reloom.stream(chunks, dtype="fp16", **to_first)))
    weight[0, 0] = torch.nan if rank else 0
    messages["nan"] = message_of(lambda: list(reloom.stream(chunks, quantize="fp8", **to_first)))

    def fail(*_):
        raise OSError("the disk is full")

    local._write_range.__code__ = fail.__code__ if rank else local._write_range.__code__
    local.plan_jobs.__defaults__ = (20_000,)
    messages["writing"] = message_of(lambda: reloom.convert(chunks, other.with_name("new"), config=source))
    return messages


def stepped(source, tokens, out):
    """What is streamed before and after an optimizer step. reloom and Megatron then save the model."""
    [model], optimizer, _ = set_up()
    reloom.load_into(model, source)
    optimizer.reload_model_params()
    before = dict(reloom.stream(model, config=source))
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    model(tokens, positions, None, labels=tokens.roll(-1, 1)).mean().backward()
    finalize_model_grads([model])
    optimizer.step()
    after = dict(reloom.stream(model, config=source))
    if model.ddp_config.overlap_param_gather:
        training.disable_forward_pre_hook([model])  # as Megatron's loop does before it saves
    save_checkpoint(1, [model], None, None, 0)
    return before, after, _bytes_written_by(lambda: reloom.convert(model, out, config=source, check=True))


def _bytes_written_by(call):
    local.plan_jobs.__defaults__ = (20_000,)  # so that a tiny model has many jobs
    written = []
    job_blocks = jobs.Job.blocks
    jobs.Job.blocks = lambda job, *more: written.append(job.size) or job_blocks(job, *more)
    call()
    return sum(written)


def quantised(source, out, method):
    chunks, _, _ = set_up()
    reloom.load_into(chunks, source)
    reloom.convert(chunks, out, config=source, quantize=method)
    pairs = reloom.stream(chunks, config=source, quantize=method, bucket_size="10kB")
    return dict(pairs)
