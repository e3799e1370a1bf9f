"""Roles: the names that tensors have in no framework, such as `layers.3.attention.query.weight`."""

from typing import Literal, TypeAlias, get_args

Kind: TypeAlias = Literal["decoder", "encoder", "encoder-decoder"]
Part: TypeAlias = Literal["lm_head", "pooler", "next_sentence", "span_head", "sequence_head", "token_head"]

WORDS = "embedding.words.weight"
TOKEN_TYPES = "embedding.token_types.weight"
OUTPUT = "lm_head.output.weight"
OUTPUT_BIAS = "lm_head.output.bias"
VOCABULARY_ROLES = (WORDS, OUTPUT, OUTPUT_BIAS)
PARTS: tuple[Part, ...] = get_args(Part)


def part_of(role: str) -> Part | None:
    return next((part for part in PARTS if role.startswith(f"{part}.")), None)
