"""A conversion's kernels give on Arm what they give here, and stay within their memory.

tests/tensor/test_compiled.py holds this machine's to NumPy.
"""

import subprocess
from pathlib import Path

from reloom.native import build


def test_arm_and_the_sanitizer(tmp_path):
    def printed(flags, compiler=None, *runner):
        flags += f" -I {build.SMALL_LIBRARIES['values'].parent}"
        build.compile_to(tmp_path / "main", [Path(__file__).with_name("values_main.c")], flags, compiler)
        options = {"env": {"ASAN_OPTIONS": "detect_leaks=0", "PATH": "/usr/bin"}, "stdout": subprocess.PIPE}
        return subprocess.run([*runner, tmp_path / "main"], check=True, **options).stdout

    here = printed(f"{build.SMALL_FLAGS[build.MACHINE]} -fsanitize=address")
    assert len(here) > 1_000_000
    assert printed(f"{build.SMALL_FLAGS['aarch64']} -static", "aarch64-linux-gnu-gcc", "qemu-aarch64") == here
