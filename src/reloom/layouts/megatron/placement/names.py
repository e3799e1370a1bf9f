"""The names of a whole model's tensors, with layers and experts numbered across all ranks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from reloom.layouts.megatron.providers import BY_TOWER
from reloom.layouts.megatron.settings.args import tables_for
from reloom.layouts.megatron.tables import TABLES, deepseek_v4
from reloom.layouts.megatron.tables.base import Cut, Naming, Table
from reloom.layouts.megatron.tables.model import PREDICTION, ends
from reloom.model.blocks.attention_and_mamba import AttentionAndMamba
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.blocks.mlp import FeedForward
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.packing import Binding, Rule
from reloom.model.roles import OUTPUT
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

WORD_EMBEDDINGS = "embedding.word_embeddings.weight"
OUTPUT_LAYER = "output_layer.weight"
INNER_HEAD = "lm_head.output_layer"  # T5's second name for it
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


class _TwoHeadsSchema(Schema):
    """Megatron's T5 holds its output layer under two names, and saves and asks for both."""

    def bind(self, structure: Structure, layout: str) -> list[Binding]:
        bindings = super().bind(structure, layout)
        heads = [binding for binding in bindings if binding.roles[0] == OUTPUT]
        return bindings + [
            replace(head, rule=replace(head.rule, name=INNER_HEAD, state_of=INNER_HEAD)) for head in heads
        ]


class _SharingSchema(Schema):
    """Megatron projects keys and values in every layer, even in one that takes them from elsewhere."""

    keeps_unused = True


class _ByWindowSchema(_SharingSchema):
    """In torch_dist, Gemma 4's attention has one name in the layers with a window, and another in the rest."""

    def bind(self, structure: Structure, layout: str) -> list[Binding]:
        bindings, windows = super().bind(structure, layout), structure.each("window")
        for binding in bindings:
            if binding.layer is not None and ".self_attention." in binding.rule.name:
                module = f".self_attention_{'sliding' if windows[binding.layer] else 'global'}."
                binding.rule = replace(
                    binding.rule, name=binding.rule.name.replace(".self_attention.", module)
                )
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
        Naming(is_local, is_dist, structure.has(LatentAttention), structure.has(Experts)),
    )
    is_split = ((is_split or provider.is_split) and not is_plain) or structure[
        "streams"
    ] > 0  # which has no other form
    prefix = LANGUAGE_MODEL if provider.tower and not is_plain else ""
    if structure.kind == "encoder-decoder":
        return (Schema if is_plain else _TwoHeadsSchema)(*_two_stacks(tables_for(structure), naming))
    rules = _rules(structure.kind, tables_for(structure), naming, is_split or structure.has(Mamba2))
    if "sequence_head" in structure.parts and not is_plain:
        rules.append(Rule("output_layer", "sequence_head"))  # which every rank has whole
    if structure["streams"]:
        rules += within("decoder.", "", deepseek_v4.JOIN)
        rules += within("mtp.layers.{}.", f"{PREDICTIONS}prediction.", deepseek_v4.PREDICTION)
    if is_split or structure.has(Mamba2) or structure.has(AttentionAndMamba):
        rules.append(Rule("decoder.final_norm", "final_norm"))
        if is_dist:  # a hybrid model asks for this entry even if its output layer is tied
            words = next(rule for rule in rules if rule.role == "embedding.words")
            rules.append(replace(words, state_of=f"{prefix}output_layer"))
    if structure.has(SharingAttention):
        return (_ByWindowSchema if is_dist and not is_plain else _SharingSchema)(*rules)
    return (_SplitSchema if is_split else Schema)(*within(prefix, "", rules), *provider.tower)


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
    """How the parameter of this name is cut, in any model that has it; None if every rank has all of it."""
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
    rules += [rule for provider in BY_TOWER.values() for rule in provider.tower]
    return {name: rule.cut for rule in rules if rule.cut for name in (rule.name, *rule.also)}


def _as_gathered(name: str) -> str:
    return _NUMBER.sub("{}", name.replace(NEWER_INNER_LAYER, INNER_LAYER))
