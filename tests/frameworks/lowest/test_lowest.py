"""The commands, with the lowest version of each dependency."""

import json
import subprocess

import pytest

import reloom
from tests.files import GOLDEN
from tests.frameworks.environments import ENVIRONMENTS, run_in
from tests.resilience.helpers import weights

RUN = GOLDEN / "megatron-llama-dist-tp2-pp2/checkpoint"
WRITING = ["convert", "merge", "edit", "extract"]
WITHOUT_FLOCK = """
import errno, fcntl, sys, reloom
def refuse(*_):
    raise OSError(errno.ENOSYS, "no flock")
fcntl.flock = refuse
reloom.convert(*sys.argv[1:])
"""


def lowest(*arguments):
    return run_in("lowest", "-m", "reloom", *arguments)


@pytest.mark.parametrize("command", ["", *WRITING, "inspect", "diff", "verify", "layouts"])
def test_help(command):
    shown = lowest(*command.split(), "--help")
    assert "Usage" in shown and ("--grouped-gemm" in shown) == (command in WRITING)


@pytest.mark.parametrize(
    "case", ["tf-bert-partitioned", "libai-t5", "paddle-bert", "deepspeed-zero1-bf16-aligned"]
)
def test_each_container_gives_the_same_bytes(case, tmp_path):
    source = GOLDEN / case / "checkpoint"
    lowest("convert", source, tmp_path / "lowest", "--dtype", "bf16", "--check")
    reloom.convert(source, tmp_path / "usual", dtype="bf16")
    assert weights(tmp_path / "lowest") == weights(tmp_path / "usual")


def test_layout_options_urls_and_the_other_commands(tmp_path):
    printed = lowest(
        "convert", f"file://{RUN}", tmp_path / "out", "--to", "megatron-legacy", "--tp", 2, "--json"
    )
    assert json.loads(printed)["details"]["tp"] == 2
    assert "Equal" in lowest("diff", RUN, tmp_path / "out")
    assert "Every value is finite" in lowest("inspect", tmp_path / "out", "--values")
    assert lowest("--version").startswith("reloom ")
    run_in("lowest", "-c", WITHOUT_FLOCK, RUN, tmp_path / "unlocked")


def test_exit_codes():
    def run(*arguments):
        return subprocess.run([ENVIRONMENTS / "lowest/bin/reloom", *arguments, "--json"], capture_output=True)

    assert run("diff", RUN, GOLDEN / "paddle-bert/checkpoint").returncode == 1
    done = run("convert", RUN, "out", "--tp", "two")
    assert (done.returncode, json.loads(done.stdout)["code"]) == (2, "usage")


@pytest.mark.hub
def test_a_hub_id(tmp_path):
    lowest("convert", "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "out")
    assert (tmp_path / "out/1_Pooling/config.json").exists()
