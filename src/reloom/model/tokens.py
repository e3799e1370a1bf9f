"""What the files beside the weights say of the tokens: their ids, which are special, and the chat template."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from reloom.storage.location import MAX_TEXT_BYTES
from reloom.tensor.lazy import Tensor

_VOCABULARIES = """tokenizer.json tokenizer.model vocab.json vocab.txt vocab-src.json vocab-tgt.json spiece.model
    spm.model sentencepiece.model sentencepiece.bpe.model spm_char.model source.spm target.spm prophetnet.tokenizer
    tekken.json tiktoken.model qwen.tiktoken cl100k_base.tiktoken tokenizer.model.v1 tokenizer.model.v2
    tokenizer.model.v3 tokenizer.model.v7 tokenizer.model.v7m1"""
_BESIDE_THEM = """tokenizer_config.json special_tokens_map.json added_tokens.json merges.txt bpe.codes dict.txt
    emoji.json normalizer.json byte_maps.json entity_vocab.json target_vocab.json word_pronunciation.json
    word_shape.json chat_template.jinja"""
VOCABULARIES = frozenset(_VOCABULARIES.split())
TOKENIZER_FILES = VOCABULARIES.union(_BESIDE_THEM.split())
MORE_TEMPLATES = "additional_chat_templates/"
TOKENIZER_CONFIG, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
GENERATION_CONFIG, TEMPLATE = "generation_config.json", "chat_template.jinja"
NO_TOKENIZER = (
    "The output has no tokenizer, as the source has none. "
    "--config FOLDER or --config HUB_ID brings along that model's."
)


@dataclass(frozen=True)
class Tokens:
    """Each file is parsed once, and only if it is needed."""

    files: Mapping[str, Tensor] = field(default_factory=dict)
    _parsed: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def content(self, name: str) -> dict[str, Any]:
        if name not in self._parsed:
            self._parsed[name] = mapping(parsed(self.files[name])) if name in self.files else {}
        return self._parsed[name]

    @property
    def has_vocabulary(self) -> bool:
        return not VOCABULARIES.isdisjoint(self.files)

    @cached_property
    def texts(self) -> dict[int, str]:
        """Gives each token's text by its id."""
        tokenizer = self.content("tokenizer.json")
        vocabulary = (
            mapping(tokenizer.get("model")).get("vocab") or self.content("vocab.json") or self._pieces()
        )
        if isinstance(vocabulary, list):  # A unigram model has a score beside each text.
            vocabulary = [
                (number, text) for number, entry in enumerate(vocabulary) for text in listed(entry)[:1]
            ]
        else:
            vocabulary = [(number, text) for text, number in mapping(vocabulary).items()]
        decoder = mapping(self.content(TOKENIZER_CONFIG).get("added_tokens_decoder"))
        pairs = [
            *vocabulary,
            *((number, text) for text, number in self.content("added_tokens.json").items()),
            *((mapping(token).get("id"), text_of(token)) for token in listed(tokenizer.get("added_tokens"))),
            *(
                (int(key), text_of(token))
                for key, token in decoder.items()
                if key.isdecimal() and len(key) < 19
            ),
        ]
        return {number: text_of(text) or "" for number, text in pairs if type(number) is int}

    def _pieces(self) -> list[str]:
        if lines := self._bytes("vocab.txt"):
            return [line.decode(errors="replace") for line in lines.rstrip(b"\r\n").splitlines()]
        return (
            _sentence_pieces(model)
            if (model := self._bytes("tokenizer.model") or self._bytes("spiece.model"))
            else []
        )

    def _bytes(self, name: str) -> bytes:
        file = self.files.get(name)
        return file.read().tobytes() if file and file.size <= MAX_TEXT_BYTES else b""

    def special_text(self, role: str) -> str | None:
        """Gives the tokenizer's token for a role such as `eos_token`, from the file that transformers obeys."""
        config, older = self.content(TOKENIZER_CONFIG), self.content(SPECIAL_TOKENS)
        return text_of((config if "added_tokens_decoder" in config else config | older).get(role))

    def special_id(self, role: str) -> int | None:
        wanted = self.special_text(role)
        return (
            next((n for n, text in reversed(self.texts.items()) if text == wanted), None) if wanted else None
        )

    @cached_property
    def chat_template(self) -> Any:
        """Gives the tokenizer's. A processor may have another."""
        return self._bytes(TEMPLATE).decode(errors="replace") or self.content(TOKENIZER_CONFIG).get(
            "chat_template"
        )

    def highest_id(self, below: float = math.inf) -> int | None:
        generation = self.content(GENERATION_CONFIG)
        stated = (each for key in generation if key.endswith("_token_id") for each in listed(generation[key]))
        return max((n for n in (*self.texts, *stated) if type(n) is int and n < below), default=None)


def _sentence_pieces(model: bytes) -> list[str]:
    """The first field of SentencePiece's message lists the pieces, and the first field of a piece is its text."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    def firsts(message: bytes) -> list[bytes]:
        found: Any = UnknownFieldSet(Empty.FromString(message))
        return [each.data for each in found if each.field_number == 1 and isinstance(each.data, bytes)]

    try:
        return [b"".join(firsts(piece)).decode(errors="replace") for piece in firsts(model)]
    except DecodeError:  # Llama 3 keeps tiktoken's ranks under the same name.
        return []


def lacks_tokenizer(tokens: Tokens, config: Mapping[str, Any]) -> bool:
    takes_tokens = "vocab_size" in config or "text_config" in config
    return takes_tokens and not (tokens.has_vocabulary or "auto_map" in tokens.content(TOKENIZER_CONFIG))


def text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def parsed(content: Tensor) -> Any:
    """Gives a file's JSON, or None. One that is not JSON still travels, as the bytes that it is."""
    try:
        return json.loads(content.read().tobytes()) if content.size <= MAX_TEXT_BYTES else None
    except (ValueError, RecursionError):
        return None
