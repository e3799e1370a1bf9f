"""Reading and altering checkpoint files with their formats' own libraries, and running the command."""

import io
import json
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from reloom.cli.main import main

GOLDEN = Path(__file__).parent / "golden"


def tensors_in(folder):
    return {name: t for file in sorted(folder.glob("*.safetensors")) for name, t in load_file(file).items()}


def stored_outputs(case):
    """A golden case's `input.*` and `output.*`."""
    return {name: t for file in case.glob("expected*.safetensors") for name, t in load_file(file).items()}


@torch.no_grad()
def golden_error(model, case, factor=1):
    """The largest difference between a transformers model's outputs and `factor` times a golden case's."""
    stored = stored_outputs(case)
    outputs = model(**{key[6:]: value for key, value in stored.items() if key.startswith("input.")})
    wanted = {key[7:]: factor * value for key, value in stored.items() if key.startswith("output.")}
    return max((outputs[key] - value).abs().max() for key, value in wanted.items())


def assert_same_tensors(got, wanted):
    assert sorted(got) == sorted(wanted)
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name


@contextmanager
def editing_json(file):
    content = json.loads(file.read_text())
    yield content
    file.write_text(json.dumps(content))


@contextmanager
def editing_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    yield tensors
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_files(folder, files, job_bytes=1 << 20):
    """Writes `OutputFile`s one job after another."""
    from reloom.publish.jobs import plan_jobs  # not at the top: the released version runs these helpers too

    finished = {}
    for job in plan_jobs(files, job_bytes):
        sums = job.sums_for(finished)
        (folder / job.file).parent.mkdir(exist_ok=True)
        with open(folder / job.file, "ab") as file:
            file.writelines(job.blocks(sums))
        finished[job.number] = job.own_sums(sums)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "reloom", *map(str, arguments)], capture_output=True, text=True, **options
    )


def run_main(*arguments):
    """The command's exit status, stdout and stderr, without a process of its own."""
    out, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with (
        patch.object(sys, "argv", ["reloom", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return stop.value.code, out.buffer.getvalue().decode(), errors.buffer.getvalue().decode()
