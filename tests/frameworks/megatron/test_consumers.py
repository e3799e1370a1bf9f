"""ms-swift's and verl's own loading code reads what reloom writes for them."""

import pytest

import reloom
from tests.frameworks.megatron.judge import MegatronError, megatron_calls
from tests.frameworks.megatron.test_judge import TOLERANCE
from tests.models import first_output, loaded, token_ids

RUN = "--micro-batch-size 2 --seq-length 12 --skip-train"


def error(consumer, source, folder, written_for):
    flags = reloom.convert(source, folder, "megatron", tp=2, for_=written_for).load_flags + RUN.split()
    function = f"{__package__}.consumers:by_{consumer.replace('-', '_')}"
    outputs = megatron_calls(function, flags, folder=folder, inputs={"input_ids": token_ids()})[-1]
    return (outputs["logits"][..., :101] - first_output(loaded(source))).abs().max()


@pytest.mark.parametrize("recipe", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("consumer", ["ms-swift", "verl"])
def test_it_loads_and_computes_the_same(consumer, recipe, hf_folder, tmp_path):
    assert error(consumer, hf_folder(recipe), tmp_path / "out", consumer) < TOLERANCE


def test_control_ms_swift_cannot_load_the_default_output(hf_folder, tmp_path):
    with pytest.raises(MegatronError, match="invalid literal for int"):
        error("ms-swift", hf_folder("qwen2"), tmp_path / "out", None)
