"""Between a run's `args` and a structure, by the tables."""

from typing import Any

from reloom.layouts.megatron.refused import require_neutral
from reloom.layouts.megatron.tables import TABLES
from reloom.layouts.megatron.tables.base import Table, is_on
from reloom.layouts.megatron.tables.model import SETTINGS
from reloom.model.config import Config, Setting, read_settings, write_settings
from reloom.model.layering import kinds_in
from reloom.model.roles import Kind
from reloom.model.structure import Structure

CENTRED = "layernorm_zero_centered_gamma"

_LAYERS = [table.layers for table in TABLES if table.layers]
_ROWS: list[Setting] = [*SETTINGS, *_LAYERS, *(row for table in TABLES for row in table.settings)]
MAPPED = {CENTRED, *(key for row in _ROWS for key in row.keys)}


def structure_of(args: Config, kind: Kind, vocab_size: int) -> Structure:
    """All but `parts` and `token_types`, which the tensors decide."""
    require_neutral(args)
    fields = read_settings([*SETTINGS, *_LAYERS], args, {"kind": kind, "vocab_size": vocab_size})
    kinds = kinds_in(fields)
    rows = (row for table in TABLES if table.block in kinds for row in table.settings)
    return Structure.of(read_settings(rows, args, fields))


def args_for(structure: Structure) -> dict[str, Any]:
    """The nearest that Megatron comes to `structure`. Reading them back tells whether anything was lost."""
    tables = tables_for(structure)
    rows = [*SETTINGS, *(t.layers for t in tables if t.layers), *(row for t in tables for row in t.settings)]
    return write_settings(rows, structure)


def tables_for(structure: Structure) -> list[Table]:
    kinds = {type(site.block) for site in structure.sites()}
    return [table for table in TABLES if table.block in kinds]


def has_centred_norms(args: Config) -> bool:
    return is_on(args, CENTRED)
