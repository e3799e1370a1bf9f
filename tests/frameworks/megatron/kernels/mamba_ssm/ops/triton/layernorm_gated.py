import torch
from torch.nn import functional


class RMSNorm(torch.nn.Module):
    """Normalises each group of channels by itself."""

    def __init__(
        self, hidden_size, eps=1e-5, group_size=None, norm_before_gate=True, device=None, dtype=None
    ):
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size or hidden_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def forward(self, x, z=None):
        gate = 1 if z is None else functional.silu(z.float())
        before, after = (1, gate) if self.norm_before_gate else (gate, 1)
        groups = (x.float() * before).unflatten(-1, (-1, self.group_size))
        normalised = functional.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2)
        return (normalised * self.weight * after).to(x.dtype)
