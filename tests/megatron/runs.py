"""Opens and alters Megatron checkpoints with torch itself."""

import argparse
import json
import pickle
import types
from contextlib import contextmanager

import torch

import reloom
from reloom.model.differences import differences
from tests.files import GOLDEN, assert_same_tensors, tensors_in
from tests.models import RECIPES

FORMATS = ["megatron", "megatron-legacy"]
DECODERS = [recipe for recipe, (name, _) in RECIPES.items() if name.endswith(("CausalLM", "LMHeadModel"))]


class _WithoutMegatron(pickle.Unpickler):
    def find_class(self, module, name):
        return str if module.startswith("megatron") else super().find_class(module, name)


def golden(name):
    return GOLDEN / f"megatron-{name}" / "checkpoint"


def case_of(name):
    return json.loads((golden(name).parent / "case.json").read_text())


def load_golden_file(file):
    lenient = types.SimpleNamespace(__name__="pickle", Unpickler=_WithoutMegatron)
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=lenient)


def load_written_file(file):
    """Under the weights-only rules that Megatron loads by."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(file, weights_only=True)


def rank_files(run):
    return sorted(run.glob("*/mp_rank_*/*.pt"))


def rank_state(run, rank):
    return load_written_file(run / "release" / f"mp_rank_{rank}" / "model_optim_rng.pt")["model"]


def edit_files(run, change):
    """Calls `change` on the content of each rank's file, or of the common one, of a run that reloom wrote."""
    for file in [*rank_files(run), *run.glob("*/common.pt")]:
        with editing_file(file) as saved:
            change(saved)


@contextmanager
def editing_file(file):
    saved = load_written_file(file)
    yield saved
    torch.save(saved, file)


def set_args(run, **values):
    edit_files(run, lambda saved: vars(saved["args"]).update(values))


def written(source, to="megatron-legacy", **options):
    """`source` converted, without the report, so that only the checkpoint can tell what it is."""
    run = source.with_name("run")
    reloom.convert(source, run, to, **options)
    (run / "reloom.json").unlink()
    return run


def assert_holds(run, source, **options):
    """`run` has exactly the tensors and settings of the Hugging Face folder `source`."""
    back = source.with_name("back")
    report = reloom.convert(run, back, **options)
    assert_same_tensors(tensors_in(back), tensors_in(source))
    assert differences(reloom.open(back).structure, reloom.open(source).structure) == {}
    return report
