"""What a GPU runs, as far as a CPU can show it. tests/gpu runs it on the real device."""

from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode

import reloom
from reloom.fusion import dispatch, packing
from tests.fusion.tiny import LAYERS, MASK, assert_agree, pair, run, text

RIGHT_PADDED = MASK.sort(dim=1, descending=True).values


@pytest.fixture(autouse=True)
def windows(ran, monkeypatch):
    """Takes away what only a CPU has, and lists the windows that variable-length attention is given."""
    given = []

    def documented(query, key, value, query_starts, key_starts, most_queries, most_keys, **options):
        tensors = (each.to("meta") for each in (query, key, value, query_starts, key_starts))
        assert varlen_attn(*tensors, most_queries, most_keys, **options).shape == query.shape
        assert query_starts.dtype is key_starts.dtype is torch.int32 and query.stride(2) == key.stride(2) == 1
        given.append(options["window_size"])
        left, right = (99 if reach == -1 else reach for reach in options["window_size"])
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        mixed = []
        for (a, b), (c, d) in zip(
            pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True
        ):
            assert b - a <= most_queries and 0 < d - c <= most_keys
            scores = torch.einsum("qhs,khs->hqk", query[a:b], key[c:d]) * options["scale"]
            hidden = ~torch.ones(b - a, d - c, dtype=torch.bool).tril(right).triu(-left)
            mixed.append(
                torch.einsum("hqk,khs->qhs", scores.masked_fill(hidden, -torch.inf).softmax(2), value[c:d])
            )
        return torch.cat(mixed)

    monkeypatch.setenv("RELOOM_KERNELS", "torch")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(packing, "_variable_length_kernel", lambda query, window: documented)
    return given


@pytest.mark.parametrize(
    ("model_type", "mask", "wanted"),
    [
        *((name, MASK, [(-1, -1)] * 3) for name in ("bert", "roformer", "nomic_bert", "eurobert", "gte")),
        ("modernbert", RIGHT_PADDED, [(-1, -1), (5, 5), (-1, -1)]),
        ("modernbert", MASK, [(-1, -1)] * 2),  # A window cannot count across holes.
        ("mpnet", MASK, []),  # The kernel takes no bias.
        ("gemma3_text", RIGHT_PADDED, []),  # A decoder computes its last position, which is not a key.
    ],
)
def test_tokens_stay_packed_through_attention(model_type, mask, wanted, windows, ran):
    stock, fused = pair(model_type, skip_padding=True)
    ran.clear()
    assert_agree(stock, fused, mask, real_only=True)
    assert windows == wanted and (ran["layers"], ran["packings"]) == (LAYERS, 1)


class Ops(TorchDispatchMode):
    """Counts the ops that would launch a kernel, and those that would wait for the device."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts["kernels"] += not op.is_view
        self.counts["waits"] += op.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "nomic_bert"])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_a_layer_launches_no_more_than_stock_and_never_waits(model_type, skip_padding, monkeypatch):
    def cost(model):
        with Ops() as ops, monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", lambda tensor: ops.counts.update(["waits"]) or tensor)
            patch.setattr(packing, "_variable_length_kernel", lambda *_: lambda query, *_, **__: query + 1)
            run(model, **text(RIGHT_PADDED))
        return ops.counts

    few, more = (
        list(map(cost, pair(model_type, num_hidden_layers=n, skip_padding=skip_padding))) for n in (2, 4)
    )
    assert more[1]["kernels"] - few[1]["kernels"] <= more[0]["kernels"] - few[0]["kernels"]
    assert more[1]["waits"] == few[1]["waits"] <= few[0]["waits"] + skip_padding


def wrong(query, *_, **__):
    return 3 * query


def missing(*_, **__):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(("kernel", "why"), [(None, None), (wrong, "differed"), (missing, "no kernel image")])
def test_the_first_call_is_compared_with_the_stock_layers(kernel, why, ran, monkeypatch):
    stock, fused = pair("nomic_bert", skip_padding=True)
    monkeypatch.setattr(dispatch, "is_proven_on", lambda hidden: False)
    if kernel:
        monkeypatch.setattr(packing, "_variable_length_kernel", lambda *_: kernel)
    for layers_run in (LAYERS, 0) if why else (2 * LAYERS, LAYERS):
        ran.clear()
        assert_agree(stock, fused, real_only=True)
        assert ran["layers"] == layers_run
    left = reloom.fusion_report(fused).left
    assert why in left["layers.2"] if why else not left
