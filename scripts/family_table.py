#!/usr/bin/env python3
"""Rewrites the tables of families in the README and docs/families.md. With --check, fails if one is out of date.

A family counts as run only if tests/released holds the hashes of a conversion of it, which are recorded once a judge
has passed that conversion.
"""

import json
import re
import sys
from pathlib import Path

from reloom.families import FAMILIES
from reloom.layouts.registry import LAYOUTS

ROOT = Path(__file__).parents[1]
BRIDGES = 71  # calls of register_bridge in Megatron-Bridge 0.8.0
MEGATRON = LAYOUTS["megatron"].families
RECORDED = json.loads((ROOT / "tests" / "released" / "judged.json").read_text())


def judge(name):
    """By the family's own recipe, or else by the first variant of it that converts."""
    variants = (key for key in sorted(RECORDED) if re.fullmatch(rf"{name}(-\w+)? to megatron", key))
    files = RECORDED.get(next(variants, None))
    if files is None:
        return "not run"
    return "Megatron-Bridge" if any(file.endswith("run_config.yaml") for file in files) else "Megatron-LM"


def by_layout():
    by_families = {}
    for layout in sorted(LAYOUTS.values(), key=lambda layout: (-len(layout.families), not layout.write)):
        name = f"`{layout.name}`" + ("" if layout.write else " (read only)")
        if not layout.adapter:
            by_families.setdefault(tuple(layout.families), []).append(name)
    rows = [f"| {', '.join(names)} | {summary(families)} |\n" for families, names in by_families.items()]
    return "| Layout | Families |\n|---|---|\n" + "".join(rows)


def summary(families):
    if "*" in families:
        return f"[{len(families) - 1} families](docs/families.md), and any other under its own names"
    if set(families) == set(FAMILIES):
        return f"all {len(families)} families"
    if families == tuple(LAYOUTS["gguf"].families):
        return f"[{len(families)} families](docs/layouts/gguf.md#families), all run in the real llama.cpp"
    if families != tuple(MEGATRON):
        return ", ".join(families)
    vision = sum(FAMILIES[name].text is not None for name in families)
    run = sum(judge(name) != "not run" for name in families)
    return (
        f"[{len(families)} families](docs/families.md), {vision} of them with a vision tower; {run} were run in the "
        f"real framework. Megatron-Bridge 0.8.0 has {BRIDGES} bridges"
    )


def by_family():
    def others(name):
        layouts = (
            layout
            for layout in LAYOUTS.values()
            if name in layout.families and len(layout.families) < len(FAMILIES)
        )
        return ", ".join(
            f"`{layout.name}`" for layout in layouts if not layout.name.startswith(("megatron", "gguf-"))
        )

    rows = [
        f"| `{name}` | {'yes' if FAMILIES[name].text else ''} | {judge(name) if name in MEGATRON else 'no layout'} "
        f"| {others(name)} |\n"
        for name in sorted(FAMILIES)
    ]
    return "| Family | Vision | Megatron formats, run in | Other layouts |\n|---|---|---|---|\n" + "".join(
        rows
    )


for file, table in ((ROOT / "README.md", by_layout()), (ROOT / "docs" / "families.md", by_family())):
    old = file.read_text()
    new, found = re.subn(re.escape(table.partition("\n")[0]) + r"\n(\|.*\n)*", table, old)
    if "--check" not in sys.argv:
        file.write_text(new)
    elif new != old or not found:
        sys.exit(f"The table of families in {file.name} is out of date. Run scripts/family_table.py.")
