"""Rebuilds tokenizer.json and the files beside it from a GGUF file's keys."""

import base64
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from reloom.errors import ReloomError
from reloom.layouts.gguf.differences import OTHER_TOKENIZER
from reloom.layouts.gguf.tokenizer import keys as names
from reloom.layouts.gguf.tokenizer.definitions import ONE_SPACE, TO_SPACE_MARKS, Definition
from reloom.layouts.gguf.tokenizer.keys import CONTROL, NORMAL, PREFIX, SPACE, UNKNOWN, UNUSED, USER_DEFINED
from reloom.layouts.gguf.tokenizer.models import joins
from reloom.layouts.gguf.tokenizer.splitting import BYTE_LEVEL, SPLITTINGS, pre_tokenizer_for
from reloom.model.remarks import Remarks
from reloom.model.tokens import MORE_TEMPLATES, TEMPLATE, TOKENIZER_CONFIG

_LONGEST_PIECE = 256  # characters; SentencePiece's are far shorter, and finding merges takes the square
_TEMPLATE_NAME = re.compile(rf"{re.escape(names.TEMPLATE)}\.(\w{{1,64}})", re.ASCII)
# These add a start token unless a key says otherwise.
_ADD_START = (
    "llama",
    "gemma4",
    "bert",
    "llama-bpe",
    "llama3",
    "llama-v3",
    "tekken",
)


def special_ids(keys: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    """Gives those that a config states."""

    def ids(*own: str) -> list[int]:
        return list(dict.fromkeys(n for key in own if type(n := keys.get(key)) is int and n >= 0))

    found = {
        "bos_token_id": ids(PREFIX + "bos_token_id"),
        "eos_token_id": ids(*(PREFIX + key for key in names.END_KEYS)),
        "pad_token_id": ids(PREFIX + "padding_token_id"),
    }
    if start := ids(f"{architecture}.decoder_start_token_id"):
        found["decoder_start_token_id"] = start
    return {key: own if len(own) > 1 else next(iter(own), None) for key, own in found.items()}


def tokenizer_files(keys: Mapping[str, Any], remarks: Remarks) -> dict[str, Any]:
    own = {key.removeprefix(PREFIX): value for key, value in keys.items() if key.startswith(PREFIX)}
    kind, pre, texts = str(own.get("model")), str(own.get("pre")), own.get("tokens")
    if not isinstance(texts, list) or not texts:
        return {}
    own.setdefault("bos_token_id", own.get("cls_token_id"))  # Older files of BERT have this name for it.
    types = _numbers(own, "token_type", NORMAL)
    ids = {
        role: n for role, key in names.ROLES.items() if type(n := own.get(key)) is int and 0 <= n < len(texts)
    }
    if (definition := _definition(own, types, ids)) is None:
        remarks.differ(
            OTHER_TOKENIZER,
            f"reloom cannot rebuild the file's tokenizer, {kind:.40} with the pre-tokenizer {pre:.40}. "
            "--config FOLDER or --config HUB_ID brings along that model's.",
        )
        return {}
    strips = re.search("phi-?3", str(keys.get("general.name")).lower())
    added = [
        {"id": number, "content": text, "special": own_type != USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"rstrip": bool(strips) and text not in names.UNSTRIPPED}
        for number, (text, own_type) in enumerate(zip(texts, types, strict=True))
        if own_type in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    adds_start = _flag(own, "add_bos_token", kind in _ADD_START or pre in _ADD_START) or kind == "gemma4"
    adds_end = kind == "bert" or _flag(own, "add_eos_token", kind == "t5")
    start = ids.get("bos_token") if adds_start else None
    end = ids.get("sep_token" if kind == "bert" else "eos_token") if adds_end else None
    config = {
        "cls_token" if (kind, role) == ("bert", "bos_token") else role: texts[n] for role, n in ids.items()
    }
    more = {named[1]: keys[named[0]] for named in map(_TEMPLATE_NAME.fullmatch, keys) if named}
    templates = {
        TEMPLATE: keys.get(names.TEMPLATE),
        **{f"{MORE_TEMPLATES}{name}.jinja": more[name] for name in more},
    }
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": added,
            **definition,
            **_affixes(texts, start, end),
        },
        TOKENIZER_CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", **config},
        **{name: text for name, text in templates.items() if isinstance(text, str) and text},
    }


def _flag(own: Mapping[str, Any], key: str, usual: bool) -> bool:
    return value if type(value := own.get(key)) is bool else usual


def _numbers(own: Mapping[str, Any], key: str, usual: float) -> list[Any]:
    values = own.get(key, np.full(len(own["tokens"]), usual))
    if not isinstance(values, np.ndarray) or len(values) != len(own["tokens"]):
        raise ReloomError(f"The key {PREFIX}{key} must have a number for each token.", code="damaged")
    return list(np.nan_to_num(values).tolist())


def _definition(own: Mapping[str, Any], types: list[int], ids: Mapping[str, int]) -> Definition | None:
    kind, texts = str(own.get("model")), own["tokens"]
    # Rows that only pad the embedding come last, and are no tokens.
    count = max((number + 1 for number, own_type in enumerate(types) if own_type != UNUSED), default=0)
    vocabulary = {text: number for number, text in enumerate(texts[:count])}
    unknown = texts[ids["unk_token"]] if "unk_token" in ids else None
    merges = own["merges"] if isinstance(own.get("merges"), list) else None
    if kind == "gpt2":
        splitting = next((each for each in SPLITTINGS if str(own.get("pre")) in each.names.split()), None)
        if splitting is None or merges is None:
            return None
        return {
            "normalizer": {"type": "NFC"} if _flag(own, "normalizer.nfc", False) else None,
            "pre_tokenizer": pre_tokenizer_for(splitting),
            "decoder": BYTE_LEVEL,
            "model": {
                "type": "BPE",
                "ignore_merges": splitting.ignores_merges,
                "vocab": vocabulary,
                "merges": merges,
            },
        }
    if kind == "bert":
        return _word_piece(vocabulary, types, unknown)
    if kind == "t5":
        return _unigram(own, count, ids.get("unk_token"))
    if kind == "llama":
        words = {t: n for t, n in vocabulary.items() if types[n] == NORMAL and len(t) <= _LONGEST_PIECE}
        scores = _numbers(own, "scores", 0.0)
        pairs = sorted(
            joins(words), key=lambda pair: (-scores[words[pair[0] + pair[1]]], *map(words.get, pair))
        )
        merges = [" ".join(pair) for pair in pairs]
    if kind not in ("llama", "gemma4") or merges is None:
        return None
    has_prefix = kind == "llama" and _flag(own, "add_space_prefix", True)
    steps = [{"type": "Prepend", "prepend": SPACE}] * has_prefix + [TO_SPACE_MARKS]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": unknown,
            "byte_fallback": True,
            "vocab": vocabulary,
            "merges": merges,
        },
    }


def _word_piece(vocabulary: Mapping[str, int], types: list[int], unknown: str | None) -> Definition:
    def respelt(text: str, number: int) -> str:
        return text if types[number] != NORMAL else text[1:] if text.startswith(SPACE) else f"##{text}"

    flags = dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), True)
    return {
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **flags},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "unk_token": unknown or "[UNK]", "continuing_subword_prefix": "##"}
        | {
            "max_input_chars_per_word": 100,
            "vocab": {respelt(*pair): pair[1] for pair in vocabulary.items()},
        },
    }


def _unigram(own: Mapping[str, Any], count: int, unknown: int | None) -> Definition:
    steps: list[dict[str, Any]] = []
    if isinstance(table := own.get("precompiled_charsmap"), np.ndarray):
        steps.append(
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table.tobytes()).decode()}
        )
    if _flag(own, "remove_extra_whitespaces", False):
        steps += [{"type": "Strip", "strip_left": True, "strip_right": True}, ONE_SPACE]
    scheme = "always" if _flag(own, "add_space_prefix", False) else "never"
    marks = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    pieces = list(zip(own["tokens"], _numbers(own, "scores", 0.0), strict=True))[:count]
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": marks,
        "decoder": marks,
        "model": {"type": "Unigram", "unk_id": unknown, "vocab": pieces},
    }


def _affixes(texts: list[str], start: int | None, end: int | None) -> Definition:
    def template(text: str, type_id: int, before: int | None) -> list[dict[str, Any]]:
        first, last = (
            [] if n is None else [{"SpecialToken": {"id": texts[n], "type_id": type_id}}]
            for n in (before, end)
        )
        return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

    special = {
        texts[n]: {"id": texts[n], "ids": [n], "tokens": [texts[n]]} for n in (start, end) if n is not None
    }
    single = template("A", 0, start)
    pair = single + template("B", 1, start if end is None else None)
    return {
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": pair,
            "special_tokens": special,
        }
    }
