"""Runs conda-forge's llama.cpp on a file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.frameworks.environments import ENVIRONMENTS

HOME = ENVIRONMENTS / "llama_cpp"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "GGML_NO_BACKTRACE": "1"}


def _run(command, given=None):
    assert HOME.exists(), "run scripts/test-frameworks llama_cpp, which installs it"
    done = subprocess.run(
        list(map(str, command)), input=given, capture_output=True, env=os.environ | _ONE_THREAD, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-600:]
    return done.stdout


def ask(question, path, **arguments):
    """Gives the answer of that function of runtime.py."""
    command = [
        sys.executable,
        "-I",
        "-S",
        Path(__file__).with_name("runtime.py"),
        HOME / "lib/libmtmd.so",
        question,
    ]
    return json.loads(_run(command, json.dumps({"path": path, **arguments}, default=str).encode()))


def tool(name, *arguments):
    return _run([HOME / "bin" / name, *arguments], b"")


def error(found, wanted):
    """Gives the root of the mean squared difference, over the deviation of the wanted logits."""
    found, wanted = np.asarray(found, float), np.asarray(wanted, float)
    assert found.shape == wanted.shape
    return np.sqrt(np.square(found - wanted).mean() / wanted.var(-1).mean())
