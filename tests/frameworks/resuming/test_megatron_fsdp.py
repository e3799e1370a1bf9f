"""Megatron-FSDP saves a run, and Megatron without FSDP goes on from reloom's output as that run did."""

import pytest

import reloom
from tests.frameworks.megatron.judge import NEWEST, _worker
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import MEGATRON_AFRESH, MEGATRON_RUN, Stretch, run

MODEL = """--normalization RMSNorm --position-embedding-type rope --max-position-embeddings 40 --disable-bias-linear
    --padded-vocab-size 96 --hidden-size 32 --ffn-hidden-size 44 --num-attention-heads 4 --num-layers 2
    --group-query-attention --num-query-groups 2 --use-megatron-fsdp --ckpt-format fsdp_dtensor --save-interval 1"""
UNBALANCED = "--moe-router-load-balancing-type none"
EXPERTS = f"--swiglu --num-experts 4 --moe-grouped-gemm --untie-embeddings-and-output-weights {UNBALANCED}"


# Each expert is on two ranks. On one, Megatron-FSDP 0.21 leaves its gradients EP times as large as Megatron does.
@pytest.mark.parametrize(
    ("ranks", "tp", "flags"),
    [(4, 2, "--swiglu"), (4, 2, "--quick-geglu"), (4, 1, f"{EXPERTS} --expert-model-parallel-size 2")],
    ids=["swiglu", "unsplit", "experts"],
)
def test_the_run_goes_on_without_fsdp(ranks, tp, flags, tmp_path):
    flags = f"{MODEL} {MEGATRON_RUN} {MEGATRON_AFRESH} {flags} --save {tmp_path} --tensor-model-parallel-size {tp}"
    flags = [*flags.split(), "--micro-batch-size", str(course.BATCH * tp // ranks)]
    function = f"{__package__}.under_megatron_fsdp:take"
    wanted = _worker(NEWEST, flags, None).call(function, ranks, flags=flags, save_at=2, stop=5)[-1]
    [found] = run("megatron", 1, None, [Stretch(tmp_path, 2, 5, options={"flags": UNBALANCED})])
    assert found == pytest.approx(wanted, abs=1e-4)
    weights_alone = reloom.diff(tmp_path, tmp_path)
    assert weights_alone.equal and weights_alone.a.layout == "megatron"
