"""The `reloom` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import errno
import gc
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from reloom.cli.convert import convert
from reloom.cli.diff import diff
from reloom.cli.fusion import fusable
from reloom.cli.inspect import inspect
from reloom.cli.layouts import layouts
from reloom.cli.making import edit, extract, merge
from reloom.cli.output import CLOSED_PIPE, DIFFERENT, FAULT, INTERRUPTED, REFUSED, say, say_json_line
from reloom.cli.verify import verify
from reloom.cli.writing import WithLayoutOptions
from reloom.errors import ReloomError

_OF_PRINTING = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
_WRITERS = (convert, merge, edit, extract)
_COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command for command in (*_WRITERS, inspect, diff, verify, layouts, fusable)
}


def _app(first_word: str) -> typer.Typer:
    """It has only the command that is named, as building each takes some milliseconds."""
    app = typer.Typer(
        help="Move a transformer's weights between frameworks' layouts, and prove it is the same model.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_before_any_command)
    for command in [_COMMANDS[first_word]] if first_word in _COMMANDS else _COMMANDS.values():
        app.command(cls=WithLayoutOptions if command in _WRITERS else None)(command)
    return app


def _say_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"reloom {version('reloom')}")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_say_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    for name in [name for name in ("stdin", "stdout", "stderr") if getattr(sys, name) is None]:
        setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115  Or a file of the output would get its descriptor.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # never used, yet its threads spin when numpy loads
    # A plan is millions of objects and no cycles; scanning them often would take a third of the time.
    gc.set_threshold(2_000_000)
    try:
        status = _run()
        sys.stdout.flush()
    except OSError as error:  # of printing: every other is a refusal by now
        status = CLOSED_PIPE if isinstance(error, BrokenPipeError) else REFUSED
        with suppress(OSError):
            if status == REFUSED:
                say(f"reloom: The result cannot be printed: {error.strerror}.", error=True)
        for descriptor in (1, 2):  # or Python would fail again as it exits, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    gc.freeze()  # or Python would scan every module and the whole plan as it exits
    sys.exit(status)


def _run() -> int:
    """Gives the exit status. Python and typer both use 1 for any failure, and here it means "different" alone."""
    try:
        _app("".join(sys.argv[1:2]))()
    except SystemExit as stop:
        cause = stop.__context__
        if isinstance(cause, OSError):
            raise cause from None
        if stop.code == REFUSED and hasattr(cause, "format_message"):
            _say_as_json(ReloomError(cause.format_message(), code="usage"))  # type: ignore[union-attr]
        if stop.code == INTERRUPTED:
            _say_as_json(ReloomError("Interrupted.", code="interrupted"))
        return FAULT if stop.code == DIFFERENT and not hasattr(cause, "exit_code") else int(stop.code or 0)
    except ReloomError as refusal:
        # Indented, so that a line feed in a file's text cannot start a line that seems to be another's.
        say(f"reloom: {refusal}".replace("\n", "\n  "), error=True)
        _say_as_json(refusal)
        return REFUSED
    except Exception as error:
        if isinstance(error, OSError) and error.filename is None and error.errno in _OF_PRINTING:
            raise
        traceback.print_exc()
        _say_as_json(ReloomError(f"{type(error).__name__}: {error}", code="fault"))
        return FAULT
    return 0


def _say_as_json(refusal: ReloomError) -> None:
    if "--json" in sys.argv:
        say_json_line(refusal.as_dict())
