"""Asks vLLM or mlx-lm what it computes. Each runs in one process of its own environment, with no network."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.frameworks.environments import ENVIRONMENTS

ROOT = Path(__file__).parents[3]
# vLLM probes outside addresses unless it is told its own, so it also gets a network with nothing but loopback.
_ISOLATED = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Compiling vLLM takes longer than a dozen models do.
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'src'}",
}


class EngineError(Exception):
    pass


class Engine:
    """Its methods are the functions of `harness/in_NAME.py`. After an error the process is started afresh."""

    def __init__(self, name, suite="engines", variables=None):
        self.name, self.suite, self.variables, self.process = name, suite, variables or {}, None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.log.close()
        self.process = None

    def _start(self):
        python = ENVIRONMENTS / self.suite / "bin" / "python"
        assert python.exists(), f"run scripts/test-frameworks {self.suite}, which installs it"
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [
                *_ISOLATED,
                python,
                "-m",
                f"{__package__}.harness",
                f"tests.frameworks.{self.suite}.harness.in_{self.name}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            env=os.environ | _VARIABLES | self.variables,
        )

    def call(self, function, **arguments):
        if not self.process:
            self._start()
        print(json.dumps([function, arguments], default=str), file=self.process.stdin, flush=True)
        if answer := self.process.stdout.readline():
            return json.loads(answer)
        self.log.seek(0)
        printed = self.log.read()
        self.__exit__()
        raise EngineError(printed[-5000:])

    def log_probabilities(self, folder, tokens, **options):
        """Gives that of each token but the first."""
        return torch.tensor(self.call("log_probabilities", folder=folder, tokens=tokens, **options))


def gap(got, wanted):
    return (torch.as_tensor(got) - wanted).abs()


@torch.no_grad()
def log_probabilities(model, tokens):
    """Gives the same from a transformers model."""
    ids = torch.tensor(tokens)
    return model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
