"""The options that every command that reads a checkpoint takes."""

import json
from typing import Annotated, Any

import typer

from reloom.errors import ReloomError

From = Annotated[
    str | None, typer.Option("--from", metavar="LAYOUT", help="The source's layout. Detected if not given.")
]
Config = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|FOLDER|HUB_ID", help="A Hugging Face config, which overrides the checkpoint's."
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting, by its Hugging Face key. Repeatable."),
]
Drop = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Tensors to leave out, by stored name or role. Repeatable."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_PYTHON_WORDS = {"true": True, "false": False, "none": None}


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    """Each value is JSON if it can be, and otherwise text."""
    settings = {}
    for pair in pairs or []:
        key, _, text = (word.strip() for word in pair.partition("="))
        if not key or not text:
            raise ReloomError(f"--set {pair} should be KEY=VALUE, such as vocab_size=32000.", code="usage")
        try:
            settings[key] = json.loads(text)
        except (ValueError, RecursionError):
            settings[key] = _PYTHON_WORDS.get(text.lower(), text)
    return settings
