"""The names of a whole model's tensors, with layers and experts numbered across all ranks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from reloom.layouts.megatron.providers import BY_TOWER
from reloom.layouts.megatron.settings import tables_for
from reloom.layouts.megatron.tables import TABLES
from reloom.layouts.megatron.tables.base import Cut, Naming, Table
from reloom.layouts.megatron.tables.model import PREDICTION, ends
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.blocks.mlp import FeedForward
from reloom.model.packing import Binding, Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
LANGUAGE_MODEL = "language_model."  # goes before the names of a vision model's text tower
# The layer within a prediction layer: its key in torch_dist and its name up to Megatron 0.16, and its name since.
INNER_LAYER, NEWER_INNER_LAYER = ".transformer_layer.", ".mtp_model_layer."

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_OF_A_FEED = re.compile(r"layers\.\d+\.(mlp|moe)\.")


class _SplitSchema(Schema):
    """Of a hybrid model in which a layer's mixer is one layer, and its feed-forward block the next."""

    def bind(self, structure: Structure, layout: str) -> list[Binding]:
        bindings = super().bind(structure, layout)
        for binding in bindings:
            if binding.layer is not None and binding.layer < structure["layers"]:
                layer = 2 * binding.layer + bool(_OF_A_FEED.match(binding.roles[0]))
                binding.numbers = (layer, *binding.numbers[1:])
        return bindings


def schema(
    structure: Structure,
    is_local: bool = True,
    is_dist: bool = False,
    is_plain: bool = False,
    is_split: bool = False,
) -> Schema:
    """With `is_plain`, the text tower has the names that `in_plain_form` gives it."""
    provider, naming = (
        BY_TOWER[structure["vision"]],
        Naming(is_local, is_dist, structure.has(LatentAttention)),
    )
    is_split, prefix = (
        (is_split or provider.is_split) and not is_plain,
        LANGUAGE_MODEL if provider.tower and not is_plain else "",
    )
    rules = _rules(structure.kind, tables_for(structure), naming, is_split)
    if (
        "sequence_head" in structure.parts and not is_plain
    ):  # in the place of the LM head, and whole on every rank
        rules.append(Rule("output_layer", "sequence_head"))
    if is_split or structure.has(Mamba2):
        rules.append(Rule("decoder.final_norm", "final_norm"))
        if is_dist:  # a hybrid model asks for this entry even if its output layer is tied
            words = next(rule for rule in rules if rule.role == "embedding.words")
            rules.append(replace(words, state_of=f"{prefix}output_layer"))
    return (_SplitSchema if is_split else Schema)(*within(prefix, "", rules), *provider.tower)


def _rules(stack: str, tables: Sequence[Table], naming: Naming, is_split: bool = False) -> list[Rule]:
    rules = [*ends(stack), *within("mtp.layers.{}.", PREDICTIONS, PREDICTION)]
    for table in tables:
        inner = (
            f"{NEWER_INNER_LAYER}layers.{issubclass(table.block, FeedForward):d}."
            if is_split
            else INNER_LAYER
        )
        rules += within(f"{stack}.layers.{{}}.", LAYERS, table.rules(naming))
        rules += within("mtp.layers.{}" + inner, PREDICTIONS, table.rules(naming))
    return rules


def cut_of(name: str) -> Cut | None:
    """How the parameter of this name is cut, in any model that has it; None if every rank has all of it."""
    pattern = _NUMBER.sub("{}", name.removeprefix(LANGUAGE_MODEL))
    module, _, kind = pattern.rpartition(".")
    cut = _cuts().get(pattern) or (_cuts().get(module) if kind in ("weight", "bias") else None)
    return None if cut is Cut.COLUMNS and kind == "bias" else cut


@cache
def _cuts() -> dict[str, Cut]:
    rules = [rule for stack in ("decoder", "encoder") for rule in _rules(stack, TABLES, Naming())]
    rules += Schema(*_rules("decoder", TABLES, Naming(), is_split=True)).renamed(_as_gathered).rules
    rules += [rule for provider in BY_TOWER.values() for rule in provider.tower]
    return {name: rule.cut for rule in rules if rule.cut for name in (rule.name, *rule.also)}


def _as_gathered(name: str) -> str:
    return _NUMBER.sub("{}", name.replace(NEWER_INNER_LAYER, INNER_LAYER))
