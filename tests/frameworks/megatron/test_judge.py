"""The judge reproduces what Megatron-LM itself computed from the golden checkpoints, and can say no."""

import pytest
import torch

from tests.files import GOLDEN, stored_outputs
from tests.frameworks.megatron.judge import (
    OLDER,
    MegatronError,
    megatron_calls,
    megatron_fields,
    megatron_outputs,
    megatron_saves,
)
from tests.frameworks.megatron.kinds import KINDS
from tests.models import token_ids

TOLERANCE = 2e-5

LOCAL = "--transformer-impl local --no-persist-layer-norm --no-rope-fusion"
ROPE_DECODER = """--normalization RMSNorm --position-embedding-type rope --max-position-embeddings 40 --swiglu
    --disable-bias-linear --untie-embeddings-and-output-weights --padded-vocab-size 112"""
LLAMA = f"""{ROPE_DECODER} --hidden-size 48 --ffn-hidden-size 88 --num-attention-heads 8
    --group-query-attention --num-query-groups 4"""
LLAMA_DIST = f"{LLAMA} --num-layers 4 --norm-epsilon 0.001 --rotary-base 2000"
LLAMA_LEGACY = f"{LLAMA} --num-layers 2 --ckpt-format torch"
SMALL = f"{ROPE_DECODER} --hidden-size 32 --ffn-hidden-size 44 --num-attention-heads 4"
MIXTRAL = f"{SMALL} --num-layers 2 --group-query-attention --num-query-groups 2"
DEEPSEEK = f"""{SMALL} --norm-epsilon 1e-06 --multi-latent-attention --qk-layernorm --q-lora-rank 20
    --kv-lora-rank 14 --qk-head-dim 10 --qk-pos-emb-head-dim 8 --v-head-dim 6 --moe-router-topk 4
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 2.5"""
DEEPSEEK_YARN = f"""{DEEPSEEK} --num-layers 3 --num-experts 12 --moe-layer-freq [0]+[1]*2
    --moe-ffn-hidden-size 12 --moe-shared-expert-intermediate-size 12 --moe-router-num-groups 3
    --moe-router-group-topk 2 --rope-type yarn --rotary-scaling-factor 40 --mscale-all-dim 0.7"""
DEEPSEEK_MTP = f"""{DEEPSEEK} --num-layers 2 --num-experts 8 --moe-layer-freq [0,1] --moe-ffn-hidden-size 8
    --moe-shared-expert-intermediate-size 8 --rope-type rope --no-rope-fusion --mtp-num-layers 1 --bf16"""
GPT2 = """--num-layers 4 --hidden-size 48 --ffn-hidden-size 80 --num-attention-heads 4 --ckpt-format torch
    --max-position-embeddings 24 --vocab-size 101 --make-vocab-size-divisible-by 8"""
BERT = """--num-layers 4 --hidden-size 36 --ffn-hidden-size 56 --num-attention-heads 6 --no-bias-gelu-fusion
    --max-position-embeddings 24 --padded-vocab-size 112"""
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
LACKING_EXTRA_STATE = "--dist-ckpt-strictness log_all"
LAYOUT = "--pipeline-model-parallel-layout"


def differences(case, flags, **how):
    """For each stored output, its absolute difference from the judge's."""
    folder = GOLDEN / f"megatron-{case}"
    stored = stored_outputs(folder)
    inputs = {key.removeprefix("input."): stored.pop(key) for key in list(stored) if key.startswith("input.")}
    outputs = megatron_outputs(folder / "checkpoint", flags.split(), inputs, **how)
    assert {f"output.{name}" for name in outputs} == set(stored)
    return [
        (outputs[key.removeprefix("output.")][..., : expected.shape[-1]] - expected).abs()
        for key, expected in stored.items()
    ]


MATCHING = {
    "tied, per-rank files": ("gpt2-legacy-tp2-pp2", f"{GPT2} {TP} 2 {PP} 2"),
    "BERT": ("bert-dist-tp2-pp2", f"{BERT} --spec local {TP} 2 {PP} 2"),
    "uneven stages": ("llama-dist-tp2-pp2", f"{LLAMA_DIST} {PP} 2 --decoder-first-pipeline-num-layers 3"),
    "layout with an empty chunk": ("llama-dist-tp2-pp2", f"{LLAMA_DIST} {PP} 2 {LAYOUT} Et|t*2||tL"),
    "virtual stages, per-rank files": (
        "llama-legacy-pp2-vpp2",
        f"""{MIXTRAL} --num-layers 8 --padded-vocab-size 104 --ckpt-format torch
        {PP} 2 --num-virtual-stages-per-pipeline-rank 2""",
    ),
    "expert TP below TP": (
        "mixtral-legacy-tp2-ep2-etp1",
        f"{MIXTRAL} --num-experts 4 --ckpt-format torch {TP} 2 {EP} 2 {ETP} 1",
    ),
    "expert TP above TP": ("mixtral-dist-tp2-ep2", f"{MIXTRAL} --num-experts 6 {EP} 2 {ETP} 2"),
}
MATCHING_IN_THE_OLDER_RELEASE = {
    "two stages": ("llama-dist-tp2-pp2", f"{LLAMA_DIST} {TP} 2 {PP} 2"),
    "per-rank files": (
        "mixtral-legacy-ep2",
        f"{MIXTRAL} --num-experts 6 --padded-vocab-size 104 --ckpt-format torch {EP} 2",
    ),
    "latent attention": ("deepseekv3-dist", f"{DEEPSEEK_YARN} {TP} 2 {EP} 2"),
    "prediction layer": ("deepseekv3-dist-mtp", f"{DEEPSEEK_MTP} {TP} 2 {PP} 2"),
    "prediction layer on its own stage": ("deepseekv3-dist-mtp", f"{DEEPSEEK_MTP} {PP} 3 {LAYOUT} Ett|m|L"),
}


@pytest.mark.parametrize(("case", "flags"), MATCHING.values(), ids=MATCHING)
def test_outputs_match_megatron_lm(case, flags):
    for difference in differences(case, f"{flags} {LOCAL}"):
        assert difference.max() < TOLERANCE


@pytest.mark.parametrize(
    ("case", "flags"), MATCHING_IN_THE_OLDER_RELEASE.values(), ids=MATCHING_IN_THE_OLDER_RELEASE
)
def test_outputs_match_in_the_older_release(case, flags):
    for difference in differences(case, f"{flags} {LOCAL}", release=OLDER):
        assert difference.max() < TOLERANCE


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("llama-legacy-te-tp2", f"{LLAMA_LEGACY} {TP} 2"),
        (
            "mixtral-legacy-te-grouped-ep2",
            f"{MIXTRAL} --num-experts 6 --padded-vocab-size 104 --ckpt-format torch {EP} 2",
        ),
        ("llama-dist-tp2-pp2", f"{LLAMA_DIST} {TP} 2 --sequence-parallel {LACKING_EXTRA_STATE}"),
        ("bert-dist-tp2-pp2", f"{BERT} {TP} 2 {LACKING_EXTRA_STATE}"),
    ],
    ids=["fused norms", "grouped experts", "sequence parallelism", "padding mask"],
)
def test_transformer_engine_stand_in_computes_what_the_local_spec_did(case, flags):
    for difference in differences(case, flags):
        assert difference.max() < TOLERANCE


def test_wrong_names_load_but_show_in_the_outputs():
    [difference] = differences("llama-legacy-te-tp2", f"{LLAMA_LEGACY} {TP} 2 {LOCAL}", lenient=True)
    assert difference.max() > 1


def test_a_window_counts_the_tokens_before_the_current_one():
    [difference] = differences("llama-dist-tp2-pp2", f"{LLAMA_DIST} --window-size 4,0 {LACKING_EXTRA_STATE}")
    assert difference[:, :5].max() < TOLERANCE
    assert difference[:, 5].max() > 0.01


@pytest.mark.parametrize(
    ("case", "flags", "cause"),
    [
        ("llama-dist-tp2-pp2", f"{LLAMA_DIST} --layernorm-epsilon 0.001", "unrecognized arguments"),
        ("llama-dist-tp2-pp2", f"{LLAMA_DIST} --rotary-base 2000.0", "invalid int value"),
        ("llama-dist-tp2-pp2", f"{LLAMA_DIST} {TP} 2 --qk-layernorm", "q_layernorm"),
        ("llama-legacy-tp2", LLAMA_LEGACY, r"tensor_model_parallel_size value from checkpoint \(2\)"),
        (
            "llama-legacy-te-tp2",
            f"{LLAMA_LEGACY} {TP} 2",
            "missing weights.*input_layernorm.*unexpected.*layer_norm_",
        ),
        (
            "llama-dist-tp2-pp2",
            LLAMA_DIST.replace("--untie-embeddings-and-output-weights", ""),
            "unexpected weights.*output_layer",
        ),
        ("llama-legacy-tp2", f"{LLAMA_LEGACY} {TP} 4 --finetune", "mp_rank_0[23]|size mismatch"),
    ],
    ids=[
        "unknown flag",
        "wrong type",
        "missing tensor",
        "other sharding",
        "other names",
        "spare tensor",
        "missing rank",
    ],
)
def test_refusals_name_their_cause(case, flags, cause):
    with pytest.raises(MegatronError, match=cause):
        differences(case, f"{flags} {LOCAL}")


@pytest.mark.parametrize("kind", KINDS)
def test_what_megatron_saves_is_one_model_at_any_sharding(kind, tmp_path):
    inputs = {"input_ids": token_ids()}
    experts = f"{EP} 2 {ETP} 1" if "--num-experts" in KINDS[kind] else ""
    whole = KINDS[kind].split()
    sharded = f"{KINDS[kind]} {TP} 2 {PP} 2 --sequence-parallel {experts}".split()
    per_rank = [*sharded, "--ckpt-format", "torch"]
    wanted = megatron_saves(tmp_path / "dist", sharded, inputs)
    megatron_saves(tmp_path / "ranks", per_rank, inputs)
    for folder, flags in [("dist", whole), ("ranks", per_rank)]:
        torch.testing.assert_close(
            megatron_outputs(tmp_path / folder, flags, inputs), wanted, atol=TOLERANCE, rtol=0
        )


def test_every_saved_weight_is_random_even_in_half_precision(tmp_path):
    flags, inputs = (
        f"{KINDS['latent attention']} --bf16 --ckpt-format torch".split(),
        {"input_ids": token_ids()},
    )
    logits, weights = [], []
    for seed in (0, 1):
        logits.append(megatron_saves(tmp_path / str(seed), flags, inputs, seed=seed)["logits"])
        [file] = (tmp_path / str(seed)).glob("*/mp_rank_00/*.pt")
        weights += megatron_calls(f"{__package__}.on_ranks:stored_weights", flags, file=file)
    assert (logits[0] - logits[1]).abs().max() > 1
    assert {"expert_bias", "layer_norm_weight", "weight5"} < {name.rpartition(".")[2] for name in weights[0]}
    assert weights[0]["output_layer.weight"].dtype == torch.bfloat16
    assert not [name for name in weights[0] if torch.equal(weights[0][name], weights[1][name])]


def test_a_function_runs_on_the_ranks_and_can_train():
    flags = f"{MIXTRAL} --num-experts 4 {TP} 2 --sequence-parallel --lr 0.01 --train-iters 3".split()
    flags += ["--rerun-mode", "disabled"]  # it insists on Megatron's own training loop
    function = f"{__package__}.on_ranks:losses"
    plain = megatron_calls(function, flags, tokens=token_ids())
    sharded = megatron_calls(
        function, [*flags, "--use-distributed-optimizer"], world_size=4, tokens=token_ids()
    )
    assert len(plain) == 2 and len(sharded) == 4
    assert plain[0][0] > plain[0][1] > plain[0][2]
    assert sharded[3] == pytest.approx(plain[0], abs=1e-4)


def test_fields_come_with_their_defaults():
    fields = megatron_fields()
    assert fields["TransformerConfig"]["layernorm_epsilon"] == 1e-5
    assert fields["MLATransformerConfig"]["kv_lora_rank"] == 512
    assert fields["GPTModelConfig"]["rotary_base"] == fields["args"]["rotary_base"] == 10000
    assert fields["parser"]["--norm-epsilon"]["dest"] == "layernorm_epsilon"
