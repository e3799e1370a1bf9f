import torch


def apply_rotary_pos_emb(t, freqs, tensor_format="sbhd", interleaved=False, fused=False):
    """`freqs` is [positions, 1, 1, rotated size]; the rest of each head passes through."""
    assert tensor_format == "sbhd"
    angles = freqs[: len(t)].float()
    x, rest = t[..., : angles.shape[-1]].float(), t[..., angles.shape[-1] :]
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    return torch.cat([(x * angles.cos() + turned * angles.sin()).to(t.dtype), rest], -1)
