"""The tests that reach the kernels, with the kernels built for AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from reloom.native import build
from reloom.native.library import instruction_sets

ROOT = Path(__file__).resolve().parents[3]
# Each call gets a workspace of exactly its size, so that a step past the end is seen.
PRELUDE = """
import collections, pathlib, sys
from reloom.native import build
from reloom.kernels import launch
build.LIBRARIES = pathlib.Path(sys.argv[1])
launch._spare = collections.deque(maxlen=0)
"""


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    # The plainest and the best: between them they have every loop and every width of vector.
    names = instruction_sets()
    for name in {"cpu", names[0], names[-1]}:
        sources = [build.SOURCES / "cpu.c"] if name == "cpu" else build.kernel_sources()
        flags = f"-shared -O1 -g1 -fsanitize=address {build.INSTRUCTION_SETS[build.MACHINE].get(name, '')}"
        build.compile_to(build.library_path(folder, name), sources, flags, "gcc")
    # Preloading the C++ library as well lets the sanitizer find what torch's exceptions need.
    runtimes = [
        subprocess.getoutput(f"gcc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so.6")
    ]
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    environment["CC"] = "gcc -fsanitize=address"  # The emulated AMX is compiled by its tests.

    def run(code):
        command = [sys.executable, "-c", PRELUDE + code, folder]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    return run


def test_no_kernel_reaches_outside_its_memory(sanitized):
    tests = ["-qs", *(f"tests/fusion/test_{name}.py" for name in ("kernels", "masks", "shortcut", "amx"))]
    done = sanitized(f"import pytest; sys.exit(pytest.main({tests}))")
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-3000:] + done.stderr[:6000]


def test_the_sanitizer_would_notice(sanitized):
    done = sanitized(
        """
import torch
from reloom.native import library
from reloom.kernels import native_linear
from reloom.kernels import operands
operands.Operands.vector = lambda self, values, size: values.data_ptr()
native_linear.linear(library.load(), torch.ones(3, 8), torch.ones(40, 8), torch.ones(39))
"""
    )
    assert "heap-buffer-overflow" in done.stderr
