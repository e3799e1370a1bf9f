from causal_conv1d import causal_conv1d_fn


def causal_conv1d(
    x, weight, bias=None, activation=None, initial_state=None, output_final_state=False, cu_seqlens=None
):
    """`x` is [batch, sequence, channels]."""
    assert initial_state is None and cu_seqlens is None and not output_final_state
    return causal_conv1d_fn(x.transpose(1, 2), weight, bias, activation=activation).transpose(1, 2), None
