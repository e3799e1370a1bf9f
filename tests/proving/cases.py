"""The golden checkpoints, a model for each layout that is written, and ways to damage their files."""

import json
import shutil
import sys

import pytest

import reloom
from reloom.cli.main import main
from reloom.layouts.registry import LAYOUTS
from tests.files import GOLDEN

CASES = {file.parent.name: json.loads(file.read_text()) for file in sorted(GOLDEN.glob("*/case.json"))}
MODELS = [name for name, case in CASES.items() if case["layout"] in LAYOUTS]
WRITTEN = [name for name, layout in LAYOUTS.items() if layout.write and not layout.adapter]


def checkpoint(name):
    return GOLDEN / name / "checkpoint"


def unrecorded(name):
    """The keywords that give what this golden checkpoint has no field for."""
    case = CASES[name]
    if case["layout"] == "tf-bert" and not any(checkpoint(name).glob("*.meta")):
        return {"set": {"hidden_act": case["hf_config"]["hidden_act"]}}
    if case.get("needs_config"):
        return {"config": GOLDEN / name / "config.json"}
    return {"set": {"vocab_size": case["vocab_size"]}} if "precore" in name else {}


def copy_of(name, folder):
    return shutil.copytree(checkpoint(name), folder / name, copy_function=shutil.copyfile)


def source_for(layout):
    """A golden checkpoint whose model `layout` can hold, and which opens as it is."""
    whole = (name for name in MODELS if CASES[name]["layout"] == layout and "config" not in unrecorded(name))
    return checkpoint(next(whole, "megatron-llama-legacy-tp2"))


def flip(file, offset):
    """The lowest bit of one byte."""
    content = bytearray(file.read_bytes())
    content[offset] ^= 1
    file.write_bytes(content)


def flip_a_weight(folder, model):
    """Wherever `folder` stores it. The bytes are searched for, so that no reader has a say."""
    weights = next(t for role, t in model.tensors.items() if role.endswith("attention.output.weight")).read()
    for needle in (weights[1, 1:5].tobytes(), weights[1:5, 1].tobytes()):
        for file in sorted(path for path in folder.rglob("*") if path.is_file()):
            if (offset := file.read_bytes().find(needle)) >= 0:
                flip(file, offset)
                return file
    raise AssertionError(f"{folder} does not hold these weights")


def names_and_causes(a, b, **options):
    result = reloom.diff(a, b, **options)
    assert not result.equal
    return {tensor.name: tensor.cause and tensor.cause.kind for tensor in result.tensors}


def run(capsys, *arguments):
    """The command's exit code, stdout and stderr."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(sys, "argv", ["reloom", *map(str, arguments)])
        main()
    return stopped.value.code, *capsys.readouterr()
