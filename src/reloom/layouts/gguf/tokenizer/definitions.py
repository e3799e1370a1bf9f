"""Gives any tokenizer in the form of tokenizer.json, from that file or from the older ones."""

import base64
import struct
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.gguf.tokenizer.keys import CONTROL, SPACE, UNKNOWN, USER_DEFINED
from reloom.model.tokens import TOKENIZER_CONFIG, Tokens, listed, mapping, parsed
from reloom.storage.location import MAX_TEXT_BYTES

Definition = dict[str, Any]

TO_SPACE_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
ONE_SPACE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}


def definition_of(tokens: Tokens) -> Definition | None:
    """It is None if the tokenizer is in a form that only its own code reads."""
    config = tokens.content(TOKENIZER_CONFIG)
    if "tokenizer.json" in tokens.files:  # It is large, so `tokens` is not to keep it.
        if not (found := mapping(parsed(tokens.files["tokenizer.json"]))):
            raise ReloomError(
                "tokenizer.json is not a JSON object. If it is a Git LFS pointer, run `git lfs pull`."
            )
    elif model := _bytes(tokens, "tokenizer.model") or _bytes(tokens, "spiece.model"):
        found = _sentence_piece(model, config)
    elif lines := _bytes(tokens, "vocab.txt").decode(errors="replace"):
        found = _word_piece(lines.rstrip("\n").replace("\r\n", "\n").split("\n"), config)
    elif "GPT2" in str(config.get("tokenizer_class", "GPT2")) and "merges.txt" in tokens.files:
        lines = _bytes(tokens, "merges.txt").decode(errors="replace")
        merges = [line for line in lines.splitlines() if line and not line.startswith("#version")]
        found = {"model": {"type": "BPE", "vocab": tokens.content("vocab.json"), "merges": merges}}
        found["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": config.get("add_prefix_space")}
    else:
        return None
    return {**found, "added_tokens": _added(tokens, found)} if found else None


def _bytes(tokens: Tokens, name: str) -> bytes:
    file = tokens.files.get(name)
    return file.read().tobytes() if file and file.size <= MAX_TEXT_BYTES else b""


def _added(tokens: Tokens, definition: Definition) -> list[dict[str, Any]]:
    decoder = mapping(tokens.content(TOKENIZER_CONFIG).get("added_tokens_decoder"))
    found = [
        *({"id": number, "content": text} for text, number in tokens.content("added_tokens.json").items()),
        *map(mapping, listed(definition.get("added_tokens"))),
        *(
            {**mapping(token), "id": int(key)}
            for key, token in decoder.items()
            if key.isdecimal() and len(key) < 19
        ),
    ]
    sound = (each for each in found if type(each.get("id")) is int and isinstance(each.get("content"), str))
    return list({each["id"]: each for each in sound}.values())


def _word_piece(words: list[str], config: dict[str, Any]) -> Definition:
    normalizer = {"type": "BertNormalizer", "lowercase": config.get("do_lower_case", True)}
    normalizer |= {"strip_accents": config.get("strip_accents")}
    normalizer |= {"handle_chinese_chars": config.get("tokenize_chinese_chars", True)}
    return {
        "model": {"type": "WordPiece", "vocab": {word: number for number, word in enumerate(words)}},
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }


def _sentence_piece(model: bytes, config: dict[str, Any]) -> Definition:
    """The numbers are those of the fields in SentencePiece's messages. A BPE gets `scores` in the place of merges."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    def fields(message: bytes) -> list[tuple[int, Any]]:
        found: Any = UnknownFieldSet(Empty.FromString(message))
        return [(each.field_number, each.data) for each in found]

    try:
        whole = fields(model)
        pieces = [dict(fields(data)) for number, data in whole if number == 1]
        trainer, normal = (dict(fields(dict(whole).get(number, b""))) for number in (2, 3))
        texts = [piece[1].decode(errors="replace") for piece in pieces]
        scores = [struct.unpack("<f", struct.pack("<I", piece.get(2, 0)))[0] for piece in pieces]
        table = base64.b64encode(normal.get(2, b"")).decode()
    except (DecodeError, KeyError, TypeError, AttributeError, struct.error):  # It may hold tiktoken's ranks.
        return {}
    added = [
        {"id": number, "content": text.replace(SPACE, " ") if kind == USER_DEFINED else text}
        | {"special": kind != USER_DEFINED}
        for number, (text, piece) in enumerate(zip(texts, pieces, strict=True))
        if (kind := piece.get(3)) in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    steps: list[dict[str, Any]] = [{"type": "Precompiled", "precompiled_charsmap": table}] if table else []
    steps += [ONE_SPACE] if normal.get(4, True) else []
    has_prefix = normal.get(3, True) and config.get("add_prefix_space") is not False
    steps += [{"type": "Prepend", "prepend": SPACE}] if has_prefix else []
    unknown = next((number for number, piece in enumerate(pieces) if piece.get(3) == UNKNOWN), None)
    own: dict[str, Any] = {"type": "Unigram", "vocab": [*map(list, zip(texts, scores, strict=True))]}
    if trainer.get(3, 1) != 1:
        own = {"type": "BPE" if trainer[3] == 2 else "WordLevel", "scores": scores}
        own["vocab"] = {text: number for number, text in enumerate(texts)}
    return {
        "model": own | {"unk_id": unknown, "byte_fallback": bool(trainer.get(35))},
        "normalizer": {"type": "Sequence", "normalizers": [*steps, TO_SPACE_MARKS]},
        "added_tokens": added,
    }
