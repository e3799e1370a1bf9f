"""The families that have tests of their own, held to megatron-core with Transformer Engine's layers."""

import pytest
import torch

import reloom
from tests.frameworks.megatron.judge import megatron_outputs, megatron_saves
from tests.frameworks.megatron.kinds import KINDS
from tests.frameworks.megatron.test_judge import TOLERANCE
from tests.frameworks.megatron.workers import MegatronError
from tests.megatron.runs import FORMATS, rank_state
from tests.models import AS_ANOTHER, MEGATRON_RECIPES, first_output, loaded, token_ids

INPUTS = {"input_ids": token_ids()}


def error(source, folder, to, **options):
    flags = reloom.convert(source, folder, to, **options).load_flags
    wanted = first_output(loaded(source))
    largest = (megatron_outputs(folder, flags, INPUTS)["logits"][..., :101] - wanted).abs().max().item()
    print(f"{source.name} to {to}: largest error {largest:.1e}")
    return largest


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", MEGATRON_RECIPES)
def test_every_family_on_four_ranks(recipe, to, hf_folder, tmp_path):
    source = hf_folder(recipe)
    sharding = (
        {"ep": 4, "etp": 1} if reloom.open(source).architecture.experts and to == "megatron" else {"pp": 2}
    )
    assert error(source, tmp_path / "out", to, tp=2, **sharding) < TOLERANCE


@pytest.mark.parametrize("recipe", AS_ANOTHER)
def test_a_family_that_transformers_lacks_computes_what_its_twin_does(recipe, hf_folder, tmp_path):
    flags = reloom.convert(hf_folder(recipe), tmp_path / "out", "megatron", tp=2).load_flags
    wanted = first_output(loaded(hf_folder(AS_ANOTHER[recipe][0])))
    assert (
        megatron_outputs(tmp_path / "out", flags, INPUTS)["logits"][..., :101] - wanted
    ).abs().max() < TOLERANCE


@pytest.mark.parametrize("options", [{"stage_layers": "1,3"}, {"pp": 2, "vpp": 2}], ids=["uneven", "virtual"])
def test_a_hybrid_in_stages(options, hf_folder, tmp_path):
    assert error(hf_folder("nemotron_h"), tmp_path / "out", "megatron-legacy", **options) < TOLERANCE


SAVED = {
    "nemotron_h": KINDS["Mamba-2 with experts"],
    "deepseek_v32": KINDS["sparse attention"]
    + " --dsa-indexer-n-heads 20 --norm-epsilon 1e-6 --moe-shared-expert-intermediate-size 40"
    + " --mtp-num-layers 1 --sequence-parallel"
    + " --dsa-indexer-weights-proj-output-dtype fp32 --no-dsa-indexer-weights-proj-use-quantization",
}


@pytest.mark.parametrize("form", ["torch_dist", "torch"])
@pytest.mark.parametrize("model_type", SAVED)
def test_what_megatron_saved_computes_the_same_in_transformers(model_type, form, tmp_path):
    flags = f"{SAVED[model_type]} --tensor-model-parallel-size 2 --ckpt-format {form}".split()
    wanted = megatron_saves(tmp_path / "run", flags, INPUTS)["logits"]
    dropped = ["mtp.*"] * ("--mtp-num-layers" in flags)  # which transformers does not build
    reloom.convert(tmp_path / "run", tmp_path / "hf", set={"vocab_size": 128}, drop=dropped)
    model = loaded(tmp_path / "hf")
    assert model.config.model_type == model_type
    with torch.no_grad():
        assert (model(**INPUTS).logits - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize("form", ["torch_dist", "torch"])
def test_a_hybrids_repeated_prediction_layer_comes_back_as_one(form, tmp_path):
    """As Nemotron 3 is trained."""
    flags = f"{SAVED['nemotron_h']}/*E/*E --mtp-num-layers 2 --mtp-use-repeated-layer --ckpt-format {form}"
    wanted = megatron_saves(tmp_path / "run", f"{flags} --tensor-model-parallel-size 2".split(), INPUTS)
    report = reloom.convert(tmp_path / "run", tmp_path / "hf", set={"vocab_size": 128})
    assert any("one prediction layer at 2 depths" in warning for warning in report.warnings)
    with torch.no_grad():
        assert (loaded(tmp_path / "hf")(**INPUTS).logits - wanted["logits"]).abs().max() < TOLERANCE
    to = "megatron" if form == "torch" else "megatron-legacy"
    flags = reloom.convert(tmp_path / "hf", tmp_path / "again", to, tp=2, pp=2).load_flags
    got = megatron_outputs(tmp_path / "again", flags, INPUTS)
    assert (got["mtp_logits"][..., :128] - wanted["mtp_logits"]).abs().max() < TOLERANCE


def test_interleaved_experts_are_saved_in_their_usual_order(tmp_path):
    """Both runs hold the same rows in memory, where the second takes blocks of 4 for gate and up in turn.

    Megatron does not run this in float32, so there are no logits to compare.
    """
    flags = f"{KINDS['latent attention']} --bf16 --ckpt-format torch_dist".split()
    megatron_saves(tmp_path / "usual", flags, INPUTS)
    with pytest.raises(MegatronError, match="not supported with FP32"):  # once it has saved
        megatron_saves(tmp_path / "interleaved", [*flags, "--moe-mlp-glu-interleave-size", "4"], INPUTS)

    def gate_and_up(run):
        reloom.convert(tmp_path / run, tmp_path / f"{run}-ranks", "megatron-legacy", grouped_gemm=True)
        return rank_state(tmp_path / f"{run}-ranks", "00")["decoder.layers.1.mlp.experts.linear_fc1.weight3"]

    in_memory = gate_and_up("usual").unflatten(0, (-1, 2, 4))
    assert torch.equal(gate_and_up("interleaved"), in_memory.transpose(0, 1).flatten(0, 2))
