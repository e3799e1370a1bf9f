"""Measures the figures of docs/benchmarks.md, and writes them into it: `python -m benchmarks [PART]...`.

It takes about half an hour on two idle cores, 33 GB of the disk, and the peers that `scripts/test-frameworks` and
`benchmarks/fuse/install-peers` install.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile

from benchmarks.chart import DOCS
from benchmarks.measure import processor

PAGE = DOCS / "benchmarks.md"
# Each is a module with its arguments. What it prints stands in the page between two comments.
PARTS = {
    "table": "table",
    "megatron": "megatron llama",
    "disk": f"megatron --disk {tempfile.gettempdir()}",
    "real-size": f"real_size {tempfile.gettempdir()}",
    "maxtext": "maxtext",
    "planning": "planning",
    "s3": "s3",
    "dcp": "dcp weights state",
    "gguf": "gguf",
    "merge": "merge",
    "live": "live",
    "expert-choice": "expert_choice --dtypes float32",
    "fuse": "fuse",
}
_OF_A_FRAMEWORK = re.compile(r"^(\[|WARNING| >).*\n", re.MULTILINE)  # Its ranks log to the same stream.


def fill(part: str, text: str) -> None:
    page, found = re.subn(
        rf"(?s)(<!-- {part} -->\n).*?(<!-- end -->)",
        lambda marks: f"{marks[1]}\n{text.strip()}\n\n{marks[2]}",
        PAGE.read_text(),
    )
    if not found:
        raise SystemExit(f"{PAGE.name} has no place for {part}.")
    PAGE.write_text(page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} [all]")
    fill("processor", f"The figures are from {processor()}.")
    for part in parser.parse_args().parts or PARTS:
        command = [sys.executable, "-m", *f"benchmarks.{PARTS[part]}".split()]
        printed = subprocess.check_output(command, text=True, env=os.environ | {"REPEATS": "2"})
        printed = _OF_A_FRAMEWORK.sub("", printed)
        print(printed, flush=True)
        fill(part, printed)


if __name__ == "__main__":
    main()
