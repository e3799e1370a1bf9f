"""Hugging Face: config.json, and safetensors or torch files, single or sharded."""

from reloom.families import FAMILIES
from reloom.families.hf_names import fit_to_transformers, hf_centred
from reloom.layouts.base import Layout
from reloom.layouts.hf.folders import FILES, saves
from reloom.layouts.hf.reading import read, recognise
from reloom.layouts.hf.writing import write
from reloom.layouts.options import MAX_SHARD_SIZE, Option, choice
from reloom.quant import RECIPES

QUANTIZE = choice("quantize", tuple(RECIPES), f"Write {', '.join(RECIPES)}.")
LIKE = Option(
    "like",
    "PATH|HUB_ID",
    "Quantise the tensors that this model does, in its scheme.",
    lambda flag, path: path,
)

HF = Layout(
    name="hf",
    summary="Hugging Face; written as safetensors",
    families=[*FAMILIES, "*"],
    recognise=recognise,
    read=read,
    write=write,
    centred=lambda model, options: hf_centred(model),
    fit=fit_to_transformers,
    resumes_from="weights",
    options=[MAX_SHARD_SIZE, QUANTIZE, LIKE],
    marks=["config.json"],
    files=FILES,
    saves=saves,
)
