"""Applies an adapter to a base model under Hugging Face's names, and reads the result as any other model."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError, some
from reloom.families.hf_names import hf_centred, read_hf_names
from reloom.families.placing import pack
from reloom.layouts.peft.factors import Factors
from reloom.layouts.peft.reading import Adapter, Update
from reloom.layouts.peft.updates import Merger
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.model.schema import Schema
from reloom.tensor.checks import same_bits
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.low_rank import Sum

_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_HEAD = re.compile(r"(score|classifier|qa_outputs)\.(weight|bias)")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|embed_in|shared)\.weight")
# In the order in which transformers registers them, and so peft wraps them.
PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "down_proj", "down_proj_bias", "weight")


def merge(adapter: Adapter, base: Model, ledger: Ledger) -> Model:
    base = _for_task(adapter, base, ledger)
    merging = _Merging(adapter, base, ledger)
    merging.replace_whole_tensors()
    for update in adapter.updates:
        merging.add(update)
    merging.settle_the_tie()
    return merging.model()


def schema_for(adapter: Adapter, family: Family) -> Schema:
    """The stored names, with the experts fused as transformers 5 holds them if the adapter is for those."""
    if not adapter.config.keys.get("target_parameters"):
        return family.schema
    return Schema(*family.schema.rules, *(rule for rule in family.live_rules if rule.stacked))


def factors_by_name(adapter: Adapter, base: Model) -> dict[str, list[Factors]]:
    """By the base's name for each adapted matrix, or stack of them."""
    merging, found = _Merging(adapter, base, Ledger()), {}
    for update in adapter.updates:
        key, name = merging.target(update)
        found[name], _ = merging.merger.factors(update, key, name, merging.tensors[name])
    return found


def _for_task(adapter: Adapter, base: Model, ledger: Ledger) -> Model:
    """A classifier is trained from a language model, whose own head it does not use."""
    ending = _TASK_CLASSES.get(str(adapter.config.keys.get("task_type")))
    if not (ending and base.family and base.structure and any(map(_TASK_HEAD.fullmatch, adapter.whole))):
        return base
    name = next((name for name in base.family.classes if name.endswith(ending)), None)
    if name is None:
        raise ReloomError(
            f"The adapter is one {ending}, a class that reloom has no {base.family.model_type} table for."
        )
    kept = base.structure.changed(parts=base.structure.parts & base.family.classes[name])
    base = base.reduced_to(kept, ledger, f"the adapter's {name} has no place for it")
    return replace(base, config={**base.config, "architectures": [name]})


class _Merging:
    def __init__(self, adapter: Adapter, base: Model, ledger: Ledger) -> None:
        self.adapter, self.base, self.ledger = adapter, base, ledger
        self.config = base.hf_config() | {k: base.config[k] for k in ["architectures"] if k in base.config}
        self.merger = Merger(adapter.config, str(self.config.get("model_type")), base.structure is not None)
        self.sources: dict[str, list[str]] = defaultdict(list)  # the adapter's tensors that went into each
        self.other_spellings: dict[str, str] = {}
        self.tensors = self._named()
        self.words, self.head = self._vocabulary_matrices()
        self.stores_head = self.head in self.tensors
        self.is_tied = bool(self.words and self.head) and (not self.stores_head or self._stores_a_copy())
        if self.is_tied:
            self.tensors[self.head] = self.tensors[self.words]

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
        return {name: tensor for name, (tensor, _) in packed.items()}

    def _vocabulary_matrices(self) -> tuple[str, str]:
        """The names of the embedding and of the LM head, stored or tied; empty where there is none to be told."""
        structure, family = self.base.structure, self.base.family
        if structure and family:
            schema = schema_for(self.adapter, family)
            heads = schema.spellings(OUTPUT) if "lm_head" in structure.parts else []
            return schema.spellings(WORDS)[0], next(iter(heads), "")
        words = list(filter(_EMBEDDING.fullmatch, self.tensors))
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

    def replace_whole_tensors(self) -> None:
        """`modules_to_save` are copies of their own. Any other tensor is loaded into the base, and so into its twin."""
        pair = (self.words, self.head)
        resizable: Collection[str] = pair
        if self.base.family and self.base.structure:
            resizable = (*pair, *self.base.family.schema.spellings(OUTPUT_BIAS))

        def is_copy(name: str) -> bool:
            return self.adapter.config.lists("modules_to_save", name.rpartition(".")[0])

        for given in sorted(self.adapter.whole, key=is_copy):
            stored, tensor = self.adapter.whole[given]
            is_new_head = self.base.structure is not None and _TASK_HEAD.fullmatch(given)
            name = given if is_new_head else self._require(given, stored)
            old, free_axes = self.tensors.get(name), int(name in resizable)
            if old and not is_new_head and old.shape[free_axes:] != tensor.shape[free_axes:]:
                raise ReloomError(
                    f"The adapter does not fit its base: {stored} is {list(tensor.shape)}, "
                    f"but {name} is {list(old.shape)}."
                )
            dtype = old.dtype if old else self.base.dtype
            if dtype and tensor.dtype != dtype and tensor.dtype in FLOATS and dtype in FLOATS:
                tensor = Sum(tensor.shape, dtype, tensor, Zeros(tensor.shape, dtype), 0.0, name)
            for target in pair if self.is_tied and name in pair and not is_copy(given) else [name]:
                self.tensors[target] = tensor
                self.sources[target] = [stored]
            if name in pair and old and old.shape != tensor.shape:
                self._resize(tensor.shape[0])

    def _resize(self, size: int) -> None:
        if (note := f"the vocabulary resized to {size:,}") not in self.ledger.changes:
            self.ledger.changes.append(note)
        self._set("vocab_size", size)

    def _set(self, key: str, value: Any) -> None:
        text = self.config.get("text_config")
        if isinstance(text, dict):
            self.config["text_config"] = {**text, key: value}
        if not isinstance(text, dict) or key in self.config or key == "tie_word_embeddings":
            self.config[key] = value

    def target(self, update: Update) -> tuple[str, str]:
        """What the config's patterns are matched with, and the base's name."""
        key = self._parameter(update)
        name = self._require(key or f"{update.module}.weight", next(iter(update.names.values())))
        return key or update.module, name

    def add(self, update: Update) -> None:
        key, name = self.target(update)
        self.tensors[name] = self.merger.weight(update, key, name, self.tensors[name])
        self.sources[name] += update.origins or update.names.values()
        if "B.bias" in update.parts:
            bias = self._require(f"{update.module}.bias", update.names["B.bias"])
            self.tensors[bias] = self.merger.bias(update, bias, self.tensors[bias])
            self.sources[bias].append(update.names["B.bias"])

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

    def settle_the_tie(self) -> None:
        changed = [name for name in self.sources if name == self.head or _EMBEDDING.fullmatch(name)]
        structure = self.base.structure
        if changed and not structure and not self.head and self.config.get("tie_word_embeddings", True):
            raise ReloomError(
                f"The adapter changes {changed[0]}, and reloom cannot tell what this model ties to it. "
                "Merge it with peft."
            )
        if not (self.words and self.head):
            return
        words, head = self.tensors[self.words], self.tensors[self.head]
        if changed and words.shape[0] != head.shape[0]:
            raise ReloomError(
                f"The adapter does not fit its base: {self.words} becomes {list(words.shape)}, but {self.head} "
                f"{list(head.shape)}. Save it with `save_embedding_layers=True`."
            )
        if changed and (
            structure.kind == "encoder-decoder" if structure else self.config.get("is_encoder_decoder")
        ):
            raise ReloomError(
                f"The adapter changes {changed[0]}, which an encoder-decoder shares between modules. "
                "Merge it with peft."
            )
        if self.is_tied and same_bits(words, head):
            if not self.stores_head:
                del self.tensors[self.head]
        elif self.is_tied:
            self._set("tie_word_embeddings", False)
            self.ledger.changes.append(
                f"{self.head} untied from the embedding, as the adapter makes them differ"
            )

    def model(self) -> Model:
        merged = Ledger()
        merged.add(self.tensors)
        model = read_hf_names(merged, self.config)
        merged.require_empty()
        if self.base.structure and not model.structure:
            raise ReloomError(f"The adapter does not fit its base, since merged, {model.obstacle}")
        self.ledger.warnings += merged.warnings
        self.ledger.checks += merged.checks
        twin = self.base.origins.get(WORDS if self.base.structure else self.words, ())
        origins = {
            role: (
                *self.base.origins.get(role, twin if role in (OUTPUT, self.head) else ()),
                *(stored for name in model.origins[role] for stored in self.sources.get(name, ())),
            )
            for role in model.weights
        }
        return replace(model, origins=origins)
