"""`reloom layouts`."""

import textwrap

from reloom.cli.arguments import Json
from reloom.cli.output import say, say_json


def layouts(json: Json = False) -> None:
    """List the layouts, and the model families that each reads and writes."""
    from reloom.families.plugins import plugins
    from reloom.layouts.registry import LAYOUTS

    listed = [LAYOUTS[name] for name in sorted(LAYOUTS)]
    if json:
        say_json(
            {
                layout.name: {
                    "summary": layout.summary,
                    "writes": bool(layout.write),
                    "families": layout.families,
                }
                for layout in listed
            }
        )
        return
    for layout in listed:
        say(f"{layout.name} ({'read and write' if layout.write else 'read only'}): {layout.summary}")
        families = ", ".join(
            "any other, under its own names" if name == "*" else name for name in layout.families
        )
        say(
            textwrap.fill(
                families, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
            )
        )
    for name, plugin in plugins().items():
        say(f"The package {plugin.package} adds the family {name}.")
