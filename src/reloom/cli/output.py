"""Prints text that came from users' files as text: no markup is read, and no control character passes."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from reloom.errors import some

DIFFERENT, REFUSED, FAULT, INTERRUPTED, CLOSED_PIPE = 1, 2, 3, 130, 141  # exit codes


def printable(text: object) -> str:
    """Gives one line, with each control character spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def pasteable(path: str) -> str:
    """Gives one word for a shell. What a terminal cannot show is spelt in bytes, as bash and zsh read them."""
    encoding = sys.stdout.encoding
    if path.isprintable() and path.encode(encoding, "replace").decode(encoding) == path:
        return shlex.quote(path)
    spelt = (chr(b) if 32 <= b < 127 and chr(b) not in "'\\" else f"\\{b:03o}" for b in os.fsencode(path))
    return f"$'{''.join(spelt)}'"


def say(text: str = "", error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    lines = "\n".join(map(printable, text.split("\n")))
    print(lines.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_json_line(value: object) -> None:
    print(json.dumps(value), flush=True)


def say_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Prints aligned columns that are never wrapped or cut, so that names can be searched and copied."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def say_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"Warning: {printable(warning)}", error=True)


def by_reason(dropped: Mapping[str, str], most: int = 6) -> list[str]:
    """Gives a line for each of the first few reasons, with some of its names."""
    groups: dict[str, list[str]] = {}
    for name, reason in dropped.items():
        groups.setdefault(reason, []).append(name)
    lines = [printable(f"{some(names, 3)} ({reason})") for reason, names in groups.items()]
    return (
        lines if len(lines) <= most else [*lines[:most], f"and more, for {len(lines) - most} other reasons"]
    )


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """Gives a callback that draws on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (
        progress.BarColumn,
        progress.DownloadColumn,
        progress.TransferSpeedColumn,
        progress.TimeRemainingColumn,
    )
    bar = progress.Progress(
        "{task.description}",
        *(column() for column in columns),
        console=console.Console(stderr=True),
        transient=True,
    )
    tasks: dict[tuple[str, int], progress.TaskID] = {}

    def update(step: str, done: int, total: int) -> None:
        if (step, total) not in tasks:
            bar.start()  # not earlier: a download draws bars of its own
            tasks[step, total] = bar.add_task(step, total=total)
        bar.update(tasks[step, total], completed=done)

    try:
        yield update
    finally:
        bar.stop()
