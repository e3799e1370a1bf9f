"""Calls functions on forked ranks, in another environment's Python. Importing is slow, so it is done once."""

import atexit
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from tests.frameworks.environments import ENVIRONMENTS

ROOT = Path(__file__).resolve().parents[3]
KERNELS = Path(__file__).resolve().with_name("kernels")
TRANSFORMER_ENGINE = KERNELS.with_name("engine")


class MegatronError(Exception):
    """Megatron rejected the flags or the checkpoint."""


class Worker(NamedTuple):
    environment: str
    preloads: str  # the module to import before forking
    path: tuple[Path, ...]

    def call(self, function: str, world_size: int, /, **arguments) -> list:
        """What `module:name` returned on each rank."""
        process = _process(self)
        with tempfile.TemporaryDirectory() as scratch:
            torch.save(arguments, Path(scratch, "arguments.pt"))
            request = {"function": function, "world_size": world_size, "scratch": scratch}
            try:
                print(json.dumps(request), file=process.stdin, flush=True)
                succeeded, printed = json.loads(process.stdout.readline())
            except BaseException:
                _process.cache_clear()  # its next answer would be to this request
                raise
            if not succeeded:
                raise MegatronError(printed)
            print(printed, end="")
            return [torch.load(Path(scratch, f"result-{rank}.pt")) for rank in range(world_size)]


@functools.cache
def _process(worker):
    python = ENVIRONMENTS / worker.environment / "bin" / "python"
    assert python.exists(), f"run scripts/test-frameworks {worker.environment}, which installs it"
    process = subprocess.Popen(
        [python, "-m", f"{__package__}.harness", worker.preloads],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*worker.path, ROOT / "src"]))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(process.communicate)
    return process
