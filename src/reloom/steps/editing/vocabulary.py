"""`--vocab-size` and `--tokenizer`: each row of the embedding and the head follows its token."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.model.layering import per_layer
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.model.token_matching import Vocabulary
from reloom.model.tokens import GENERATION_CONFIG, MORE_TEMPLATES, TOKENIZER_FILES, Tokens, listed
from reloom.steps.editing.base import rebuilt, structure_for
from reloom.steps.tokens import TOKENS, following_tokenizer, with_json
from reloom.tensor.gathered import Choice

MAX_VOCABULARY = 1 << 24
_STATING_IDS = ("_token_id", "_token_ids", "_token_index", "suppress_tokens", "bad_words_ids")
_HOLDING_IDS = ("text_extras", "vision_links")
_MAY_GO = ("bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens", "begin_suppress_tokens")


def with_vocabulary(model: Model, size: int | None, tokenizer: Tokens | None) -> Model:
    structure = structure_for(model, "--tokenizer" if tokenizer else "--vocab-size")
    if structure["output_tokens"]:
        raise ReloomError(
            f"The model has logits only for its first {structure['output_tokens']:,} tokens, so it could never "
            "predict one that is added or moved past them."
        )
    old = Vocabulary(model.tokens, old_size := structure["vocab_size"])
    named = max(old.texts, default=old_size - 1) + 1  # The rows after these are padding.
    if tokenizer is None:
        assert size
        own = Vocabulary(model.tokens)  # It may have gained tokens already.
        pieces = [[n] if n < old_size else _pieces(old, own, n) for n in range(size)]
        moved = {n: n for n in range(min(size, old_size))}
        if size <= (last := max(own.texts, default=-1)) and size < old_size:
            model.remarks.differ(
                TOKENS, f"The tokenizer has the token {last:,}, and --vocab-size leaves {size:,} rows."
            )
    else:
        pieces, moved = _matched(old, Vocabulary(tokenizer), old_size, size)
    if any(structure.each("ngram_table")) and any(former != now for former, now in moved.items()):
        raise ReloomError(
            "The model hashes its tokens' ids into n-gram tables, so no token can get another id."
        )
    new = structure.changed(**_sizes(structure, len(pieces)))
    tables = _tables_in(structure)
    choice = Choice.of(pieces, named)
    model = rebuilt(model, new, change=lambda role, t: choice.applied(t, role) if role in tables else t)
    model = _with_ids_moved(model, moved, Vocabulary(tokenizer) if tokenizer else None, old_size)
    kept = len(set(moved.values()))
    model.remarks.change(
        f"the vocabulary changed from {old_size:,} to {len(pieces):,} rows, of which {len(pieces) - kept:,} are new"
    )
    return _with_tokenizer(model, tokenizer) if tokenizer else model


def _matched(
    old: Vocabulary, new: Vocabulary, old_size: int, size: int | None
) -> tuple[list[list[int]], dict[int, int]]:
    """Gives the old rows that each new row is made from, and the new id of each old token that stays."""
    if not old.texts:
        raise ReloomError("--tokenizer matches rows by their tokens' text, and the source has no tokenizer. "
                          "Name the folder of its own with --config.")  # fmt: skip
    needed = max(new.texts) + 1
    if needed > (size or MAX_VOCABULARY):
        limit = f"--vocab-size is {size:,}" if size else f"the limit is {MAX_VOCABULARY:,}"
        raise ReloomError(f"The tokenizer needs {needed:,} rows, and {limit}.")
    same = new.ids_in(old)
    # A tokenizer that only gains tokens leaves the padding that the model has.
    only_gains = all(same.get(n) == n for n in old.texts)

    def pieces_of(number: int) -> list[int]:
        if number in same:
            return [same[number]]
        is_padding = only_gains and number < old_size and number not in new.texts
        return [number] if is_padding else _pieces(old, new, number)

    pieces = list(map(pieces_of, range(size or max(needed, old_size if only_gains else 0))))
    moved = {n: n for n in range(min(len(pieces), old_size)) if only_gains and n not in new.texts}
    return pieces, moved | {twin: n for n, twin in same.items()} | {n: n for n in same if same[n] == n}


def _pieces(old: Vocabulary, new: Vocabulary, number: int) -> list[int]:
    found = old.pieces_of(new.bytes_of(number), number in new.added) if number in new.texts else []
    return [piece for piece in found if piece in old.texts]


def _sizes(structure: Structure, size: int) -> dict[str, Any]:
    if any(hashed := structure.each("hashed_tokens")):
        return {"vocab_size": size, "hashed_tokens": per_layer(size if each else 0 for each in hashed)}
    if not structure["layer_input_size"]:
        return {"vocab_size": size}
    if structure["layer_input_tokens"] != structure["vocab_size"]:
        raise ReloomError(
            "The model's two embeddings differ in their rows, so reloom cannot resize both alike."
        )
    return {"vocab_size": size, "layer_input_tokens": size}


def _tables_in(structure: Structure) -> set[str]:
    """Gives the roles that have a row for each token."""
    larger = structure.changed(**_sizes(structure, structure["vocab_size"] + 1)).slots
    return {role for role, slot in structure.slots.items() if slot.shape != larger[role].shape}


def _with_ids_moved(model: Model, moved: Mapping[int, int], new: Vocabulary | None, old_size: int) -> Model:
    def follow(value: Any) -> Any:
        if isinstance(value, list):
            each = [(item, follow(item)) for item in value]
            # A banned word that lost one of its tokens can no longer be written.
            return [
                now for was, now in each if now is not None and len(listed(now)) == len(listed(was))
            ] or None
        return moved.get(value) if type(value) is int and 0 <= value < old_size else value

    def followed(config: Mapping[str, Any]) -> dict[str, Any]:
        result = dict(config)
        for key, value in config.items():
            if key == "text_config" and isinstance(value, dict):
                result[key] = followed(value)
            elif key.endswith(_STATING_IDS):
                result[key] = follow(value)
                stated = new.tokens.special_id(key.removesuffix("_id")) if new else None
                if result[key] is None and value not in (None, []):
                    result[key] = stated
                    _judge_lost(model, key, value, stated)
                if (
                    result[key] != value
                    and model.family
                    and key in model.family.keys
                    and not model.family.text
                ):
                    raise ReloomError(f"This family computes with {key}, which would change.")
        return result

    assert model.structure
    held = {name: followed(own) for name in _HOLDING_IDS if (own := model.structure.settings.get(name))}
    model = replace(model, config=followed(model.config), structure=model.structure.changed(**held))
    generation = model.tokens.content(GENERATION_CONFIG)
    return model if (own := followed(generation)) == generation else with_json(model, GENERATION_CONFIG, own)


def _judge_lost(model: Model, key: str, value: Any, stated: int | None) -> None:
    if stated is None and key == "eos_token_id":
        model.remarks.differ(TOKENS, f"The end token {value} is lost, so generation would not stop.")
    elif stated is None and key not in (*_MAY_GO, "bad_words_ids"):
        raise ReloomError(f"The model needs the token {value} as its {key}, and the new vocabulary lacks it.")


def _with_tokenizer(model: Model, tokenizer: Tokens) -> Model:
    def is_of_a_tokenizer(name: str) -> bool:
        return name in TOKENIZER_FILES or name.startswith(MORE_TEMPLATES)

    own = {name: file for name, file in tokenizer.files.items() if is_of_a_tokenizer(name)}
    kept = {name: file for name, file in model.companions.items() if not is_of_a_tokenizer(name)}
    if model.tokens.chat_template and not tokenizer.chat_template:
        model.remarks.note("The new tokenizer has no chat template, so the output has none.")
    return following_tokenizer(replace(model, companions={**kept, **own}), Tokens())
