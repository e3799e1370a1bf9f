"""Finds the tensor of the base that each of an adapter's updates belongs to."""

import re

from reloom.errors import ReloomError, some
from reloom.families.hf_names import hf_centred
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
# In the order in which transformers registers them, and so peft wraps them.
PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "down_proj", "down_proj_bias", "weight")


def schema_for(adapter: Lora, family: Family) -> Schema:
    """The stored names, with the experts fused as transformers 5 holds them if the adapter is for those."""
    if not adapter.config.keys.get("target_parameters"):
        return family.schema
    return Schema(*family.schema.rules, *(rule for rule in family.live_rules if rule.stacked))


def factors_by_name(adapter: Lora, base: Model) -> dict[str, list[Factors]]:
    """By the base's name for each adapted matrix, or stack of them."""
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
        self.merger = Merger(adapter.config, self._transposed())
        self.other_spellings: dict[str, str] = {}
        self.tensors = self._named()
        self.words, self.head = self._vocabulary_matrices()
        self.stores_head = self.head in self.tensors
        self.is_tied = bool(self.words and self.head) and (not self.stores_head or self._stores_a_copy())
        if self.is_tied:
            self.tensors[self.head] = self.tensors[self.words]

    def _transposed(self) -> set[str] | None:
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
        """The names of the embedding and of the LM head, stored or tied; empty where there is none to be told."""
        structure, family = self.base.structure, self.base.family
        if structure and family:
            schema = schema_for(self.adapter, family)
            heads = schema.spellings(OUTPUT) if "lm_head" in structure.parts else []
            return schema.spellings(WORDS)[0], next(iter(heads), "")
        words = list(filter(EMBEDDING.fullmatch, self.tensors))
        if len(words) != 1:
            return "", ""
        head = "language_model." * words[0].startswith("language_model.") + "lm_head.weight"
        generates = re.search("CausalLM|LMHead|ConditionalGeneration", str(self.config.get("architectures")))
        is_tied = generates and self.config.get("tie_word_embeddings", True)
        return words[0], head if head in self.tensors or is_tied else ""

    def _stores_a_copy(self) -> bool:
        """A torch file keeps a tied head, and without a table nothing has dropped it."""
        may_tie = self.base.structure is None and self.config.get("tie_word_embeddings", True)
        return bool(may_tie) and same_bits(self.tensors[self.words], self.tensors[self.head])

    def _find(self, name: str) -> str | None:
        """The base's name for what the model in memory called `name`."""
        prefix = self.base.family.prefix if self.base.family and self.base.structure else ""
        spellings = [name, prefix + name, self.other_spellings.get(name, name)]
        if not prefix:  # stored without the base model's prefix, or as vision-language models were
            spellings += [name.removeprefix("model."), name.removeprefix("transformer."), f"model.{name}"]
            spellings += [f"language_model.{name}"]
            spellings += [
                name.replace("model.language_model.", old) for old in ("language_model.model.", "model.")
            ]
        return next((spelling for spelling in spellings if spelling in self.tensors), None)

    def _require(self, name: str, stored: str) -> str:
        if found := self._find(name):
            return found
        raise ReloomError(
            f"The adapter does not fit its base: it has {stored}, but the base has no {name}. "
            "Name the model that it was trained from with --base."
        )

    def target(self, update: Update) -> tuple[str, str]:
        """What the config's patterns are matched with, and the base's name."""
        key = self._parameter(update)
        name = self._require(key or f"{update.module}.weight", next(iter(update.names.values())))
        return key or update.module, name

    def _parameter(self, update: Update) -> str | None:
        """The one of `target_parameters` that this update is for. Its tensors' names say only how deep it lies."""
        names = (f"{update.module}.{last}" for last in PARAMETERS)
        listed = [
            name
            for name in names
            if self.adapter.config.lists("target_parameters", name) and self._find(name)
        ]
        if not listed and not update.depth:
            return None
        depths = sorted(other.depth for other in self.adapter.updates if other.module == update.module)
        if depths != list(range(len(listed))):
            raise ReloomError(
                f"The adapter does not fit its base: it has {len(depths)} updates for {update.module}, but of its "
                f"target_parameters the base has {some(listed) or 'none that reloom knows'}."
            )
        return listed[-1 - update.depth]
