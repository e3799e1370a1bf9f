"""Meta's and Mistral's own files: params.json, with `consolidated.NN.pth` or `consolidated.safetensors`."""

from reloom.layouts.base import Layout
from reloom.layouts.consolidated.folders import FILES, PARAMS, companion_folders, recognise
from reloom.layouts.options import MAX_SHARD_SIZE, choice, count
from reloom.model.deferred import OnFirstUse

MODEL_TYPES = ("llama", "mistral", "mixtral", "ministral3", "mistral3")
_LOADERS = ("llama3", "llama2", "mistral")

CONSOLIDATED = Layout(
    name="consolidated",
    summary="Meta's and Mistral's own files, with params.json",
    families=MODEL_TYPES,
    recognise=recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    options=[
        MAX_SHARD_SIZE,
        count("tp", "Tensor-parallel size."),
        choice("for_", _LOADERS, "Whose code will load consolidated files: llama3, llama2 or mistral."),
    ],
    marks=[PARAMS],
    files=FILES,
    companion_folders=companion_folders,
)
