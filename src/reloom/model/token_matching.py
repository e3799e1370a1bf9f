"""Finds the tokens of one vocabulary in another by their text, whichever way each spells spaces and bytes."""

import json
import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from reloom.errors import ReloomError
from reloom.model.tokens import TOKENIZER_CONFIG, Tokens, listed, mapping

_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE spells each byte as one letter: a printable one as itself, and the others from U+0100 on.
_LETTERS = {byte: chr(byte) for byte in _PRINTED}
_LETTERS |= {byte: chr(256 + n) for n, byte in enumerate(sorted({*range(256)} - {*_PRINTED}))}
BYTE_OF_LETTER = {letter: byte for byte, letter in _LETTERS.items()}
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "\u2581"  # as SentencePiece spells it


class Vocabulary:
    def __init__(self, tokens: Tokens, rows: float = math.inf) -> None:
        """Tokens that were added past the model's `rows` are left out."""
        self.tokens, self.texts = tokens, {n: text for n, text in tokens.texts.items() if n < rows}
        definition = tokens.content("tokenizer.json")
        added = [mapping(token).get("id") for token in listed(definition.get("added_tokens"))]
        added += tokens.content("added_tokens.json").values()
        decoder = mapping(tokens.content(TOKENIZER_CONFIG).get("added_tokens_decoder"))
        self.added = {n for n in added if type(n) is int} | {n for n in self.texts if str(n) in decoder}
        steps = json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])
        if mapping(definition.get("model")).get("type") == "WordPiece" or "vocab.txt" in tokens.files:
            self.spelling = "word pieces"
        elif '"ByteLevel"' in steps or (not definition and "vocab.json" in tokens.files):
            self.spelling = "bytes"
        else:
            self.spelling = "characters"

    def bytes_of(self, number: int) -> bytes:
        text = self.texts[number]
        if number in self.added:
            return text.encode(errors="replace")
        if self.spelling == "bytes" and all(letter in BYTE_OF_LETTER for letter in text):
            return bytes(map(BYTE_OF_LETTER.__getitem__, text))
        if self.spelling == "word pieces":
            text = text[2:] if text.startswith("##") and text[2:] else f" {text}"
        elif byte := _ONE_BYTE.fullmatch(text):
            return bytes.fromhex(byte[1])
        return text.replace(_SPACE, " ").encode(errors="replace")

    def ids_in(self, other: "Vocabulary") -> dict[int, int]:
        """Gives the other's id for each token that it has too."""
        by_text = {text: n for n, text in other.texts.items()} if self.spelling == other.spelling else {}
        found = {}
        for number, text in self.texts.items():
            own, twin = (
                self.bytes_of(number),
                number if other.texts.get(number) == text else by_text.get(text),
            )
            if twin is not None and by_text and (other.bytes_of(twin) == own or twin == number):
                found[number] = twin
            elif own in other._by_bytes:
                found[number] = other._by_bytes[own]
        return found

    @cached_property
    def _by_bytes(self) -> Mapping[bytes, int]:
        """A character's own token comes before the fallback for its byte."""
        in_order = sorted(self.texts, key=lambda number: not _ONE_BYTE.fullmatch(self.texts[number]))
        return {self.bytes_of(number): number for number in in_order}

    def pieces_of(self, content: bytes, is_added: bool) -> list[int]:
        """Gives the ids that stand for this text here. An added token's text is split as any input is."""
        text = content.decode(errors="replace")
        if not is_added and self.spelling == "bytes":
            return [
                piece.id
                for piece in self._splitter.model.tokenize("".join(map(_LETTERS.__getitem__, content)))
            ]
        if text.encode() != content:
            return [self._by_bytes[byte] for n in content if (byte := bytes([n])) in self._by_bytes]
        if not is_added and self.spelling == "characters":
            return [piece.id for piece in self._splitter.model.tokenize(text.replace(" ", _SPACE))]
        return list(self._splitter.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _splitter(self) -> Any:
        from tokenizers import Tokenizer

        if not (definition := self.tokens.content("tokenizer.json")):
            raise ReloomError(
                "New tokens start from their pieces in the source's tokenizer.json, which it lacks. Save the "
                "tokenizer with transformers' `save_pretrained`, and name that folder with --config."
            )
        # Dropout would split the same text in several ways.
        model = {key: value for key, value in mapping(definition.get("model")).items() if key != "dropout"}
        added = [
            token
            for token in listed(definition.get("added_tokens"))
            if mapping(token).get("id") in self.texts
        ]
        own = {"model": model, "added_tokens": added, "padding": None, "truncation": None}
        try:
            return Tokenizer.from_str(json.dumps(definition | own))
        except Exception as error:  # The library raises nothing narrower.
            raise ReloomError(f"The source's tokenizer.json cannot be read: {error}") from None
