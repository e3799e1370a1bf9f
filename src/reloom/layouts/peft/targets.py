"""Finds the tensor of the base that each of an adapter's updates belongs to."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from reloom.errors import ReloomError, some
from reloom.families.catalogue.rearranging import Group
from reloom.families.hf_names import hf_centred
from reloom.families.own_names import placement_of
from reloom.families.placing import pack
from reloom.layouts.peft.factors import Factors
from reloom.layouts.peft.updates import Merger
from reloom.model.family import Family
from reloom.model.lora import Lora, Update
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, WORDS
from reloom.model.schema import Schema
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared)\.weight")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|output_projection|proj_out)\.weight")
# A class for text alone, and the classes of transformers 4, have the language model under one of these.
_TEXT_STARTS = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.",
    "transformer.",
    "",
)
# In the order in which transformers registers them, and so peft wraps them.
PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "down_proj", "down_proj_bias", "weight")


def schema_for(adapter: Lora, family: Family) -> Schema:
    """Gives the stored names, or those in memory where the adapter is for matrices that transformers 5 fuses."""
    stored = {rule.roles for rule in family.schema.rules}
    repacked = (rule for rule in family.live_rules if not rule.stacked and rule.roles not in stored)
    endings = tuple(rule.name.rpartition("}")[2] for rule in repacked if len(rule.roles) > 1)
    if any(update.module.endswith(endings) for update in adapter.updates):
        return family.live_schema
    if not adapter.config.keys.get("target_parameters"):
        return family.schema
    return Schema(*family.schema.rules, *(rule for rule in family.live_rules if rule.stacked))


def factors_by_name(adapter: Lora, base: Model) -> dict[str, list[Factors]]:
    targets, found = Targets(adapter, base), {}
    for update in adapter.updates:
        key, name = targets.target(update)
        found[name], _ = targets.merger.factors(update, key, name, targets.tensors[name])
    return found


class Targets:
    """The base's tensors, under the names by which an adapter refers to them."""

    def __init__(self, adapter: Lora, base: Model) -> None:
        self.adapter, self.base = adapter, base
        self.config = base.hf_config() | {k: base.config[k] for k in ["architectures"] if k in base.config}
        self.placement = placement = None if base.structure else placement_of(base, may_lack=True)
        self.other_spellings: dict[str, str] = dict(placement.stored) if placement else {}
        self.unfused = (
            {n: group for group in placement.groups.values() for n in group.shapes} if placement else {}
        )
        self.fused: list[tuple[Group, Callable[[Mapping[str, Tensor]], dict[str, Tensor]]]] = []
        self.tensors = self._named()
        self.merger = Merger(adapter.config, self._transposed())
        self.words, self.head = self._vocabulary_matrices()
        if self.words and self.words not in self.tensors:  # A tied matrix may be stored only as the head.
            self.tensors[self.words] = self.tensors.pop(self.head)
        self.stores_head = self.head in self.tensors
        self.is_tied = bool(self.words and self.head) and (not self.stores_head or self._stores_a_copy())
        if self.is_tied:
            self.tensors[self.head] = self.tensors[self.words]
        self.depths: dict[str, list[int]] = {}
        for update in adapter.updates:
            self.depths.setdefault(update.module, []).append(update.depth)

    def _transposed(self) -> set[str] | None:
        if self.placement:
            known = self.placement.blueprint
            names = (name for name in known.shapes if name.rpartition(".")[0] in known.transposed)
            return {self.other_spellings.get(name, name) for name in names}
        if not (self.base.structure and self.base.family):
            return None
        bindings = schema_for(self.adapter, self.base.family).bind(self.base.structure, "hf")
        return {binding.name for binding in bindings if binding.rule.transposed}

    def _named(self) -> dict[str, Tensor]:
        family = self.base.family
        if self.base.structure is None:
            return dict(self.base.weights)
        if family is None:
            raise ReloomError(
                f"The base has no Hugging Face names for an adapter to refer to: {self.base.obstacle}"
            )
        schema = schema_for(self.adapter, family)
        packed = pack(self.base, schema, "hf", hf_centred(self.base))
        names = {roles: name for name, (_, roles) in packed.items()}
        self.other_spellings = {
            other: names[tuple(binding.roles)]
            for either in (family.live_schema, schema)
            for binding in either.bind(self.base.structure, "hf")
            if tuple(binding.roles) in names
            for other in binding.spellings
        }
        for name in schema.spellings(OUTPUT)[:1]:  # A tied head has no binding.
            self.other_spellings |= dict.fromkeys(family.live_schema.spellings(OUTPUT), name)
        return {name: tensor for name, (tensor, _) in packed.items()}

    def _vocabulary_matrices(self) -> tuple[str, str]:
        """Gives the names of the embedding and of the LM head, stored or tied; empty where there is none to be told."""
        structure, family = self.base.structure, self.base.family
        if structure and family:
            schema = schema_for(self.adapter, family)
            heads = schema.spellings(OUTPUT) if "lm_head" in structure.parts else []
            return schema.spellings(WORDS)[0], next(iter(heads), "")
        words = list(filter(EMBEDDING.fullmatch, self.tensors))
        if self.placement:
            known, stored = self.placement.blueprint, self.other_spellings
            ties = [(first, copy) for copy, first in known.ties.items() if not copy.endswith("bias")]
            heads = [name for name in known.shapes if _HEAD.fullmatch(name)]
            if not ties and len(words) == 1:
                return words[0], stored.get(heads[0], "") if heads else ""
            return (
                (stored.get(ties[0][0], ties[0][0]), stored.get(ties[0][1], ties[0][1]))
                if len(ties) == 1
                else ("", "")
            )
        if len(words) != 1:
            return "", ""
        head = "language_model." * words[0].startswith("language_model.") + "lm_head.weight"
        generates = re.search("CausalLM|LMHead|ConditionalGeneration", str(self.config.get("architectures")))
        is_tied = generates and self.config.get("tie_word_embeddings", True)
        return words[0], head if head in self.tensors or is_tied else ""

    def _stores_a_copy(self) -> bool:
        """A torch file keeps a tied head, and without a table nothing has dropped it."""
        ties = (
            self.placement.blueprint.ties if self.placement else self.config.get("tie_word_embeddings", True)
        )
        may_tie = self.base.structure is None and ties
        return bool(may_tie) and same_bits(self.tensors[self.words], self.tensors[self.head])

    def find(self, name: str) -> str | None:
        """Gives the base's name for what the model in memory called `name`, through whichever class it was loaded."""
        for spelling in self._spellings(name):
            if group := self.unfused.get(spelling):
                self._fuse(group)
            for found in (self.other_spellings.get(spelling), spelling):
                if found in self.tensors:
                    return found
        return None

    def _spellings(self, name: str) -> Iterator[str]:
        yield name
        if self.placement:
            live, rearranging, _ = self.placement.in_memory(name)
            yield from () if rearranging else [live]
            start = f"{self.placement.blueprint.prefix}."
        else:
            start = self.base.family.prefix if self.base.family and self.base.structure else "model."
        yield from (start + name, name.removeprefix(start), f"language_model.{name}")
        if self.words.endswith("embed_tokens.weight") or not (self.placement or self.base.structure):
            text = self.words.rpartition(".")[0].rpartition(".")[0]
            for start in filter(name.startswith, _TEXT_STARTS):
                yield f"{text}.{name.removeprefix(start)}".removeprefix(".")

    def _fuse(self, group: Group) -> None:
        """Puts tensors as the model holds them in the place of the stored ones, until `unfuse`."""
        if not group.knows_values or len({self.tensors[name].dtype for name in group.stored}) > 1:
            raise ReloomError(
                f"The adapter changes {some(group.shapes)}, which a {self.config['model_type']} rearranges as it is "
                "loaded, in a way that reloom does not follow. Merge it with peft."
            )
        made, back = group.rearranged(self.tensors)
        for name in group.stored:
            del self.tensors[name]
        for name in made:
            del self.unfused[name]
        self.tensors |= made
        self.fused.append((group, back))

    def unfuse(self) -> None:
        for group, back in self.fused:
            self.tensors |= back({name: self.tensors.pop(name) for name in group.shapes})

    def _require(self, name: str, stored: str) -> str:
        if found := self.find(name):
            return found
        raise ReloomError(
            f"The adapter does not fit its base: it has {stored}, but the base has no {name}. "
            "Name the model that it was trained from with --base."
        )

    def target(self, update: Update) -> tuple[str, str]:
        key = self._parameter(update)
        name = self._require(key or f"{update.module}.weight", next(iter(update.names.values())))
        return key or update.module, name

    @cached_property
    def _parameters(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.placement.blueprint.shapes if self.placement else ():
            module, _, last = name.rpartition(".")
            found.setdefault(module, []).append(last)
        return found

    def _parameter(self, update: Update) -> str | None:
        """Gives the one of `target_parameters` that this update is for. Its tensors' names say only how deep it
        lies."""
        known = (
            self._parameters.get(update.module) if self.adapter.config.keys.get("target_parameters") else None
        )
        names = (f"{update.module}.{last}" for last in known or PARAMETERS)
        listed = [
            name for name in names if self.adapter.config.lists("target_parameters", name) and self.find(name)
        ]
        if not listed and not update.depth:
            return None
        depths = sorted(self.depths[update.module])
        if depths != list(range(len(listed))):
            raise ReloomError(
                f"The adapter does not fit its base: it has {len(depths)} updates for {update.module}, but of its "
                f"target_parameters the base has {some(listed) or 'none that reloom knows'}."
            )
        return listed[-1 - update.depth]
