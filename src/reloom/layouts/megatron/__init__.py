"""Megatron-Core: its torch_dist checkpoints and its per-rank files."""

from reloom.families import FAMILIES
from reloom.layouts.base import Layout
from reloom.layouts.megatron.formats import folders
from reloom.layouts.megatron.options import GLOBAL_BATCH_SIZE, OPTIONS
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.model.deferred import OnFirstUse

# Megatron has a GPT, a T5, and a BERT whose embedding is not normed. What it cannot compute is refused by setting,
# as every model of these families is.
_NORMED_EMBEDDING = ("bert", "roberta-prelayernorm", "ernie")
_REFUSED = ("granite", "olmo2", "olmo3", "flex_olmo")
_FAMILIES = tuple(name for name in FAMILIES if name not in (*_NORMED_EMBEDDING, *_REFUSED))

MEGATRON = Layout(
    name="megatron",
    summary="Megatron-Core's torch_dist",
    families=_FAMILIES,
    recognise=folders.recognise_dist,
    read=OnFirstUse(f"{__name__}.formats.dist_reading:read"),
    write=OnFirstUse(f"{__name__}.formats.dist_writing:write"),
    centred=OnFirstUse(f"{__name__}.writing:centred_norms"),
    resumes_from="masters",
    options=[MAX_SHARD_SIZE, *OPTIONS, GLOBAL_BATCH_SIZE],
    marks=[folders.TRACKER],
    files=[folders.TRACKER],
    saves=folders.saves,
    companion_folders=folders.tokenizer_folders,
    borrows_tower=True,
)

MEGATRON_LEGACY = Layout(
    name="megatron-legacy",
    summary="Megatron's per-rank mp_rank_* files",
    families=_FAMILIES,
    recognise=folders.recognise_ranks,
    read=OnFirstUse(f"{__name__}.formats.rank_reading:read"),
    write=OnFirstUse(f"{__name__}.formats.rank_writing:write"),
    centred=OnFirstUse(f"{__name__}.writing:centred_norms"),
    options=OPTIONS,
    marks=[folders.TRACKER],
    files=[folders.TRACKER],
    saves=folders.saves,
    companion_folders=folders.tokenizer_folders,
    borrows_tower=True,
)
