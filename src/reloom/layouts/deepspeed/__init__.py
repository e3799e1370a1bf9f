"""DeepSpeed: its BERT with fused-kernel or torch layers, and any model that its engine saved."""

from functools import partial

from reloom.families import FAMILIES
from reloom.families.hf_names import fit_to_memory, hf_centred
from reloom.families.models.bert_kin import BERT_KIN
from reloom.layouts.base import Layout
from reloom.layouts.bert_config import read_given_config
from reloom.layouts.deepspeed import folders
from reloom.layouts.deepspeed.names import Layers
from reloom.layouts.options import PAD_VOCAB_MULTIPLE
from reloom.model.deferred import OnFirstUse

_read = OnFirstUse(f"{__name__}.reading:read")


def _bert(layers: Layers, summary: str) -> Layout:
    return Layout(
        name=f"deepspeed-{layers}",
        summary=summary,
        families=["bert", "roberta-prelayernorm", *BERT_KIN],
        recognise=partial(folders.recognise_bert, layers),
        read=partial(_read, layers=layers),
        write=partial(OnFirstUse(f"{__name__}.bert_writing:write"), layers),
        read_config=read_given_config,
        marks=folders.FILES,
        files=folders.FILES,
        saves=folders.saves,
        options=[PAD_VOCAB_MULTIPLE],
    )


DEEPSPEED_KERNEL = _bert("kernel", "DeepSpeed's BERT, with fused-kernel layers")
DEEPSPEED_TORCH = _bert("torch", "DeepSpeed's BERT, with torch layers")
DEEPSPEED_ZERO = Layout(
    name="deepspeed-zero",
    summary="DeepSpeed's ZeRO 1, 2 and 3 partitions",
    families=[*FAMILIES, "*"],
    recognise=folders.recognise_engine,
    read=_read,
    read_config=read_given_config,
    marks=folders.FILES,
    files=folders.FILES,
    saves=folders.saves,
)
DEEPSPEED_UNIVERSAL = Layout(
    name="deepspeed-universal",
    summary="DeepSpeed's Universal Checkpoint",
    families=list(FAMILIES),
    recognise=folders.recognise_universal,
    read=_read,
    write=OnFirstUse(f"{__name__}.universal_writing:write"),
    read_config=read_given_config,
    centred=lambda model, options: hf_centred(model),
    fit=fit_to_memory,
    resumes_from="masters",
    resumes_adapters=True,
    marks=[folders.UNIVERSAL_TRACKER],
    files=[folders.UNIVERSAL_TRACKER, "config.json"],
    saves=folders.saves,
)
