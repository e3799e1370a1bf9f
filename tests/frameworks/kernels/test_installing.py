"""Every way of installing works, with a compiler and without one, and leaves the checkout clean."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from reloom.native.library import instruction_sets

ROOT = Path(__file__).resolve().parents[3]
REPORT = """
import reloom, transformers
config = transformers.BertConfig(hidden_size=24, intermediate_size=40, num_hidden_layers=1, vocab_size=9)
model = reloom.fuse(transformers.BertModel(config).eval())
print(reloom.__file__, reloom.fusion_report(model).kernels)
"""


def call(*command, cwd=None, **environment):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, **environment):
    return call(sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", **environment)


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("lib", "__pycache__"))
    for name in "pyproject.toml", "hatch_build.py", "README.md", ".gitignore":
        shutil.copy(ROOT / name, folder)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "All",
        cwd=folder,
    )
    yield folder
    assert not call("git", "status", "--porcelain", cwd=folder)


def report_from(folder):
    file, kernels = call(sys.executable, "-c", REPORT, PYTHONPATH=str(folder), RELOOM_KERNELS="").split(
        " ", 1
    )
    assert Path(file).is_relative_to(folder)
    return kernels


def test_this_install_has_the_kernels():
    """The everyday tests skip theirs if it has not."""
    assert instruction_sets()


def test_from_a_git_url(checkout, tmp_path):
    pip("install", "--target", tmp_path / "site", f"git+{checkout.as_uri()}")
    assert report_from(tmp_path / "site").startswith("native")
    assert "Tag: py3-none-any" not in next(tmp_path.glob("site/reloom-*/WHEEL")).read_text()


def test_editable(checkout, tmp_path):
    pip("install", "--target", tmp_path / "site", "--editable", checkout)
    assert report_from(checkout / "src").startswith("native")


def test_a_wheel_without_a_compiler(checkout, tmp_path):
    pip("wheel", "--wheel-dir", tmp_path, checkout, CC="no-such-cc")
    zipfile.ZipFile(next(tmp_path.glob("reloom-*-py3-none-any.whl"))).extractall(tmp_path / "site")
    assert "no C compiler was found" in report_from(tmp_path / "site")
