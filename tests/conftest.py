import gc
import random
import shutil

import numpy as np
import pytest
import torch
import transformers

import reloom.making  # noqa: F401  It names the layouts that are deferred.
from reloom.model.deferred import import_deferred
from tests.models import saved

torch.set_num_threads(1)  # the models are tiny, and tests run in parallel
import_deferred()  # A module that was first imported under a test's patch would keep the patch's effects.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def _no_warning_about_tokenizers():
    """No tiny model has one. tests/conversion/test_whole_model.py turns the warning back on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reloom.layouts.hf.writing.lacks_tokenizer", lambda *_: False)
        yield


@pytest.fixture(scope="session")
def _recipes_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes")


@pytest.fixture
def hf_folder(_recipes_folder, tmp_path):
    """Gives this test its own copy of a recipe of tests/models.py, as transformers saves it."""

    def copy_of(recipe):
        if not (_recipes_folder / recipe).exists():
            with torch.random.fork_rng(devices=[]):  # Only the first test to ask would draw these numbers.
                saved(_recipes_folder / recipe, recipe)
        return shutil.copytree(_recipes_folder / recipe, tmp_path / recipe)

    return copy_of


def _seed():
    """peft and transformers draw from the global generators, so a test's input would depend on the tests before it."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    _seed()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    _seed()


def pytest_collection_finish():
    """torch and transformers are a million objects, which each full collection of garbage would scan."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
