"""Writes the table of docs/differences.md from the code, or with --check fails if it is out of date."""

import re
import sys
from pathlib import Path

import reloom.converting  # noqa: F401  Its modules declare the differences.
from reloom.model.deferred import import_deferred
from reloom.model.remarks import DIFFERENCES

FILE = Path(__file__).parents[1] / "docs" / "differences.md"
HEAD = "| Name | Means | What settles it |\n|---|---|---|\n"

import_deferred()
rows = "".join(f"| `{name}` | {kind.means} | {kind.remedy} |\n" for name, kind in sorted(DIFFERENCES.items()))
old = FILE.read_text()
new = re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: HEAD + rows, old)
if "--check" not in sys.argv:
    FILE.write_text(new)
elif new != old or HEAD not in old:
    sys.exit("The table of differences is out of date. Run scripts/difference_table.py.")
