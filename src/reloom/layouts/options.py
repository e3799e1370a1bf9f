"""How a layout declares its options. The flags of `reloom convert` and its Python keywords derive from these."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError, require_count
from reloom.storage.location import Location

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


@dataclass(frozen=True, kw_only=True)
class Options:
    """What a writer is given. An option that the user did not give is None."""

    max_shard_size: int | None = None
    pad_vocab_multiple: int | None = None
    quantize: str | None = None
    like: Location | None = None
    tp: int | None = None
    pp: int | None = None
    vpp: int | None = None
    ep: int | None = None
    etp: int | None = None
    stage_layers: tuple[int, ...] | None = None
    impl: str | None = None
    grouped_gemm: bool | None = None
    for_: str | None = None
    global_batch_size: int | None = None
    titan_release: str | None = None
    unscanned: bool | None = None
    tokens_per_step: int | None = None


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


def _parse_size(flag: str, size: int | str) -> int:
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
