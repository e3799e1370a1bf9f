"""llama.cpp applies a GGUF adapter as peft applies its source."""

import pytest

import reloom
from tests.frameworks.llama_cpp.test_families import WRONG, error_in, tolerance
from tests.gguf.cases import ADAPTERS, saved_adapter


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_computes_the_same(name, tmp_path):
    model = saved_adapter(tmp_path, name)
    reloom.convert(tmp_path / "base", tmp_path / "model", "gguf")
    reloom.convert(tmp_path / "adapter", tmp_path / "lora", "gguf-lora", base=tmp_path / "base", check=True)
    reloom.convert(tmp_path / "adapter", tmp_path / "merged", "gguf", base=tmp_path / "base")
    most, file = tolerance(ADAPTERS[name][0]), tmp_path / "model/model.gguf"
    assert error_in(file, model, lora=tmp_path / "lora/adapter.gguf") < most
    assert error_in(tmp_path / "merged/model.gguf", model) < most
    assert error_in(file, model) > WRONG
