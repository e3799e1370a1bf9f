import torch
from causal_conv1d import causal_conv1d_fn
from torch.nn import functional


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, dt_softplus=False, return_final_states=False
):
    """The recurrence, token by token. `x` is [batch, sequence, heads, size], `B` and `C` [..., groups, state]."""
    assert not return_final_states
    steps = dt.float() + (0 if dt_bias is None else dt_bias)
    steps = functional.softplus(steps) if dt_softplus else steps
    B, C = (t.repeat_interleave(x.shape[2] // t.shape[2], 2) for t in (B, C))
    state, outputs = torch.zeros(len(x), *x.shape[2:], B.shape[-1]), []
    for value, step, write, read in zip(*(t.float().unbind(1) for t in (x, steps, B, C)), strict=True):
        state = state * (step * A).exp()[..., None, None] + torch.einsum(
            "bh,bhp,bhn->bhpn", step, value, write
        )
        outputs.append(torch.einsum("bhpn,bhn->bhp", state, read))
    y = torch.stack(outputs, 1)
    if D is not None:
        y = y + x * D.reshape(len(D), -1)
    return (y if z is None else y * functional.silu(z.float())).to(x.dtype)


def mamba_split_conv1d_scan_combined(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    chunk_size,
    seq_idx=None,
    activation="silu",
    headdim=None,
    ngroups=1,
    norm_before_gate=True,
):
    """Megatron gives it no norm and no output projection, so it ends with the gate."""
    heads = len(A)
    inner, channels = heads * (headdim or D.shape[1]), len(conv1d_weight)
    z, mixed, dt = zxbcdt.split([inner, channels, heads], -1)
    mixed = causal_conv1d_fn(
        mixed.transpose(1, 2), conv1d_weight, conv1d_bias, seq_idx, activation
    ).transpose(1, 2)
    x, B, C = mixed.split([inner, (channels - inner) // 2, (channels - inner) // 2], -1)
    x, z = (t.unflatten(-1, (heads, -1)) for t in (x, z))
    B, C = (t.unflatten(-1, (ngroups, -1)) for t in (B, C))
    return mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus=True).flatten(2)
