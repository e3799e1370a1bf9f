"""Merges an adapter into its base, as peft's `merge_and_unload` would."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.layouts.peft.targets import EMBEDDING, Targets
from reloom.model.ledger import Ledger
from reloom.model.lora import Lora, Update
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.steps.base import Target
from reloom.tensor.checks import same_bits
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.low_rank import Merged, Sum

_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_HEAD = re.compile(r"(score|classifier|qa_outputs)\.(weight|bias)")
_SAMPLES = 32
_MUCH = 0.25  # of the update's length


def merge(base: Model, adapter: Lora) -> Model:
    base = replace(base, remarks=base.remarks.copy())
    into = base.source.name or "the base that is saved with them"
    base.remarks.change(f"{len(adapter.updates):,} {adapter.config.method} updates merged into {into}")
    merging = _Merging(adapter, _for_task(adapter, base))
    merging.replace_whole_tensors()
    for update in adapter.updates:
        merging.add(update)
    merging.settle_the_tie()
    return merging.model()


def _for_task(adapter: Lora, base: Model) -> Model:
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
    base = base.reduced_to(kept, base.remarks, f"the adapter's {name} has no place for it")
    return replace(base, config={**base.config, "architectures": [name]})


class _Merging(Targets):
    def __init__(self, adapter: Lora, base: Model) -> None:
        super().__init__(adapter, base)
        self.remarks, self.resized_to = base.remarks, 0
        self.sources: dict[str, list[str]] = defaultdict(list)  # the adapter's tensors that went into each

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
        if size != self.resized_to:
            self.remarks.change(f"the vocabulary resized to {size:,}")
        self.resized_to = size
        self._set("vocab_size", size)

    def _set(self, key: str, value: Any) -> None:
        text = self.config.get("text_config")
        if isinstance(text, dict):
            self.config["text_config"] = {**text, key: value}
        if not isinstance(text, dict) or key in self.config or key == "tie_word_embeddings":
            self.config[key] = value

    def add(self, update: Update) -> None:
        key, name = self.target(update)
        self.tensors[name] = self.merger.weight(update, key, name, self.tensors[name])
        self.sources[name] += update.origins or update.names.values()
        if "B.bias" in update.parts:
            bias = self._require(f"{update.module}.bias", update.names["B.bias"])
            self.tensors[bias] = self.merger.bias(update, bias, self.tensors[bias])
            self.sources[bias].append(update.names["B.bias"])

    def settle_the_tie(self) -> None:
        changed = [name for name in self.sources if name == self.head or EMBEDDING.fullmatch(name)]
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
            self.remarks.change(f"{self.head} untied from the embedding, as the adapter makes them differ")

    def model(self) -> Model:
        merged = Ledger(self.remarks)
        merged.add(self.tensors)
        model = read_hf_names(merged, self.config)
        merged.require_empty()
        if self.base.structure and not model.structure:
            raise ReloomError(f"The adapter does not fit its base, since merged, {model.obstacle}")
        twin = self.base.origins.get(WORDS if self.base.structure else self.words, ())
        origins = {
            role: (
                *self.base.origins.get(role, twin if role in (OUTPUT, self.head) else ()),
                *(stored for name in model.origins[role] for stored in self.sources.get(name, ())),
            )
            for role in model.weights
        }
        source = replace(self.base.source, checks=[*self.base.source.checks, *merged.checks])
        return replace(
            model, origins=origins, companions=self.base.companions, source=source, remarks=self.remarks
        )


def judge_rounding(model: Model, target: Target) -> Model:
    """Finds out from a sample of rows whether rounding changes the sums by much of what an adapter added."""
    is_due = model.source.is_adapter and target.may_read
    found = [merged for tensor in model.weights.values() for merged in _merged_in(tensor)] if is_due else []
    squares = [merged.update_and_error() for merged in found[:: len(found) // _SAMPLES + 1]]
    update, error = sum(pair[0] for pair in squares), sum(pair[1] for pair in squares)
    if error > _MUCH**2 * update:
        model.remarks.note(
            f"Rounding to {found[0].dtype.name} erases much of the adapter: in a sample of rows, its error is "
            f"{math.sqrt(error / update) if update else 1:.0%} of the update. --dtype fp32 keeps it."
        )
    return model


def _merged_in(tensor: Tensor) -> Iterator[Merged]:
    if isinstance(tensor, Merged):
        yield tensor
    else:
        for part in tensor.inputs():
            yield from _merged_in(part)
