"""Compiles the kernels into one plain shared library for each instruction set.

The package's build hook runs this file, so it imports nothing of reloom's. `python build.py` builds in place.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("c")
LIBRARIES = Path(__file__).with_name("lib")
FAILURE = "failure.txt"  # among the libraries, in their place
MACHINE = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())

_AVX512 = "-mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl"
# Each needs all that those before it need, and c/cpu.c counts how many a CPU has.
INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": "-mavx2 -mfma",
        "avx512": _AVX512,
        "avx512_vnni": f"{_AVX512} -mavx512vnni",
        "avx512_bf16": f"{_AVX512} -mavx512vnni -mavx512bf16",
        "amx": f"{_AVX512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -mamx-int8",
    },
    "aarch64": {
        "neon": "",
        "neon_dot": "-march=armv8.2-a+dotprod",
        "neon_mmla": "-march=armv8.2-a+dotprod+i8mm+bf16",
    },
}
FLAGS = "-std=gnu11 -O2 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -fvisibility=hidden -fPIC"
# A conversion's libraries are each one file, for the plainest instruction set. A fused product would change their bits.
SMALL_LIBRARIES = {name: Path(__file__).with_name(name) / f"{name}.c" for name in ("values", "k_quants")}
SMALL_FLAGS = {"x86_64": "-ffp-contract=off -mavx2 -mfma -mf16c", "aarch64": "-ffp-contract=off"}


def library_path(folder: Path, name: str) -> Path:
    """The name holds a digest of the sources, so that a library left from other sources is never loaded."""
    if name in SMALL_LIBRARIES:
        paths, flags = [SMALL_LIBRARIES[name]], str(SMALL_FLAGS)
    else:
        paths, flags = sorted(SOURCES.glob("*.[ch]")), str(INSTRUCTION_SETS)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths) + f"{FLAGS}{flags}".encode())
    return folder / f"{name}-{digest.hexdigest()[:12]}.so"


def compile_to(target: Path, sources: Sequence[Path], flags: str, compiler: str | None = None) -> None:
    command = shlex.split(f"{compiler or os.environ.get('CC') or 'cc'} {FLAGS} {flags}")
    draft = target.with_suffix(f".{os.getpid()}.draft")  # a running program may have the target mapped
    subprocess.run([*command, *sources, "-lm", "-o", draft], check=True, capture_output=True, text=True)
    draft.replace(target)


def kernel_sources() -> list[Path]:
    return sorted(path for path in SOURCES.glob("*.c") if path.name != "cpu.c")


def build(folder: Path = LIBRARIES) -> str | None:
    """Builds all that the compiler can. Returns why the kernels will not run, or None."""
    folder.mkdir(exist_ok=True)
    sets = INSTRUCTION_SETS.get(MACHINE, {}) if os.name == "posix" else {}
    targets = {name: library_path(folder, name) for name in ("cpu", *sets, *SMALL_LIBRARIES)}
    for old in {*folder.glob("*.so"), folder / FAILURE} - {*targets.values()}:
        old.unlink(missing_ok=True)

    def attempt(name: str) -> str | None:
        if name in SMALL_LIBRARIES:
            sources, flags = [SMALL_LIBRARIES[name]], SMALL_FLAGS[MACHINE]
        else:
            sources, flags = kernel_sources() if name in sets else [SOURCES / "cpu.c"], sets.get(name, "")
        try:
            if not targets[name].exists():
                compile_to(targets[name], sources, f"-shared {flags}")
        except OSError as error:
            return f"no C compiler was found ({error})"
        except subprocess.CalledProcessError as error:
            return f"the C compiler failed ({error.stderr.strip()[:300] or f'status {error.returncode}'})"
        return None

    failure: str | None = f"there are none for {platform.system()} on {MACHINE}"
    if sets:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            # An old compiler may lack the later instruction sets, which are optional.
            detection, plainest, *_ = pool.map(attempt, targets)
        failure = detection or plainest
    if failure:
        (folder / FAILURE).write_text(failure, encoding="utf-8")
    return failure


if __name__ == "__main__":
    sys.exit(build())
