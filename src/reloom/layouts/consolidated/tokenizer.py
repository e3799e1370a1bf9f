"""Makes tokenizer.json from Meta's and Mistral's tokenizer files.

From Llama 3's ranks alone, transformers would build a tokenizer that has no special tokens and adds no start.
"""

import base64
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from reloom.layouts.gguf.tokenizer.definitions import definition_of
from reloom.layouts.gguf.tokenizer.keys import BYTE_TOKEN, CONTROL, NORMAL, PREFIX, USER_DEFINED
from reloom.layouts.gguf.tokenizer.models import joins
from reloom.layouts.gguf.tokenizer.reading import special_ids, tokenizer_files
from reloom.layouts.gguf.tokenizer.splitting import SPLITTINGS
from reloom.model.remarks import Remarks
from reloom.model.token_matching import BYTE_OF_LETTER
from reloom.model.tokens import TOKENIZER_CONFIG, Tokens, listed, mapping
from reloom.storage.location import MAX_TEXT_BYTES

TEKKEN = "tekken.json"

_LETTERS = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
_RANK_LINE = re.compile(rb"([A-Za-z0-9+/]{2,1024}={0,2}) ([0-9]{1,9})")
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
# These follow Llama 3's ranks, and the rest of the 256 are reserved.
_LLAMA3_SPECIALS = """begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id
    step_id start_header_id end_header_id eom_id eot_id python_tag image"""
# The first tekken.json files do not list their special tokens.
_FIRST_TEKKEN_SPECIALS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
    [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
    [/SYSTEM_PROMPT] [TOOL_CONTENT]"""


def native_file(tokens: Tokens) -> str | None:
    return next(
        (name for name in sorted(tokens.files) if name == TEKKEN or name.startswith("tokenizer.model")), None
    )


def for_transformers(
    tokens: Tokens, vocab_size: int, remarks: Remarks
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Gives the JSON of each file, and the special ids for the config. Both are empty if nothing is to be made."""
    if not (name := native_file(tokens)) or tokens.files.keys() & {"tokenizer.json", TOKENIZER_CONFIG}:
        return {}, {}
    own = _tekken(tokens.content(name)) if name == TEKKEN else _ranks(tokens, name) or _pieces(tokens, name)
    if not own or max(own["bos_token_id"], own["eos_token_id"], own.get("eot_token_id", 0)) >= vocab_size:
        remarks.note(
            f"reloom cannot make this model's tokenizer.json from {name}. --config FOLDER brings one along."
        )
        return {}, {}
    remarks.note(
        f"tokenizer.json is made from {name}, which has no chat template. "
        "--config FOLDER or --config HUB_ID brings along that model's tokenizer and template."
    )
    keys = {PREFIX + key: value for key, value in own.items()}  # GGUF describes the same three tokenizers.
    return tokenizer_files(keys, remarks), special_ids(keys, "")


def _byte_level(encoded: Sequence[Any], before: Sequence[str], after: Sequence[str]) -> dict[str, Any]:
    """tiktoken joins the pair that makes the token of the lowest rank."""
    try:
        words = [
            base64.b64decode(each, validate=True).decode("latin-1").translate(_LETTERS) for each in encoded
        ]
    except (ValueError, TypeError):
        return {}
    ranks = {word: rank for rank, word in enumerate(words)}
    pairs = sorted(joins(ranks), key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    return {
        "model": "gpt2",
        "tokens": [*before, *words, *after],
        "token_type": np.repeat([CONTROL, NORMAL, CONTROL], [len(before), len(words), len(after)]),
        "merges": [" ".join(pair) for pair in pairs],
    }


def _ranks(tokens: Tokens, name: str) -> dict[str, Any]:
    file, words = tokens.files[name], []
    for rank, line in enumerate(
        file.read().tobytes().strip().splitlines() if file.size <= MAX_TEXT_BYTES else ()
    ):
        if not (found := _RANK_LINE.fullmatch(line)) or int(found[2]) != rank:
            return {}
        words.append(found[1])
    specials = _LLAMA3_SPECIALS.split()
    specials += [f"reserved_special_token_{2 + n}" for n in range(256 - len(specials))]
    roles = {"bos": "begin_of_text", "eos": "end_of_text", "eom": "eom_id", "eot": "eot_id"}
    ids = {f"{role}_token_id": len(words) + specials.index(text) for role, text in roles.items()}
    own = _byte_level(words, [], [f"<|{text}|>" for text in specials]) if words else {}
    return own and own | ids | {"pre": "llama-bpe"}


def _tekken(content: dict[str, Any]) -> dict[str, Any]:
    config, entries = mapping(content.get("config")), listed(content.get("vocab"))
    size, reserved = config.get("default_vocab_size"), config.get("default_num_special_tokens")
    patterns = next(each.patterns for each in SPLITTINGS if each.names == "tekken")
    if type(size) is not int or type(reserved) is not int or [config.get("pattern")] != list(patterns):
        return {}
    named = [str(mapping(each).get("token_str")) for each in listed(content.get("special_tokens"))]
    named = named or _FIRST_TEKKEN_SPECIALS.split()
    if not len(named) <= reserved < size <= reserved + len(entries) <= 2 * len(entries) or not {
        "<s>",
        "</s>",
    } <= {*named}:
        return {}
    specials = named + [f"<SPECIAL_{n}>" for n in range(len(named), reserved)]
    roles = {"bos": "<s>", "eos": "</s>", "padding": "<pad>"}
    ids = {f"{role}_token_id": named.index(text) for role, text in roles.items() if text in named}
    own = _byte_level([mapping(each).get("token_bytes") for each in entries[: size - reserved]], specials, [])
    return own and own | ids | {"pre": "tekken"}


def _pieces(tokens: Tokens, name: str) -> dict[str, Any]:
    """Both firms' SentencePiece models are a BPE with bytes, which changes no character but the space."""
    found = definition_of(Tokens({"tokenizer.model": tokens.files[name]})) or {}
    model, steps = mapping(found.get("model")), listed(mapping(found.get("normalizer")).get("normalizers"))
    ids = mapping(model.get("vocab"))
    is_usual = model.get("type") == "BPE" and model["byte_fallback"] and len(ids) == len(model["scores"])
    if (
        not is_usual
        or [step["type"] for step in steps] != ["Prepend", "Replace"]
        or not {"<s>", "</s>"} <= ids.keys()
    ):
        return {}
    types = np.array([BYTE_TOKEN if _BYTE_PIECE.fullmatch(text) else NORMAL for text in ids])
    for token in found["added_tokens"]:
        types[token["id"]] = CONTROL if token["special"] else USER_DEFINED
    own = {"model": "llama", "tokens": list(ids), "scores": np.array(model["scores"]), "token_type": types}
    return own | {
        "bos_token_id": ids["<s>"],
        "eos_token_id": ids["</s>"],
        "unknown_token_id": model["unk_id"],
    }
