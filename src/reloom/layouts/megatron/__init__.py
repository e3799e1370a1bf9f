"""Megatron-Core: its torch_dist checkpoints and its per-rank files."""

from reloom.families import FAMILIES
from reloom.layouts.base import Layout
from reloom.layouts.megatron.formats import dist_reading, dist_writing, folders, rank_reading, rank_writing
from reloom.layouts.megatron.optimizer.writing import GLOBAL_BATCH_SIZE
from reloom.layouts.megatron.options import OPTIONS
from reloom.layouts.megatron.writing import centred_norms
from reloom.layouts.options import MAX_SHARD_SIZE

# Megatron has a GPT, a T5, and a BERT whose embedding is not normed. What it cannot compute is refused by setting,
# as every model of these families is.
_REFUSED = ("granite", "olmo2", "olmo3", "flex_olmo")
_FAMILIES = tuple(
    name
    for name, family in FAMILIES.items()
    if name not in _REFUSED and not (family.fixed["kind"] == "encoder" and family.fixed.get("embedding_norm"))
)

MEGATRON = Layout(
    name="megatron",
    summary="Megatron-Core's torch_dist",
    families=_FAMILIES,
    recognise=folders.recognise_dist,
    read=dist_reading.read,
    write=dist_writing.write,
    centred=centred_norms,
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
    read=rank_reading.read,
    write=rank_writing.write,
    centred=centred_norms,
    options=OPTIONS,
    marks=[folders.TRACKER],
    files=[folders.TRACKER],
    saves=folders.saves,
    companion_folders=folders.tokenizer_folders,
    borrows_tower=True,
)
