"""Meta's own model on fairscale's ranks. It saves a random model or loads a folder, and keeps the logits."""

import json
import sys
from pathlib import Path

import torch
from fairscale.nn.model_parallel import initialize, layers
from llama_models.checkpoint import maybe_reshard_state_dict
from llama_models.llama3 import model as llama
from llama_models.llama3.args import ModelArgs


def on_rank(rank, job):
    folder = Path(job["folder"])
    torch.distributed.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=job["ranks"])
    initialize.initialize_model_parallel(job["ranks"])
    params = json.loads((folder / "params.json").read_text()) | job.get("in_code", {})
    if job.get("is_llama2"):  # Its code is not on PyPI. It differs in this class, and in the rope's base.
        llama.VocabParallelEmbedding = layers.ParallelEmbedding
        params = {"rope_theta": 10000.0} | params
    args = ModelArgs(max_seq_len=len(job["tokens"]), max_batch_size=1, **params)
    model = llama.Transformer(args)
    if job.get("saves"):
        shared, own = (torch.Generator().manual_seed(seed) for seed in (0, 1 + rank))
        for tensor in model.state_dict().values():
            is_norm = tensor.ndim == 1
            tensor.copy_(torch.randn(tensor.shape, generator=shared if is_norm else own) * 0.2 + is_norm)
        if job.get("is_tied"):
            model.output.weight.data.copy_(model.tok_embeddings.weight)
        torch.save(model.state_dict(), folder / f"consolidated.{rank:02d}.pth")
    else:
        model.load_state_dict(maybe_reshard_state_dict(sorted(folder.glob("*.pth")), args.n_kv_heads))
        torch.set_default_dtype(torch.float32)
    logits = model(torch.tensor([job["tokens"]]), 0)[0]
    if rank == 0:
        torch.save(logits, f"{folder}.logits")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


for each in json.loads(sys.argv[1]):
    torch.multiprocessing.start_processes(on_rank, (each,), each["ranks"], start_method="fork")
