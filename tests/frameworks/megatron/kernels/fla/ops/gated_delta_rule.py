import torch

from fla.modules.l2norm import l2norm


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    """The recurrence, token by token. Tensors are [batch, sequence, heads, size]; `g` is the decay's logarithm."""
    assert initial_state is None and cu_seqlens is None and not output_final_state
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = torch.zeros(len(v), v.shape[2], k.shape[-1], v.shape[-1]), []
    for query, key, value, decay, rate in zip(
        *(x.float().unbind(1) for x in (q, k, v, g, beta)), strict=True
    ):
        state = state * decay.exp()[..., None, None]
        surprise = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + torch.einsum("bhk,bhv->bhkv", key, surprise * rate[..., None])
        outputs.append(torch.einsum("bhk,bhkv->bhv", query * k.shape[-1] ** -0.5, state))
    return torch.stack(outputs, 1).to(v.dtype), None
