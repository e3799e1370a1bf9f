"""Calls the functions of `harness` under the real OLMo-core, which is imported once."""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

from tests.frameworks.environments import ENVIRONMENTS


class OlmoError(Exception):
    pass


@cache
def _worker():
    packages = ENVIRONMENTS / "olmo_core"
    assert packages.is_dir(), "run scripts/test-frameworks olmo_core, which installs it"
    path = os.pathsep.join(map(str, (Path(__file__).parents[3], packages)))
    worker = subprocess.Popen(
        [sys.executable, "-m", f"{__package__}.harness"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OLMO_SHARED_FS": "1"},
    )
    atexit.register(worker.communicate)
    return worker


def in_olmo_core(function, *arguments, ranks=0, **keywords):
    """What the function gives on the first of `ranks` gloo ranks, or with none in a process of its own."""
    pickle.dump((function, arguments, keywords, ranks), _worker().stdin)
    _worker().stdin.flush()
    failure, result = pickle.load(_worker().stdout)
    if failure:
        raise OlmoError(failure)
    return result
