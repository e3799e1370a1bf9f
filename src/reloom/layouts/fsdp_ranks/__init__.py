"""verl's FSDP checkpoints: a file of DTensors from each rank."""

from reloom.families import FAMILIES
from reloom.layouts.base import Layout
from reloom.layouts.fsdp_ranks import folders
from reloom.model.deferred import OnFirstUse

FSDP_RANKS = Layout(
    name="fsdp-ranks",
    summary="verl's per-rank FSDP files",
    families=[*FAMILIES, "*"],
    recognise=folders.recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    saves=folders.saves,
    companion_folders=lambda path: [folders.ranks_folder(path) / folders.HF_FILES],
)
