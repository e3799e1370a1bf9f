"""The names of a whole model's tensors, with layers and experts numbered across all ranks."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache

from reloom.layouts.megatron.providers import PROVIDERS, namer_of
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL, Renaming
from reloom.layouts.megatron.providers.t5 import INNER_HEAD
from reloom.layouts.megatron.settings.args import tables_for
from reloom.layouts.megatron.tables import TABLES, deepseek_v4, qwen4_exp
from reloom.layouts.megatron.tables.base import Cut, Naming, Table
from reloom.layouts.megatron.tables.model import PREDICTION, ends
from reloom.model.blocks.attention_and_mamba import AttentionAndMamba
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.blocks.mlp import FeedForward
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.packing import Binding, Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
# The layer within a prediction layer: its key in torch_dist and its name up to Megatron 0.16, and its name since.
INNER_LAYER, NEWER_INNER_LAYER = ".transformer_layer.", ".mtp_model_layer."

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_HYBRID_NORM = "decoder.final_norm"


class _Renamed(Schema):
    def __init__(self, rules: Sequence[Rule], renaming: Renaming, is_dist: bool, keeps_unused: bool) -> None:
        super().__init__(*rules)
        self._renaming, self._is_dist, self.keeps_unused = renaming, is_dist, keeps_unused

    def bind(self, structure: Structure, layout: str) -> list[Binding]:
        return self._renaming.applied(super().bind(structure, layout), structure, self._is_dist)


def schema(
    structure: Structure, is_local: bool = True, is_dist: bool = False, renaming: Renaming | None = None
) -> Schema:
    """By default, the names are those of the provider that builds the model."""
    provider, tables = namer_of(structure), tables_for(structure)
    renaming = renaming or provider.renaming
    naming = Naming(is_local, is_dist, structure.has(LatentAttention), structure.has(Experts))
    is_hybrid = renaming.layers_for_each > 1 or structure.has(Mamba2)
    if structure.kind == "encoder-decoder":
        rules = _two_stacks(tables, naming)
    else:
        rules = _rules(structure.kind, tables, naming, is_hybrid)
    if "sequence_head" in structure.parts:
        rules.append(Rule("output_layer", "sequence_head"))  # Every rank has it whole.
    if structure["streams"]:
        rules += within("decoder.", "", deepseek_v4.JOIN)
        rules += within("mtp.layers.{}.", f"{PREDICTIONS}prediction.", deepseek_v4.PREDICTION)
    if structure["gated_streams"]:
        rules += qwen4_exp.JOIN
    if is_hybrid or structure.has(AttentionAndMamba) or structure["gated_streams"]:
        rules.append(Rule(_HYBRID_NORM, "final_norm"))
        if is_dist:  # A hybrid model asks for this entry even if its output layer is tied.
            words = next(rule for rule in rules if rule.role == "embedding.words")
            rules.append(replace(words, state_of=f"{renaming.prefix}output_layer"))
    if renaming.prefix:  # A run of the language model alone lacks it.
        rules = within(renaming.prefix, "", rules, also=[""])
    # Megatron projects keys and values in every layer, even in one that takes them from elsewhere.
    return _Renamed([*rules, *provider.tower], renaming, is_dist, structure.has(SharingAttention))


def renaming_in(names: Collection[str], structure: Structure) -> Renaming:
    """Any GPT can be built as a hybrid model with two layers for each of its own, which shows in its last norm."""
    is_hybrid = f"{_HYBRID_NORM}.weight" in names
    is_paired = is_hybrid and not (structure.has(Mamba2) or structure.has(AttentionAndMamba))
    return replace(
        namer_of(structure).renaming, layers_for_each=2 if is_paired or structure["streams"] else 1
    )


def _rules(stack: str, tables: Sequence[Table], naming: Naming, is_hybrid: bool = False) -> list[Rule]:
    rules = [*ends(stack), *within("mtp.layers.{}.", PREDICTIONS, PREDICTION)]
    for table in tables:
        inner = (
            f"{NEWER_INNER_LAYER}layers.{issubclass(table.block, FeedForward):d}."
            if is_hybrid
            else INNER_LAYER
        )
        rules += within(f"{stack}.layers.{{}}.", LAYERS, table.rules(naming))
        gathered = ["mtp.layers.{}" + inner.replace(NEWER_INNER_LAYER, INNER_LAYER)] * is_hybrid
        rules += within("mtp.layers.{}" + inner, PREDICTIONS, table.rules(naming), also=gathered)
    return rules


def _two_stacks(tables: Sequence[Table], naming: Naming) -> list[Rule]:
    rules = ends("encoder")
    for stack, tower in (("encoder", ""), ("decoder", "decoder.")):
        rules.append(Rule(f"{stack}_relative_pos_emb.relative_attention_bias", f"{tower}relative_positions"))
        rules.append(Rule(f"{stack}.final_layernorm", f"{tower}final_norm"))
        rules += within(
            f"{stack}.layers.{{}}.",
            tower + LAYERS,
            (rule for table in tables for rule in table.rules(naming)),
        )
    return rules


def cut_of(name: str) -> Cut | None:
    """Tells how the parameter of this name is cut, in any model that has it, or None if every rank has all of it."""
    pattern = _NUMBER.sub("{}", name.removeprefix(LANGUAGE_MODEL))
    module, _, kind = pattern.rpartition(".")
    cut = _cuts().get(pattern) or (_cuts().get(module) if kind in ("weight", "bias") else None)
    return None if cut is Cut.COLUMNS and kind == "bias" else cut


@cache
def _cuts() -> dict[str, Cut]:
    rules = [rule for stack in ("decoder", "encoder") for rule in _rules(stack, TABLES, Naming())]
    rules += Schema(*_rules("decoder", TABLES, Naming(), is_hybrid=True)).renamed(_as_gathered).rules
    rules += within("mtp.layers.{}.", "", deepseek_v4.PREDICTION)
    rules.append(Rule(INNER_HEAD, "lm_head.output", cut=Cut.ROWS))
    rules += [rule for provider in PROVIDERS.values() for rule in provider.tower]
    return {name: rule.cut for rule in rules if rule.cut for name in (rule.name, *rule.also)}


def _as_gathered(name: str) -> str:
    return _NUMBER.sub("{}", name.replace(NEWER_INNER_LAYER, INNER_LAYER))
