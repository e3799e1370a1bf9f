"""Regular expressions from a file, such as an adapter's rank_pattern, which must not be able to hang."""

import re
import time
from collections.abc import Mapping
from math import prod
from typing import Any

from reloom.errors import ReloomError

_PLAIN = re.compile(r"(\^?)((?:[\w.-]|\\\.)+)", re.ASCII)
_ANY = "\0"  # It stands where a plain pattern has a dot that is not escaped.
_MOST_OTHERS, _LONGEST, _MOST_REPEATS = 1000, 10_000, 10_000
_SECONDS = 5.0  # of the processor, for all names together


class Patterns:
    """Most are the plain names of modules, and are looked up. Only the others are tried one by one."""

    def __init__(self, key: str, values: Mapping[str, Any], owner: str = "The adapter's") -> None:
        self.key, self.values, self.seconds = f"{owner} {key}", list(values.values()), _SECONDS
        self.plain: dict[tuple[bool, str], int] = {}
        self.dots: dict[int, set[tuple[int, ...]]] = {}  # for each length, the places of such dots
        self.others: list[tuple[int, Any]] = []
        for number, pattern in enumerate(map(str, values)):
            if plain := _PLAIN.fullmatch(pattern):
                text = ".".join(part.replace(".", _ANY) for part in plain[2].split("\\."))
                self.plain.setdefault((bool(plain[1]), text), number)
                self.dots.setdefault(len(text), set()).add(tuple(n for n, c in enumerate(text) if c == _ANY))
            else:
                self.others.append((number, self._compiled(pattern)))
        if max([len(self.others), *map(len, self.dots.values())]) > _MOST_OTHERS:
            raise ReloomError(f"{self.key} is past the limit of {_MOST_OTHERS:,} patterns that are no names.")

    def _compiled(self, pattern: str) -> Any:
        import regex  # type: ignore[import-untyped]  # Unlike `re`, it can be given a time limit.

        whole = rf"(.*\.)?({pattern})$"
        try:
            repeats = (int(count[:20]) or 1 for count in re.findall(r"\{([0-9]+)", pattern))
            if len(pattern) > _LONGEST or prod(repeats) > _MOST_REPEATS:
                raise OverflowError("it is too long, or repeats too often")
            re.compile(whole)
            return regex.compile(whole)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ReloomError(f"{self.key} has the faulty pattern {pattern:.80}: {error}.") from None

    def first_for(self, name: str, default: Any) -> Any:
        """As in peft, a pattern must match the whole name or all that follows one of its dots."""
        first = len(self.values)
        for start in (0, *(place + 1 for place, letter in enumerate(name) if letter == ".")):
            for dots in self.dots.get(len(name) - start, ()):
                letters = list(name[start:])
                for place in dots:
                    letters[place] = _ANY
                keys = ((is_anchored, "".join(letters)) for is_anchored in (False, not start))
                first = min(first, *(self.plain.get(key, first) for key in keys))
        first = next(
            (number for number, each in self.others if number < first and self._matches(each, name)), first
        )
        return self.values[first] if first < len(self.values) else default

    def _matches(self, pattern: Any, name: str) -> bool:
        started = time.process_time()
        try:
            if self.seconds <= 0:
                raise TimeoutError
            return pattern.match(name, timeout=min(self.seconds, 1.0)) is not None
        except TimeoutError:
            raise ReloomError(f"{self.key} takes too long to match, at {pattern.pattern:.80}.") from None
        finally:
            self.seconds -= time.process_time() - started
