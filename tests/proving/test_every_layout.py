"""`load`, `--check`, `diff` and `verify` on what each real framework wrote."""

import pytest
import torch

import reloom
from reloom.layouts.registry import LAYOUTS
from tests.files import GOLDEN, stored_outputs
from tests.proving.cases import CASES, MODELS, WRITTEN, checkpoint, source_for, unrecorded

TOLERANCE = 5e-5  # right readings stay under 1e-5; the wrong form of GELU costs 1e-4 or more

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def error_of(name, **settings):
    given = unrecorded(name)
    given["set"] = given.get("set", {}) | settings
    model = reloom.load(checkpoint(name), **given, dtype="fp32", experts_implementation="eager")
    assert type(model).__name__ == CASES[name]["hf_class"]
    stored = stored_outputs(GOLDEN / name)
    stored.pop("output.mtp_logits", None)  # transformers does not build that layer
    with torch.no_grad():
        outputs = model(**{key[6:]: value for key, value in stored.items() if key.startswith("input.")})
    return max((outputs[key[7:]] - v).abs().max() for key, v in stored.items() if key.startswith("output."))


def test_every_layout_has_a_golden_case():
    """But for those that have tests of their own, on files which their frameworks write or load as the tests run."""
    assert LAYOUTS.keys() - {CASES[name]["layout"] for name in MODELS} == {
        "peft",
        "megatron-lora",
        "fsdp-ranks",
        "torchtitan",
        "olmo-core",
        "gguf",
        "gguf-lora",
        "mlx-lora",
        "consolidated",
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_computes_what_its_framework_did(name):
    assert error_of(name) < TOLERANCE


def test_a_model_loaded_with_a_wrong_setting_does_not():
    assert error_of("megatron-llama-legacy-tp2", rope_theta=77.0) > 100 * TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_a_golden_case_passes_the_check_and_equals_its_conversion(name, tmp_path):
    layout = CASES[name]["layout"] if CASES[name]["layout"] in WRITTEN else "hf"
    reloom.convert(checkpoint(name), tmp_path / "out", layout, **unrecorded(name), check=True)
    result = reloom.diff(checkpoint(name), tmp_path / "out", for_a=unrecorded(name))
    assert result.equal, result.as_dict()
    assert result.compared == len(reloom.open(tmp_path / "out").tensors) > 10
    assert result.largest_error == 0


@pytest.mark.parametrize("layout", WRITTEN)
def test_a_cast_passes_the_check_and_is_named_by_diff(layout, tmp_path):
    reloom.convert(source_for(layout), tmp_path / "out", layout, dtype="fp16", check=True)
    result = reloom.diff(source_for(layout), tmp_path / "out")
    assert len(result.tensors) == result.compared
    assert {tensor.cause.detail for tensor in result.tensors} == {"B is A rounded to float16"}


@pytest.mark.parametrize("layout", sorted({CASES[name]["layout"] for name in MODELS} - {"hf"}))
def test_verify_agrees_with_a_conversion_to_hf(layout, tmp_path):
    name = next(name for name in MODELS if CASES[name]["layout"] == layout)
    reloom.convert(checkpoint(name), tmp_path / "out", **unrecorded(name), check=True)
    result = reloom.verify(checkpoint(name), tmp_path / "out", for_a=unrecorded(name), atol=0, tokens=8)
    assert result.equal, result.as_dict()
    assert (result.a.layout, result.b.layout) == (layout, "hf")
    assert len(result.stages) >= 4
