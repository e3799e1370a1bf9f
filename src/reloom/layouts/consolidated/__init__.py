"""Meta's and Mistral's own files: params.json, with `consolidated.NN.pth` or `consolidated.safetensors`."""

from reloom.layouts.base import Layout
from reloom.layouts.consolidated.folders import FILES, PARAMS, companion_folders, recognise
from reloom.layouts.consolidated.reading import read
from reloom.layouts.consolidated.writing import LOADERS, MODEL_TYPES, write
from reloom.layouts.options import MAX_SHARD_SIZE, choice, count

CONSOLIDATED = Layout(
    name="consolidated",
    summary="Meta's and Mistral's own files, with params.json",
    families=MODEL_TYPES,
    recognise=recognise,
    read=read,
    write=write,
    options=[
        MAX_SHARD_SIZE,
        count("tp", "Tensor-parallel size."),
        choice("for_", LOADERS, "Whose code will load consolidated files: llama3, llama2 or mistral."),
    ],
    marks=[PARAMS],
    files=FILES,
    companion_folders=companion_folders,
)
