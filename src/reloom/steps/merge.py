"""Merges an adapter into its base, as peft's `merge_and_unload` would."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from reloom.errors import ReloomError, some
from reloom.families.catalogue.entries import classes_of
from reloom.families.hf_names import hf_named, read_hf_names
from reloom.families.own_names import best_fit, placement_of
from reloom.layouts.peft.targets import EMBEDDING, Targets
from reloom.model.config import MAX_LABELS
from reloom.model.family import declared_classes
from reloom.model.ledger import Ledger
from reloom.model.lora import Lora, Update
from reloom.model.model import Model
from reloom.model.remarks import Difference
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.model.tokens import mapping
from reloom.steps.base import Target
from reloom.tensor.checks import same_bits
from reloom.tensor.dtypes import FLOATS, DType
from reloom.tensor.lazy import Tensor, Zeros, concat
from reloom.tensor.low_rank import Merged, Sum

ROUNDED_AWAY = Difference(
    "rounded-away",
    "The adapter's update is so small that rounding the sums to the base's dtype would erase much of it.",
    "Give `--dtype fp32` to keep it, or name the base's dtype with `--dtype` to choose the rounding.",
)

_TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_TASK_HEAD = re.compile(
    r"(score|(pre_)?classifier|classification_head|qa_outputs|sequence_summary|logits_proj|(\w+\.)?pooler)\..*"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_SAMPLES = 32
_MUCH = 0.25  # of the update's length


def merge(base: Model, adapter: Lora) -> Model:
    base = replace(base, remarks=base.remarks.copy())
    into = base.source.name or "the base that is saved with them"
    what = f"{adapter.config.method} updates" if adapter.updates else "trained tensors"
    base.remarks.change(f"{len(adapter.updates or adapter.whole):,} {what} merged into {into}")
    merging = _Merging(adapter, _for_task(adapter, base))
    merging.replace_whole_tensors()
    merging.replace_rows()
    for update in adapter.updates:
        merging.add(update)
    merging.settle_the_tie()
    return merging.model()


def _for_task(adapter: Lora, base: Model) -> Model:
    """A classifier is trained from a language model, whose own head it does not use."""
    recorded = str(mapping(adapter.config.keys.get("auto_mapping")).get("base_model_class"))
    endings = (
        ending for ending in (*_TASK_CLASSES.values(), "ForMultipleChoice") if recorded.endswith(ending)
    )
    ending = _TASK_CLASSES.get(str(adapter.config.keys.get("task_type"))) or next(endings, None)
    if not (ending and any(map(_TASK_HEAD.fullmatch, adapter.whole))):
        return base
    family, kind = base.family, base.config.get("model_type")
    if base.structure and family and (name := next((n for n in family.classes if n.endswith(ending)), None)):
        kept = base.structure.changed(parts=base.structure.parts & family.classes[name])
        base = base.reduced_to(kept, base.remarks, f"the adapter's {name} has no place for it")
        return replace(base, config={**base.config, "architectures": [name]})
    if not (name := next((name for name in classes_of(kind) if name.endswith(ending)), None)):
        if any(declared.endswith(ending) for declared in declared_classes(base.config)):
            return base
        raise ReloomError(
            f"The adapter is one {ending}, a class that transformers lacks for the model type {kind}."
        )
    named = hf_named(base)
    weights = {own: tensor for own, (tensor, _) in named.items()}
    origins = {
        own: tuple(o for role in roles for o in base.origins[role]) for own, (_, roles) in named.items()
    }
    config = base.hf_config() | {"architectures": [name]}
    base = replace(
        base,
        structure=None,
        family=None,
        centred=frozenset(),
        weights=weights,
        origins=origins,
        config=config,
    )
    for own in placement.extra if (placement := placement_of(base, may_lack=True)) else ():
        base.remarks.dropped |= dict.fromkeys(origins[own], f"the adapter's {name} has no place for it")
        del weights[own]
    return base


def _as(tensor: Tensor, dtype: DType | None, name: str) -> Tensor:
    """Unlike a cast, this is undone by a wider `--dtype`."""
    is_due = dtype and tensor.dtype != dtype and tensor.dtype in FLOATS and dtype in FLOATS
    return (
        Sum(tensor.shape, dtype, tensor, Zeros(tensor.shape, dtype), 0.0, name)
        if dtype and is_due
        else tensor
    )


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

        whole = {
            name.replace(".token_adapter.base_layer", ""): own for name, own in self.adapter.whole.items()
        }
        for given in sorted((name for name in whole if not name.endswith(_TOKENS)), key=is_copy):
            stored, tensor = whole[given]
            is_new_head = (self.base.structure or self.placement) and _TASK_HEAD.fullmatch(given)
            name = (self.find(given) or given) if is_new_head else self._require(given, stored)
            old, free_axes = self.tensors.get(name), int(name in resizable)
            if old and not is_new_head and old.shape[free_axes:] != tensor.shape[free_axes:]:
                raise ReloomError(
                    f"The adapter does not fit its base: {stored} is {list(tensor.shape)}, "
                    f"but {name} is {list(old.shape)}."
                )
            tensor = _as(tensor, old.dtype if old else self.base.dtype, name)
            for target in pair if self.is_tied and name in pair and not is_copy(given) else [name]:
                self.tensors[target] = tensor
                self.sources[target] = [stored]
            if name in pair and old and old.shape != tensor.shape:
                self._resize(tensor.shape[0])

    def replace_rows(self) -> None:
        """peft's trainable tokens take the place of their rows, in a tied head too."""
        found = {}
        for given, (stored, values) in self.adapter.whole.items():
            if given.endswith(_TOKENS):
                name = self._require(f"{given.removesuffix(_TOKENS)}.weight", stored)
                if (rows := self.adapter.config.token_rows(given.removesuffix(_TOKENS))) is not None:
                    found[name] = stored, values, rows
                elif not (self.is_tied and name == self.head):
                    raise ReloomError(
                        f"The adapter holds {stored}, but its trainable_token_indices do not list it."
                    )
        if self.adapter.config.keys.get("trainable_token_indices") and not found:
            raise ReloomError(
                "The adapter lacks the rows that its trainable_token_indices list.", code="damaged"
            )
        if self.is_tied and self.words in found:
            found.setdefault(self.head, found[self.words])
        for name, (stored, values, rows) in found.items():
            old = self.tensors[name]
            new = sorted(row for row in rows if row >= old.shape[0])
            if values.shape != (len(set(rows)), *old.shape[1:]) or new != [
                old.shape[0] + n for n in range(len(new))
            ]:
                raise ReloomError(
                    f"The adapter does not fit its base: {stored} is {list(values.shape)}, for the tokens "
                    f"{some(rows)}, but {name} is {list(old.shape)}. Save it with `save_embedding_layers=True`."
                )
            values, pieces, done = _as(values, old.dtype, name), [], 0
            for row, place in sorted((row, place) for place, row in enumerate(rows)):
                pieces += [old.narrow(0, done, row)] if done < row else []
                pieces.append(values.narrow(0, place, place + 1))
                done = row + 1
            self.tensors[name] = concat([*pieces, old.narrow(0, min(done, old.shape[0]), old.shape[0])])
            self.sources[name].append(stored)
            if new:
                self._resize(done)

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
        is_unsure = not structure and self.config.get("tie_word_embeddings", True)
        if self.placement:
            ties = self.placement.blueprint.ties
            tied = {self.other_spellings.get(name, name) for name in (*ties, *ties.values())}
            changed = changed if self.head else [name for name in self.sources if name in tied]
            is_unsure = True
        if changed and is_unsure and not self.head:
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

    def _count_labels(self) -> None:
        """The adapter does not record their number, so it is the side of a head with which the model is whole."""
        heads = (self.tensors[name] for name in self.sources if _TASK_HEAD.fullmatch(name) and self.placement)
        counts = sorted({side for head in heads for side in head.shape[:1] if 0 < side <= MAX_LABELS})
        plain = {key: value for key, value in self.config.items() if key not in ("label2id", "num_labels")}
        labelled = (plain | {"id2label": {str(n): f"LABEL_{n}" for n in range(count)}} for count in counts)
        for config in chain([self.config], labelled) if counts else ():
            if not (fit := best_fit(self.tensors, config)) or not fit.placement.misshapen:
                self.config = config
                return

    def model(self) -> Model:
        for group, _ in self.fused:
            for name in group.stored:
                self.sources[name] = [
                    stored for made in group.shapes for stored in self.sources.get(made, ())
                ]
        self.unfuse()
        self._count_labels()
        merged = Ledger(self.remarks)
        merged.add(self.tensors)
        model = read_hf_names(merged, self.config)
        merged.require_empty()
        if self.placement and (found := placement_of(model)) and (lost := self.sources.keys() & found.extra):
            raise ReloomError(
                f"The adapter does not fit its base: {found.blueprint.name} has no {some(sorted(lost))}."
            )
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
    update, error, length = (sum(each[index] for each in squares) for index in range(3))
    if length and (target.options.quantize or target.options.like):  # No --dtype would undo that error.
        moved = math.sqrt(update / length)
        model.remarks.change(
            f"the adapter moves a sample of its weights by {moved:.2%}, beside the error that follows"
        )
    elif error > _MUCH**2 * update:
        share = f"{math.sqrt(error / update) if update else 1:.0%} of the update"
        if target.dtype:
            model.remarks.change(
                f"the merged weights rounded to {found[0].dtype.name}, by {share} in a sample"
            )
        else:
            model.remarks.differ(
                ROUNDED_AWAY,
                f"Rounding to {found[0].dtype.name} erases much of the adapter: in a sample of rows, its error is "
                f"{share}. --dtype fp32 keeps it, and --dtype {found[0].dtype.name} rounds all the same.",
            )
    return model


def _merged_in(tensor: Tensor) -> Iterator[Merged]:
    if isinstance(tensor, Merged):
        yield tensor
    else:
        for part in tensor.inputs():
            yield from _merged_in(part)
