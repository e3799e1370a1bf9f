"""What the travelling files say about the vocabulary."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from reloom.model.model import Model
from reloom.opening.companions import VOCABULARIES, is_among, parsed
from reloom.storage.location import MAX_TEXT_BYTES
from reloom.tensor.lazy import Tensor

NO_TOKENIZER = (
    "The output has no tokenizer, as the source has none. "
    "--config FOLDER or --config HUB_ID brings along that model's."
)


def highest_token_id(companions: Mapping[str, Tensor], below: float = math.inf) -> int | None:
    """Of all that the tokenizer's files and generation_config.json use. A SentencePiece model is not read."""
    return max(
        (found for found in _token_ids(companions) if type(found) is int and found < below), default=None
    )


def _token_ids(companions: Mapping[str, Tensor]) -> Iterator[Any]:
    def content(name: str) -> dict[str, Any]:
        return _mapping(parsed(companions[name])) if name in companions else {}

    tokenizer = content("tokenizer.json")
    if vocabulary := _mapping(tokenizer.get("model")).get("vocab") or content("vocab.json"):
        yield from range(len(vocabulary)) if isinstance(vocabulary, list) else _mapping(vocabulary).values()
    elif (lines := companions.get("vocab.txt")) and lines.size <= MAX_TEXT_BYTES:
        yield from range(len(lines.read().tobytes().rstrip(b"\r\n").splitlines()))
    yield from (_mapping(token).get("id") for token in _listed(tokenizer.get("added_tokens")))
    yield from content("added_tokens.json").values()
    added = _mapping(content("tokenizer_config.json").get("added_tokens_decoder"))
    yield from (int(key) for key in added if key.isdecimal() and len(key) < 19)
    for key, value in content("generation_config.json").items():
        yield from _listed(value) if key.endswith("_token_id") else ()


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def lacks_tokenizer(model: Model) -> bool:
    config = model.hf_config()
    takes_tokens = "vocab_size" in config or "text_config" in config
    return takes_tokens and not any(
        is_among(name, (*VOCABULARIES, "tokenization_*.py")) for name in model.companions
    )
