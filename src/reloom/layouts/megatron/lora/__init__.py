"""The LoRA checkpoints of Megatron-Bridge and ms-swift: torch_dist, with an adapter's tensors only."""

import re

from reloom.containers.dcp import METADATA
from reloom.layouts.base import Layout
from reloom.layouts.dcp.folders import has_keys
from reloom.layouts.megatron import MEGATRON
from reloom.layouts.megatron.formats import folders
from reloom.layouts.megatron.options import OPTIONS
from reloom.model.deferred import OnFirstUse
from reloom.storage.location import Location

_KEYS = re.compile(rb"\.adapter\.(adapter_\w+\.)?linear_in\.|\.lora_A\.")


def _recognise(path: Location) -> Location | None:
    run = folders.recognise_dist(path)
    folder = folders.iteration_folder(path)
    return run if run and (folder / METADATA).is_file() and has_keys(folder, _KEYS) else None


MEGATRON_LORA = Layout(
    name="megatron-lora",
    summary="a LoRA adapter of Megatron-Bridge or ms-swift",
    families=MEGATRON.families,
    recognise=_recognise,
    read=OnFirstUse(f"{__name__}.reading:read"),
    write=OnFirstUse(f"{__name__}.writing:write"),
    adapter="with its base",
    options=[option for option in OPTIONS if option.name in ("tp", "for_")],
    marks=MEGATRON.marks,
    files=MEGATRON.files,
    saves=MEGATRON.saves,
    companion_folders=MEGATRON.companion_folders,
)
