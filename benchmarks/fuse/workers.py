"""Engines in processes of their own, which take turns on the same inputs.

Peers run in other environments, so this file imports nothing of reloom's.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean

ROOT = Path(__file__).resolve().parents[2]
QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def python_of(environment):
    return ROOT / ".venvs" / environment / "bin" / "python"


def exports_of(model):
    folder = ROOT / "build" / "fuse" / model.replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def started(commands, environment=None):
    """From each engine's Python, module and arguments, to its process, once that is ready."""
    with ExitStack() as stack:
        workers = {}
        for engine, (python, *arguments) in commands.items():
            process = subprocess.Popen(
                [python, "-Wignore", "-m", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=ROOT,
                env=os.environ | QUIET | (environment or {}),
            )
            workers[engine] = stack.enter_context(process)
        for engine, process in workers.items():
            _answer(engine, process)
        yield workers


def take_turns(workers, request):
    answers = {}
    for engine, process in workers.items():
        time.sleep(0.05)  # until the last engine's threads have stopped spinning
        print(json.dumps(request), file=process.stdin, flush=True)
        answers[engine] = _answer(engine, process)
    return answers


def ask_all(workers, request):
    """The engines answer at the same time, so this is for work that is not timed."""
    for process in workers.values():
        print(json.dumps(request), file=process.stdin, flush=True)
    return {engine: _answer(engine, process) for engine, process in workers.items()}


def shortest_times(workers, request, seconds):
    """Gives each engine's mean over the calls of a request, where each call counts with its shortest time.

    The engines take turns twice, and then again until `seconds` have passed.
    """
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < end:
        rounds.append(take_turns(workers, request))
    return {engine: fmean(map(min, *(each[engine] for each in rounds))) for engine in workers}


def _answer(engine, process):
    line = process.stdout.readline()
    if not line:
        sys.exit(f"{engine} stopped; its own message is above")
    return json.loads(line)


def serve(start):
    """In a worker. `start` loads the engine, and returns the function that answers a request."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its own do-nothing stand-in
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the engines' own chatter
    respond = start(*sys.argv[1:])
    print("null", file=answers)
    for line in sys.stdin:
        print(json.dumps(respond(json.loads(line))), file=answers)


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def milliseconds(seconds):
    return f"{seconds * 1e3:.{(seconds < 0.1) + (seconds < 0.01)}f}"


def print_table(heading, rows):
    for row in heading, ["---"] * len(heading), *rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)
