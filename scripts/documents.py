#!/usr/bin/env python3
"""Writes the parts of the manual that come from the code. With --check, it fails if one is out of date.

These are the tables of layouts, families, quantised formats and differences, and the Python reference. A family counts
as run only if tests/released holds the hashes of a conversion of it, which are recorded once a judge has passed it.
"""

import inspect
import json
import re
import sys
import textwrap
from importlib import import_module
from pathlib import Path

import reloom.converting
import reloom.making  # Its modules declare differences too.
from reloom.families import FAMILIES
from reloom.layouts.registry import LAYOUTS
from reloom.model.deferred import import_deferred
from reloom.model.remarks import DIFFERENCES
from reloom.quant import FORMATS, METHODS

ROOT = Path(__file__).parents[1]
BRIDGES = 71  # calls of register_bridge in Megatron-Bridge 0.8.0
PUBLIC = ("reloom", "reloom.nn", "reloom.extend", "reloom.bettertransformer")
NOT_CALLED = {"Model", "Report", "ReloomError", "Routing", "FusedForward", "Experts"}
NOT_CALLED |= {"BetterTransformer", "BetterTransformerManager"}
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
        return f"[{len(families)} families](docs/families.md), all run in the real llama.cpp"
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


def by_method():
    forms = {name: [each.reads[name] for each in FORMATS if name in each.reads] for name in METHODS}
    rows = [f"| `{name}` | {'; '.join(each)} |\n" for name, each in sorted(forms.items())]
    return "| `quant_method` | Forms |\n|---|---|\n" + "".join(rows)


def by_difference():
    import_deferred()
    rows = [f"| `{name}` | {kind.means} | {kind.remedy} |\n" for name, kind in sorted(DIFFERENCES.items())]
    return "| Name | Means | What settles it |\n|---|---|---|\n" + "".join(rows)


def call_of(name, thing):
    """Editors show the types, and here they would bury the names."""
    signature = inspect.signature(thing)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    bare = [each.replace(default=...) if len(repr(each.default)) > 40 else each for each in bare]
    call = name + str(signature.replace(parameters=bare, return_annotation=signature.empty))
    call = call.replace("=Ellipsis", "=...")
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```\n\n"


def python_reference():
    keywords = ", ".join(f"`{name}`" for name in reloom.converting.Keywords.__annotations__)
    page = "# Python reference\n\n`scripts/documents.py` writes this page from the docstrings of the public names.\n\n"
    page += "The `**keywords` of `convert`, `merge`, `edit` and `extract` are the [flags](cli.md#convert):\n"
    page += textwrap.fill(f"{keywords}.", 120) + "\n"
    for module in map(import_module, PUBLIC):
        page += f"\n## `{module.__name__}`\n"
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if callable(thing := getattr(module, name)):
                call = "" if name in NOT_CALLED else call_of(name, thing)
                text = inspect.getdoc(thing).replace("Args:\n", "")
                page += f"\n### `{name}`\n\n{call}" + re.sub(r"(?m)^    (\w+):", r"- `\1`:", text) + "\n"
    return page


def with_table(file, table):
    new, found = re.subn(
        re.escape(table.partition("\n")[0]) + r"\n(\|.*\n)*", lambda _: table, file.read_text()
    )
    if not found:
        sys.exit(f"{file.name} has lost its table.")
    return file, new


pages = [
    with_table(ROOT / "README.md", by_layout()),
    with_table(ROOT / "docs/families.md", by_family()),
    with_table(ROOT / "docs/quantised.md", by_method()),
    with_table(ROOT / "docs/differences.md", by_difference()),
    (ROOT / "docs/python.md", python_reference()),
]
for file, text in pages:
    if "--check" not in sys.argv:
        file.write_text(text)
    elif text != file.read_text():
        sys.exit(f"{file.name} is out of date. Run scripts/documents.py.")
