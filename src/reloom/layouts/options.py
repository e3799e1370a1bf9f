"""How a layout declares its options. The flags of `reloom convert` and its Python keywords derive from these."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError

MAX_COUNT = 1 << 16  # of ranks on one axis, and of the multiple that a vocabulary is padded to

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


@dataclass(frozen=True)
class Option:
    name: str  # the Python keyword; `for_` is the flag `--for`
    metavar: str
    help: str
    parse: Callable[[str, Any], object]  # from the flag and what the user gave, to what the writer gets
    kind: type = str  # as the command line reads it; `bool` takes no value

    @property
    def flag(self) -> str:
        return flag_of(self.name)


class Options:
    """What a writer is given. An option that the user did not give is None."""

    def __init__(self, **given: object) -> None:
        vars(self).update(given)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return None


def flag_of(name: str) -> str:
    return "--" + name.strip("_").replace("_", "-")


def count(name: str, help: str) -> Option:
    return Option(name, "N", help, lambda flag, value: require_count(flag, value, MAX_COUNT), int)


def switch(name: str, help: str) -> Option:
    return Option(name, "", help, lambda flag, value: True, bool)


def choice(name: str, words: tuple[str, ...], help: str) -> Option:
    def parse(flag: str, value: object) -> object:
        if value not in words:
            raise ReloomError(f"{flag} {value} is neither {' nor '.join(words)}.", code="usage")
        return value

    return Option(name, "NAME", help, parse)


def require_count(flag: str, value: object, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ReloomError(f"{flag} must be a whole number from 1 to {most:,}, not {value!r}.", code="usage")
    return value


def _parse_size(flag: str, size: int | str) -> int:
    """Bytes from `5GB`, `500 MiB` or a number."""
    match = _SIZE.fullmatch(str(size).strip())
    power = " kmgt".index((match[2] or " ").lower()) if match else 0
    total = int(float(match[1]) * (1024 if match[3] else 1000) ** power) if match else 0
    if not total:
        raise ReloomError(f"{flag} {size} is not a size such as 5GB or 500MiB.", code="usage")
    return total


MAX_SHARD_SIZE = Option("max_shard_size", "SIZE", "Largest file of weights [5GB].", _parse_size)
PAD_VOCAB_MULTIPLE = count(
    "pad_vocab_multiple", "Pad the vocabulary to a multiple of N (in Megatron, N x TP)."
)
