"""SmolLM2-135M in vLLM. Its sides are no multiples of 128, so blocks of FP8 would be served wrongly."""

import shutil

import pytest

from tests.frameworks.engines.real import FORMS, MODELS, adapter_gaps, served_gap


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("quantize", FORMS[1:])
def test_each_form_is_served(quantize, vllm, folder):
    assert served_gap(vllm, MODELS[0], quantize, folder) < 0.2


def test_a_trained_adapter_is_served(vllm, folder):
    served, without = adapter_gaps(vllm, MODELS[0], folder)
    assert served < 0.2 < without / 2
