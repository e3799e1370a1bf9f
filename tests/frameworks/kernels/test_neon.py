"""The everyday tests of the kernels, with each call run by the Arm build under qemu-user."""

import functools
import subprocess
from pathlib import Path

import pytest
import torch

from reloom.kernels import choice
from reloom.native import build
from tests.frameworks.kernels.emulated import emulated_library
from tests.fusion.conftest import offline, ran  # noqa: F401
from tests.fusion.test_kernels import *  # noqa: F403

# The oldest has no dot products, so it also shows that the plain build uses none.
CPUS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_mmla": "max"}


@pytest.fixture(scope="module")
def command_for(tmp_path_factory):
    @functools.cache
    def compiled(name):
        program = tmp_path_factory.mktemp(name) / "replay"
        sources = [Path(__file__).with_name("replay.c"), *build.SOURCES.glob("*.c")]
        flags = f"{build.INSTRUCTION_SETS['aarch64'][name]} -static -fopenmp -I{build.SOURCES}"
        build.compile_to(program, sources, flags, "aarch64-linux-gnu-gcc")
        return ["env", "OMP_WAIT_POLICY=passive", "qemu-aarch64", "-cpu", CPUS[name], program]

    return compiled


@pytest.fixture(params=CPUS)
def library(request, command_for, monkeypatch, ran):  # noqa: F811
    emulated = emulated_library(request.param, command_for(request.param), monkeypatch)
    monkeypatch.setattr(choice, "_load", lambda name: emulated)
    monkeypatch.setattr("reloom.fusion.snapshot.Snapshot.memory", lambda _: None)  # So every weight is noted.
    torch.manual_seed(0)
    return emulated


def test_the_cpu_is_recognised(command_for):
    assert [subprocess.check_output(command_for(name)) for name in CPUS] == [b"1", b"2", b"3"]
