"""`reloom fusable`: the model types that `reloom.fuse` serves."""

import json
from typing import Annotated

import typer


def fusable(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the model types that reloom.fuse speeds up, and those it refuses."""
    from reloom.fusion.model_types import REFUSED, TABLE

    if as_json:
        supported = {
            name: {
                "kind": row.kind,
                "fused_layers": bool(row.stacks),
                "skips_padding": bool(row.stacks) and row.skips_padding,
                "excluded": dict(row.excluded),
            }
            for name, row in TABLE.items()
        }
        typer.echo(json.dumps({"supported": supported, "refused": REFUSED}, indent=2))
        return

    from rich.console import Console
    from rich.table import Table

    table = Table("Model type", "Kind", "What is fused", box=None, pad_edge=False)
    for name, row in TABLE.items():
        table.add_row(name, row.kind, row.summary)
    for name, reason in REFUSED.items():
        table.add_row(name, "refused", f"nothing: {reason}")
    Console(highlight=False).print(table)
