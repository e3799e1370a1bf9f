"""Converts a 4 GB FSDP checkpoint, with and without its optimizer: `python -m benchmarks.dcp [REPEATS]`.

It takes 12 GB of tmpfs.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.measure import convert, copy, gigabytes, heading, measure, row, scratch
from benchmarks.synthetic import hf_shapes
from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.layouts.optimizers.adam import group_record
from reloom.model.training import MOMENTS, Group
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.stored import from_array
from tests.files import write_files

RANKS = 8
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 1536,
    "intermediate_size": 4096,
    "num_attention_heads": 12,
}


def write_fsdp(folder: Path, layers: int, with_state: bool) -> None:
    """Each tensor is cut into a chunk of rows for each rank, as FSDP2 saves it."""
    config = LLAMA | {"num_hidden_layers": layers}
    shapes = hf_shapes(config, FLOAT32)
    noise = from_array(np.random.default_rng(0).random(max(t.size for t in shapes.values()), np.float32))
    tensors, objects = {}, {}
    for name, blank in shapes.items():
        parts = noise.narrow(0, 0, blank.size).reshape(blank.shape).chunk(RANKS)
        rest = (0,) * (len(blank.shape) - 1)
        chunked = Chunked(blank.shape, [((n * part.shape[0], *rest), part) for n, part in enumerate(parts)])
        tensors[f"model.{name}"] = chunked
        if with_state:
            tensors |= {f"optim.state.{name}.{kind}": chunked for kind in MOMENTS}
            tensors[f"optim.state.{name}.step"] = Chunked((), [((), from_array(np.array(9, np.float32)))])
    if with_state:
        group = Group(members=(), lr=1e-4, peak_lr=1e-4, betas=(0.9, 0.95), eps=1e-8, weight_decay=0.0)
        record = group_record(group) | {"params": list(shapes)}
        objects = {f"optim.param_groups.0.{key}": value for key, value in record.items()}
    folder.mkdir()
    write_files(folder, dcp_files("", tensors, objects, 500_000_000), 64 << 20)
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    repeats = int(sys.argv[1]) if sys.argv[1:] else 3
    for layers, flags in ((32, []), (8, ["--optimizer"])):
        with scratch() as folder:
            source, output = folder / "fsdp", folder / "out"
            write_fsdp(source, layers, bool(flags))
            heading(f"{RANKS} ranks, {gigabytes(source):.1f} GB")
            row("`cp -r`", copying := copy(source), copying)
            for layout in ("hf", "megatron") if flags else ("hf",):
                cost = convert(source, output, "--to", layout, *flags, repeats=repeats)
                row(f"`{' '.join(['--to', layout, *flags])}`", cost, copying)
            shutil.rmtree(output)
            if not flags:
                peer = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
                row("`dcp_to_torch_save`", measure([*peer, source, folder / "one.pt"], repeats=1), copying)


if __name__ == "__main__":
    main()
