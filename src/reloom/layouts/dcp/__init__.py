"""torch's distributed checkpoint of a transformers model, as FSDP, Trainer, accelerate and Lightning save it."""

from reloom.families import FAMILIES
from reloom.families.hf_names import fit_to_memory, hf_centred
from reloom.layouts import automodel
from reloom.layouts.base import Layout
from reloom.layouts.dcp import folders
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.model.deferred import OnFirstUse

DCP = Layout(
    name="dcp",
    summary="torch's distributed checkpoint, from FSDP",
    families=[*FAMILIES, "*"],
    recognise=folders.recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    centred=lambda model, options: hf_centred(model),
    fit=fit_to_memory,
    resumes_from="weights",
    resumes_adapters=True,
    options=[MAX_SHARD_SIZE],
    marks=["config.json"],
    files=folders.FILES,
    saves=folders.saves,
    companion_folders=folders.automodel_folders,
    started_from=automodel.base_of,
)
