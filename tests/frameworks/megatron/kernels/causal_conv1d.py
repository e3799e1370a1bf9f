"""The kernel of causal-conv1d, in plain torch."""

from torch.nn import functional

__version__ = "1.6.0"

causal_conv1d_update = None  # for decoding only


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
    """`x` is [batch, channels, sequence], and `weight` [channels, width]."""
    assert seq_idx is None, "packed sequences have no stand-in"
    assert activation in (None, "silu", "swish")
    y = functional.conv1d(
        functional.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight)
    )
    return functional.silu(y) if activation else y
