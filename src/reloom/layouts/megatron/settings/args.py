"""Between a run's `args` and a structure, by the tables."""

import math
from contextlib import suppress
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers import PROVIDER, PROVIDERS, plain_args, provider_of
from reloom.layouts.megatron.settings.plain_form import unpaired
from reloom.layouts.megatron.settings.refused import require_neutral
from reloom.layouts.megatron.tables import TABLES
from reloom.layouts.megatron.tables.base import Table, is_on
from reloom.layouts.megatron.tables.model import SETTINGS
from reloom.model.config import Config, Setting, read_settings, write_settings
from reloom.model.differences import Differences, differences
from reloom.model.layering import kinds_in
from reloom.model.roles import Kind
from reloom.model.structure import Structure

CENTRED = "layernorm_zero_centered_gamma"

_LAYERS = [table.layers for table in TABLES if table.layers]
_ROWS: list[Setting] = [*SETTINGS, *_LAYERS, *(row for table in TABLES for row in table.settings)]
MAPPED = {CENTRED, *(key for row in _ROWS for key in row.keys)}


def structure_of(args: Config, kind: Kind, vocab_size: int) -> Structure:
    args = unpaired(args)
    provider, plain = provider_of(args), plain_args(args)
    require_neutral(plain)
    fields = read_settings([*SETTINGS, *_LAYERS], plain, {"kind": kind, "vocab_size": vocab_size})
    kinds = kinds_in(fields)
    fields = read_settings(
        (row for table in TABLES if table.block in kinds for row in table.settings), plain, fields
    )
    return Structure.of(read_settings(provider.settings, args, {**fields, **provider.fixed}))


def args_for(structure: Structure) -> dict[str, Any]:
    """Gives the nearest that Megatron-LM comes to `structure`, or else that Megatron-Bridge does.

    Reading them back tells whether anything was lost.
    """
    tables = tables_for(structure)
    rows = [*SETTINGS, *(t.layers for t in tables if t.layers), *(row for t in tables for row in t.settings)]
    plain = write_settings(rows, structure)

    def losses(args: Config) -> Differences:
        decided = {name: structure[name] for name in ("parts", "labels", "token_types")}
        return differences(
            structure, structure_of(args, structure.kind, structure["vocab_size"]).changed(**decided)
        )

    # Megatron-LM's own flags describe no encoder-decoder that a family has.
    lost = losses(plain) if structure.kind != "encoder-decoder" else None
    nearest, fewest = plain, math.inf if lost is None else len(lost)
    for name, provider in PROVIDERS.items():
        is_called_for = not provider.only_for or any(name in (lost or ()) for name in provider.only_for)
        if fewest and name and is_called_for and provider.has_towers_of(structure):
            with suppress(ReloomError):  # its fields cannot even hold this model's settings
                args = plain | write_settings(provider.settings, structure) | {PROVIDER: name}
                if (count := len(losses(args))) < fewest:
                    nearest, fewest = args, count
    return nearest


def tables_for(structure: Structure) -> list[Table]:
    kinds = {type(site.block) for site in structure.sites()}
    return [table for table in TABLES if table.block in kinds]


def has_centred_norms(args: Config) -> bool:
    return is_on(args, CENTRED)
