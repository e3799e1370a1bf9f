"""Runs a script of this folder with the makers' own packages on its path."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.frameworks.environments import ENVIRONMENTS

PACKAGES = ENVIRONMENTS / "native_files"
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "TORCHDYNAMO_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def run(script, packages, jobs):
    assert (PACKAGES / packages).is_dir(), "run scripts/test-frameworks native_files, which installs it"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name(script), json.dumps(jobs, default=str)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | _OFFLINE | {"PYTHONPATH": str(PACKAGES / packages), "OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-6000:]}"
