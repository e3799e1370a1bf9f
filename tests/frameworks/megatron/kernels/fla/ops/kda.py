import torch

from fla.modules.l2norm import l2norm


def chunk_kda(
    q,
    k,
    v,
    g,
    beta,
    A_log,
    dt_bias,
    use_qk_l2norm_in_kernel,
    use_gate_in_kernel,
    lower_bound,
    cu_seqlens,
    safe_gate=False,
    initial_state=None,
    output_final_state=False,
    cp_context=None,
):
    """The recurrence, token by token, with a decay for each channel. Tensors are [batch, sequence, heads, size]."""
    assert use_qk_l2norm_in_kernel and use_gate_in_kernel
    assert initial_state is None and cp_context is None and not output_final_state
    rate, step = A_log.exp()[:, None], g + dt_bias.view(g.shape[2:])
    g = (
        -rate * torch.nn.functional.softplus(step)
        if lower_bound is None
        else lower_bound * (rate * step).sigmoid()
    )
    starts, outputs = [0] if cu_seqlens is None else cu_seqlens.tolist(), []
    tokens = zip(*(x.float().unbind(1) for x in (l2norm(q), l2norm(k), v, g, beta)), strict=True)
    for place, (query, key, value, decay, strength) in enumerate(tokens):
        if place in starts:
            state = torch.zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1])
        state = state * decay.exp()[..., None]
        surprise = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + torch.einsum("bhk,bhv->bhkv", key, surprise * strength[..., None])
        outputs.append(torch.einsum("bhk,bhkv->bhv", query * k.shape[-1] ** -0.5, state))
    return torch.stack(outputs, 1).to(v.dtype), None
