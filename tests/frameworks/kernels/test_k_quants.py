"""The Arm build of GGUF's quantisers, under qemu-user, gives the bytes of this machine's."""

import subprocess

import pytest

from reloom.native import build
from reloom.quant import ggml
from tests.gguf.cases import hard_rows

PROGRAM = """
#include <stdio.h>
#include "{source}"
int main(void) {{
    float values[BLOCK];
    uint8_t out[{size}];
    while (fread(values, sizeof values, 1, stdin)) reloom_{name}(values, out, 1), fwrite(out, sizeof out, 1, stdout);
}}
"""


@pytest.mark.parametrize("kind", [ggml.Q4_K, ggml.Q5_K, ggml.Q6_K], ids=lambda kind: kind.name)
def test_arm_gives_the_same_bytes(kind, tmp_path):
    code = PROGRAM.format(
        source=build.SMALL_LIBRARIES["k_quants"], size=kind.block_bytes, name=kind.name.lower()
    )
    (tmp_path / "main.c").write_text(code)
    flags = f"{build.SMALL_FLAGS['aarch64']} -static"
    build.compile_to(tmp_path / "main", [tmp_path / "main.c"], flags, "aarch64-linux-gnu-gcc")
    rows = hard_rows(1024).numpy()
    found = subprocess.run(
        ["qemu-aarch64", tmp_path / "main"], input=rows.tobytes(), capture_output=True, check=True
    )
    assert found.stdout == ggml.quantised(rows, kind, "").tobytes()
