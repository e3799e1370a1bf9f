import torch
from causal_conv1d import causal_conv1d_fn


def causal_conv1d(
    x,
    weight,
    bias=None,
    activation=None,
    initial_state=None,
    output_final_state=False,
    cu_seqlens=None,
    cp_context=None,
):
    """`x` is [batch, sequence, channels], and `cu_seqlens` has the bounds of the sequences that are packed in it."""
    assert initial_state is None and cp_context is None and not output_final_state
    parts = [x] if cu_seqlens is None else x.split(cu_seqlens.diff().tolist(), 1)
    convolved = [
        causal_conv1d_fn(part.transpose(1, 2), weight, bias, activation=activation) for part in parts
    ]
    return torch.cat(convolved, 2).transpose(1, 2), None
