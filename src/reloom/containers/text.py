"""JSON and YAML files, read as plain data."""

import json
from collections import Counter
from typing import Any

from reloom.errors import ReloomError
from reloom.storage.location import MAX_NESTING, Location

MAX_JSON_VALUES = 10_000_000  # a tensor takes about 8 in a safetensors header


def read_json(file: Location) -> dict[str, Any]:
    parsed = parse_json(file.read_all(), file)
    # What the parser's own depth allows would overflow the stack of whatever copies or writes it.
    level: list[Any] = [parsed]
    for _ in range(MAX_NESTING):
        inner = (outer.values() if type(outer) is dict else outer for outer in level)
        level = [value for values in inner for value in values if type(value) in (dict, list)]
    if level:
        raise ReloomError(f"{file} is nested over {MAX_NESTING} deep.")
    return parsed


def parse_json(content: bytes, where: object) -> dict[str, Any]:
    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            key = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
            raise ReloomError(f"{where} has the key {key!r:.200} twice.")
        return result

    if len(content) > MAX_JSON_VALUES and sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
        raise ReloomError(f"{where} is past the limit of {MAX_JSON_VALUES:,} JSON values.", code="limit")
    try:
        parsed = json.loads(content, object_pairs_hook=without_duplicates)
    except (ValueError, RecursionError) as error:
        raise ReloomError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ReloomError(f"{where} should hold a JSON object, not a {type(parsed).__name__}.")
    return parsed


def json_bytes(value: object) -> bytes:
    # Only a lone surrogate cannot be encoded, and its backslash form is JSON's own escape.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def read_yaml(file: Location) -> dict[str, Any]:
    """Gives a YAML mapping of JSON's types. Nodes with any other tag, such as `!!python/object`, become None."""
    from reloom.containers.plain_yaml import load  # PyYAML is slow to import

    parsed = load(file)
    if not isinstance(parsed, dict):
        raise ReloomError(f"{file} should hold a YAML mapping, not a {type(parsed).__name__}.")
    return parsed
