"""The names of a whole model's tensors, with layers and experts numbered across all ranks."""

import re
from collections.abc import Sequence
from functools import cache

from reloom.layouts.megatron.settings import tables_for
from reloom.layouts.megatron.tables import TABLES
from reloom.layouts.megatron.tables.base import Cut, Naming, Table
from reloom.layouts.megatron.tables.model import PREDICTION, ends
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
# The layer within a prediction layer: its key in torch_dist and its name up to Megatron 0.16, and its name since.
INNER_LAYER, NEWER_INNER_LAYER = ".transformer_layer.", ".mtp_model_layer."

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def schema(structure: Structure, is_local: bool = True, is_dist: bool = False) -> Schema:
    return _schema(
        structure.kind, tables_for(structure), Naming(is_local, is_dist, structure.has(LatentAttention))
    )


def _schema(stack: str, tables: Sequence[Table], naming: Naming) -> Schema:
    layer = [rule for table in tables for rule in table.rules(naming)]
    return Schema(
        *ends(stack),
        *(rule for table in tables for rule in table.outside),
        *within(f"{stack}.layers.{{}}.", LAYERS, layer),
        *within("mtp.layers.{}" + INNER_LAYER, PREDICTIONS, layer),
        *within("mtp.layers.{}.", PREDICTIONS, PREDICTION),
    )


def cut_of(name: str) -> Cut | None:
    """How the parameter of this name is cut, in any model that has it; None if every rank has all of it."""
    pattern = _NUMBER.sub("{}", name)
    module, _, kind = pattern.rpartition(".")
    cut = _cuts().get(pattern) or (_cuts().get(module) if kind in ("weight", "bias") else None)
    return None if cut is Cut.COLUMNS and kind == "bias" else cut


@cache
def _cuts() -> dict[str, Cut]:
    schemas = (_schema(stack, TABLES, Naming()) for stack in ("decoder", "encoder"))
    rules = (rule for table in schemas for rule in table.rules if rule.cut)
    return {name: rule.cut for rule in rules for name in (rule.name, *rule.also)}
