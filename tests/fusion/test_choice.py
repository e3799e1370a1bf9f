"""Which path runs: by the rule, pinned, or forced by what this machine lacks."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import reloom
from reloom.fusion import hooks
from reloom.kernels import choice, private
from reloom.native import build
from reloom.nn import ExpertChoiceMoE
from tests.fusion.tiny import LAYERS, MASK, assert_agree, assert_same, needs_kernels, pair, run, text, tiny


@pytest.fixture
def unpinned(ran, monkeypatch):
    monkeypatch.delenv(choice.VARIABLE)


@needs_kernels
def test_the_rule_gives_stacks_to_the_kernels_and_single_rows_to_torch(unpinned, ran):
    stock, fused = pair()
    ran.clear()
    assert_agree(stock, fused)
    assert ran["layers"] == LAYERS and ran["native"] and not ran["onednn"]
    stock, fused = pair("opt", "ForCausalLM", vocab_size=9000)
    for rows in 1, 4:
        ran.clear()
        assert_agree(stock, fused, MASK[:rows, :1])
        assert ran["native"] == (rows > 1)


@needs_kernels
def test_the_rule_leaves_small_experts_to_a_batched_product(unpinned, ran, monkeypatch):
    plain = choice.library_for(None)._replace(is_amd=False)
    monkeypatch.setattr(choice, "_load", lambda name: plain)
    for inner, length, is_native in (512, 64, False), (8192, 16, False), (8192, 64, True):
        ran.clear()
        run(ExpertChoiceMoE(256, inner, 2), torch.randn(1, length, 256), torch.randn(1, length, 2))
        assert ran["native"] == is_native


@needs_kernels
def test_bfloat16_goes_to_onednn_where_avx512_is_slow_at_it(unpinned, ran, monkeypatch):
    slow = choice.library_for(None)._replace(name="avx512_bf16", has_fast_bfloat16=False)
    monkeypatch.setattr(choice, "_load", lambda name: slow)
    fused = reloom.fuse(tiny().bfloat16())
    ran.clear()
    run(fused, **text())
    assert not ran["native"] and "oneDNN is faster" in reloom.fusion_report(fused).kernels
    assert "is ignored" in reloom.fusion_report(reloom.fuse(tiny(), precision="bf16")).kernels


@needs_kernels
def test_on_amd_the_kernels_take_only_the_bfloat16_linears_that_they_stream(unpinned, ran, monkeypatch):
    amd = choice.library_for(None)._replace(name="avx512_bf16", has_fast_bfloat16=True, is_amd=True)
    monkeypatch.setattr(choice, "_load", lambda name: amd)
    for model_type, rows, is_native in ("gpt2", 4, True), ("gpt2", 17, False), ("opt", 4, False):
        wide = {"n_inner" if model_type == "gpt2" else "ffn_dim": 16384}
        fused = reloom.fuse(tiny(model_type, **wide).bfloat16())
        ran.clear()
        run(fused, torch.ones(rows, 1, dtype=torch.long))
        assert bool(ran["native"]) == is_native


@pytest.mark.parametrize("model_type", ["bert", "bloom"])
def test_pinning_the_stock_code_gives_its_bits(model_type, monkeypatch):
    stock, fused = pair(model_type)
    monkeypatch.setenv(choice.VARIABLE, "Stock ")
    assert torch.equal(run(fused, **text())[0], run(stock, **text())[0])
    assert "stock code" in reloom.fusion_report(fused).kernels


@needs_kernels
@pytest.mark.parametrize(
    ("pin", "message"),
    [("fast", "must be one of"), ("neon" if build.MACHINE == "x86_64" else "avx2", "this CPU")],
)
def test_a_pin_that_cannot_be_kept(pin, message, monkeypatch):
    fused = pair()[1]
    monkeypatch.setenv(choice.VARIABLE, pin)
    with pytest.raises(reloom.ReloomError, match=message):
        run(fused, **text())


def test_an_unknown_precision():
    with pytest.raises(reloom.ReloomError, match="or None, not 'int4'"):
        reloom.fuse(tiny(), precision="int4")


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-cc", "no C compiler"), ("false", "compiler failed")]
)
def test_without_a_compiler(compiler, reason, tmp_path, unpinned, ran, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    assert reason in build.build(tmp_path)
    monkeypatch.setattr(build, "LIBRARIES", tmp_path)
    monkeypatch.setattr(choice, "_load", choice._load.__wrapped__)
    stock, fused = pair()
    reloom.fuse(fused, precision="int8")
    ran.clear()
    assert_agree(stock, fused)
    assert (ran["layers"], ran["native"]) == (LAYERS, 0)
    assert all(part in str(reloom.fusion_report(fused)) for part in (reason, "without precision='int8'"))


@needs_kernels
def test_the_report_says_why_the_kernels_do_not_run():
    assert reloom.fusion_report(pair()[1]).kernels.startswith("native, ")
    assert "not float16" in reloom.fusion_report(pair()[1].half()).kernels
    assert "MishActivation" in reloom.fusion_report(pair(hidden_act="mish")[1]).kernels


def test_a_transformers_that_records_outputs_differently_is_refused(monkeypatch):
    monkeypatch.setattr(hooks, "_collector", None)
    assert "_active_collector; upgrade reloom" in reloom.can_fuse(tiny()).reason


def test_a_torch_that_keeps_hooks_elsewhere_is_refused(monkeypatch):
    model = tiny()
    monkeypatch.delattr(torch.nn.modules.module, "_global_forward_hooks")
    assert "_global_forward_hooks" in reloom.can_fuse(model).reason


def test_a_torch_without_the_other_private_names_runs_ordinary_ops(ran, monkeypatch):
    stock, fused = pair()
    layer = ExpertChoiceMoE(256, 256, 2).eval()
    inputs = torch.randn(2, 32, 256), torch.randn(2, 32, 2), torch.ones(2, 32).long()
    wanted = run(layer, *inputs)
    for name in "_SEES_TRANSFORMS", "_assert_async", "_is_legacy_batched":
        monkeypatch.setattr(private, name, None)
    ran.clear()
    assert_agree(stock, fused)
    assert_same(run(layer, *inputs), wanted)
    assert not ran and "cannot tell" in reloom.fusion_report(fused).kernels
    inputs[2][0, 3:] = 0
    with pytest.raises(reloom.ReloomError, match="no capacity"):
        layer(*inputs)


@pytest.mark.parametrize("model_type", ["bert", "gpt2"])
def test_a_dispatch_mode_sees_the_products(model_type):
    counts = []
    for model in pair(model_type):
        with FlopCounterMode(display=False) as counter:
            run(model, **text())
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
