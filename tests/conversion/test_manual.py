"""The manual and the command must name the same flags. tests/frameworks/guides runs the guides."""

import re
from pathlib import Path

import pytest

from tests.files import run_main

ROOT = Path(__file__).parents[2]
MANUAL = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


@pytest.mark.parametrize("command", ["convert", "merge", "edit", "extract", "inspect", "diff", "verify"])
def test_the_examples_use_real_flags_and_every_flag_is_described(command):
    flags = set(re.findall(r"(?m)^  (--[a-z-]+)", run_main(command, "--help")[1]))
    examples = re.findall(rf"(?m)^(?:\$ )?reloom {command} (?:.*\\\n)*.*", MANUAL)
    assert flags and examples
    assert set(FLAG.findall(" ".join(examples))) <= flags
    assert flags <= set(FLAG.findall(MANUAL))
