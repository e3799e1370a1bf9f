"""The `reloom` command. Each subcommand imports what it needs when it runs, so that `--help` is instant."""

import gc
import os
import sys

import typer

from reloom.cli.convert import WithLayoutOptions, convert
from reloom.cli.diff import diff
from reloom.cli.fusion import fusable
from reloom.cli.inspect import inspect
from reloom.cli.layouts import layouts
from reloom.cli.output import REFUSED, say
from reloom.cli.verify import verify
from reloom.errors import ReloomError

app = typer.Typer(
    help="Move a transformer's weights between frameworks' layouts, and prove it is the same model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=WithLayoutOptions)(convert)
for command in (
    inspect,
    diff,
    verify,
    layouts,
    fusable,
):
    app.command()(command)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # never used, yet its threads spin when numpy loads
    # A plan is millions of objects and no cycles; scanning them often would take a third of the time.
    gc.set_threshold(100_000)
    try:
        app()
    except ReloomError as refusal:
        # Indented, so that a line feed in a file's text cannot start a line that seems to be another's.
        say(f"reloom: {refusal}".replace("\n", "\n  "), error=True)
        sys.exit(REFUSED)
