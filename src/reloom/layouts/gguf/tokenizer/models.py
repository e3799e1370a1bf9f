"""Which of llama.cpp's tokenizers computes a definition, and with which keys."""

import base64
import binascii
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from reloom.errors import ReloomError, some
from reloom.layouts.gguf.differences import OTHER_TOKENIZER
from reloom.layouts.gguf.tokenizer.definitions import Definition
from reloom.layouts.gguf.tokenizer.keys import SPACE
from reloom.layouts.gguf.tokenizer.splitting import splittings_of, steps_of
from reloom.model.remarks import Remarks
from reloom.model.tokens import listed, mapping
from reloom.tensor.dtypes import BYTE, FLOAT32

BYTE_TEXTS = [f"<0x{byte:02X}>" for byte in range(256)]
_NEVER = -1e9  # the score of a token that no merge makes
_OTHER_SPACES = (
    "llama.cpp puts a space before all text that follows a special token or starts a prompt, as SentencePiece does. "
    "This tokenizer.json leaves some of those out."
)


@dataclass
class Vocabulary:
    definition: Definition
    texts: list[str]  # by id; empty where there is no token
    added: Mapping[int, Mapping[str, Any]]
    is_for_chat: bool
    remarks: Remarks

    @property
    def model(self) -> dict[str, Any]:
        return mapping(self.definition.get("model"))

    def differ(self, text: str) -> None:
        self.remarks.differ(OTHER_TOKENIZER, text)

    def steps(self, *components: str) -> list[dict[str, Any]]:
        return [step for name in components for step in steps_of(self.definition.get(name))]

    def lacks(self, step: dict[str, Any]) -> None:
        self.differ(f"llama.cpp has nothing like this tokenizer's step {step!s:.150}.")

    def words(self) -> dict[str, int]:
        return {text: number for number, text in enumerate(self.texts) if text and number not in self.added}

    def merges(self) -> list[str]:
        """Gives each as its two parts with a space between them."""
        try:
            return [
                each if type(each) is str else " ".join(each) for each in listed(self.model.get("merges"))
            ]
        except TypeError:
            raise ReloomError("Each of the tokenizer's merges must be two texts.") from None


def kind_of(model: Mapping[str, Any]) -> str:
    """Old files do not state it."""
    return str(
        model.get("type") or ("BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece")
    )


def model_keys(vocabulary: Vocabulary, architecture: str, adds_start: bool) -> dict[str, Any]:
    model = vocabulary.model
    if (kind := kind_of(model)) == "WordPiece":
        return _word_piece(vocabulary)
    if kind == "Unigram":
        return _unigram(vocabulary)
    if kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        vocabulary.differ(f"llama.cpp has no tokenizer like this {kind!s:.40}, so the file would have none.")
        return {"model": "none"}
    if any(step.get("type") == "ByteLevel" for step in vocabulary.steps("pre_tokenizer")):
        return _byte_level(vocabulary)
    return _sentence_piece(vocabulary, architecture, adds_start)


def _byte_level(vocabulary: Vocabulary) -> dict[str, Any]:
    keys: dict[str, Any] = {"model": "gpt2", "merges": vocabulary.merges()}
    for step in vocabulary.steps("normalizer"):
        if step.get("type") == "NFC":
            keys["normalizer.nfc"] = True
            vocabulary.remarks.note(
                "The tokenizer composes accents (NFC). Give older builds of llama.cpp composed text."
            )
        else:
            vocabulary.lacks(step)
    words = (text for number, text in enumerate(vocabulary.texts) if number not in vocabulary.added)
    if not (splittings := splittings_of(vocabulary.definition.get("pre_tokenizer"), words)):
        vocabulary.differ("llama.cpp has no pre-tokenizer that splits text as this tokenizer's does.")
        return keys | {"pre": "default"}
    ignores = bool(vocabulary.model.get("ignore_merges"))
    best = max(splittings, key=lambda each: each.ignores_merges == ignores)
    if best.ignores_merges != ignores and (word := next(_unmerged(vocabulary), None)):
        vocabulary.differ(
            f"With this pre-tokenizer llama.cpp has no ignore_merges={ignores}, as {word!r:.40} needs."
        )
    return keys | {"pre": best.names.split()[0]}


def _unmerged(vocabulary: Vocabulary) -> Iterator[str]:
    """Gives the tokens that their own text does not merge to. Only for them does `ignore_merges` matter."""
    ranks = {merge: rank for rank, merge in enumerate(vocabulary.merges())}
    for word in vocabulary.words():
        parts = list(word)
        while len(parts) > 1:
            rank, at = min(
                (ranks.get(f"{a} {b}", len(ranks)), at) for at, (a, b) in enumerate(pairwise(parts))
            )
            if rank == len(ranks):
                yield word
                break
            parts[at : at + 2] = [parts[at] + parts[at + 1]]


def _spaces(vocabulary: Vocabulary, steps: Sequence[dict[str, Any]]) -> bool:
    """Tells whether a space is put before a text. These steps may do nothing but mark spaces."""
    has_prefix = are_marked = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": mark} if mark == SPACE:
                has_prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if mark == SPACE:
                are_marked = True
            case {"type": "Split", "pattern": {"String": " "}} if are_marked:
                pass
            case {"type": "Metaspace", "replacement": mark} if mark == SPACE:
                are_marked = True
                has_prefix |= step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True)
                if step.get("split", True) and any(SPACE in word[1:] for word in vocabulary.words()):
                    vocabulary.lacks(step)
            case _:
                vocabulary.lacks(step)
    if not are_marked:
        vocabulary.differ("This tokenizer works neither on bytes nor on SentencePiece's marks for spaces.")
    return has_prefix


def _sentence_piece(vocabulary: Vocabulary, architecture: str, adds_start: bool) -> dict[str, Any]:
    steps, model = vocabulary.steps("normalizer", "pre_tokenizer"), vocabulary.model
    has_prefix = _spaces(vocabulary, steps)
    is_normalised = any(token.get("normalized") for token in vocabulary.added.values())
    if has_prefix and (is_normalised or any(step.get("type") == "Metaspace" for step in steps)):
        # Text follows a special token in every turn of a chat, and seldom otherwise.
        (vocabulary.differ if vocabulary.is_for_chat else vocabulary.remarks.note)(_OTHER_SPACES)
    if not model.get("byte_fallback") or not set(BYTE_TEXTS) <= set(vocabulary.texts):
        vocabulary.differ(
            "llama.cpp fails on a character that this tokenizer has no token for: it has no bytes."
        )
    keys = {"model": "llama", "pre": "default", "add_space_prefix": has_prefix}
    if "scores" in model:
        return keys | {"scores": _scores(model["scores"], vocabulary)}
    merges, words = vocabulary.merges(), vocabulary.words()
    # Gemma 4's kind goes by the merges themselves, but always starts a text with a token and splits it into lines.
    can_list_merges = (
        adds_start and not has_prefix and not any("\n" in word and word.strip("\n") for word in words)
    )
    # SentencePiece joins any two neighbours that make a token, and the best token first.
    stray = next(joins(words, but=set(merges)), None)
    if can_list_merges and (stray or architecture == "gemma4"):
        return {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    if stray:
        vocabulary.differ(
            f"llama.cpp would join {some(map(repr, stray))}, for which this tokenizer has no merge."
        )
    ranks = {merge.replace(" ", ""): -rank for rank, merge in reversed(list(enumerate(merges)))}
    return keys | {"scores": _scores([ranks.get(text, _NEVER) for text in vocabulary.texts], vocabulary)}


def joins(words: dict[str, int], but: Container[str] = ()) -> Iterator[tuple[str, str]]:
    """Gives each two words that make another."""
    for word in words:
        for cut in range(1, len(word)):
            if (
                (left := word[:cut]) in words
                and (right := word[cut:]) in words
                and f"{left} {right}" not in but
            ):
                yield left, right


def _scores(scores: Sequence[Any], vocabulary: Vocabulary) -> Any:
    if not all(type(score) in (int, float) for score in scores):
        raise ReloomError("The tokenizer's scores must be numbers.")
    return np.array([*scores, *[_NEVER] * len(vocabulary.texts)][: len(vocabulary.texts)], FLOAT32)


def _unigram(vocabulary: Vocabulary) -> dict[str, Any]:
    keys, rest = dict[str, Any](model="t5", pre="default", remove_extra_whitespaces=False), []
    for step in vocabulary.steps("normalizer", "pre_tokenizer"):
        match step:
            case {"type": "Precompiled", "precompiled_charsmap": str(table)}:
                try:
                    keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), BYTE)
                except binascii.Error:
                    raise ReloomError("The tokenizer's precompiled_charsmap is not in base 64.") from None
            case {"type": "WhitespaceSplit" | "Strip"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}}:
                keys["remove_extra_whitespaces"] = True
            case _:
                rest.append(step)
    if vocabulary.model.get("byte_fallback"):
        vocabulary.differ("llama.cpp's unigram tokenizer does not fall back on bytes.")
    scores = [listed(entry)[-1] if entry else None for entry in listed(vocabulary.model.get("vocab"))]
    return keys | {"add_space_prefix": _spaces(vocabulary, rest), "scores": _scores(scores, vocabulary)}


def _word_piece(vocabulary: Vocabulary) -> dict[str, Any]:
    """It also respells the texts: llama.cpp marks where a word starts, and not where it goes on."""
    match vocabulary.steps("normalizer", "pre_tokenizer"):
        case [{"type": "BertNormalizer", "lowercase": True} as normal, {"type": "BertPreTokenizer"}] if (
            not any(
                normal.get(key) is False for key in ("strip_accents", "handle_chinese_chars", "clean_text")
            )
        ):
            pass
        case _:
            vocabulary.differ(
                "llama.cpp's WordPiece is that of an uncased BERT: it lowers case and strips accents."
            )
    if "\u1161" in "".join(vocabulary.texts):
        vocabulary.remarks.note("llama.cpp's WordPiece keeps only the first letter of each Korean syllable.")
    inner = str(vocabulary.model.get("continuing_subword_prefix", "##"))
    for word, number in vocabulary.words().items():
        vocabulary.texts[number] = (
            word[len(inner) :] if word.startswith(inner) and word != inner else SPACE + word
        )
    return {"model": "bert", "pre": "default"}
