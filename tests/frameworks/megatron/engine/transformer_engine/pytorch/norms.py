import torch
from torch.nn import functional

from .base import Module


def normalise(x, weight, bias, eps, zero_centered_gamma):
    """An RMS norm if there is no bias. The arithmetic is in float32."""
    gain = weight.float() + zero_centered_gamma
    if bias is None:
        return functional.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)
    return functional.layer_norm(x.float(), gain.shape, gain, bias.float(), eps).to(x.dtype)


def norm_parameter(size, value, sequence_parallel, **placement):
    parameter = torch.nn.Parameter(torch.full((size,), float(value), **placement))
    parameter.sequence_parallel = sequence_parallel
    return parameter


class _Norm(Module):
    def __init__(
        self,
        normalized_shape=None,
        eps=1e-5,
        sequence_parallel=False,
        zero_centered_gamma=False,
        params_dtype=None,
        device=None,
        hidden_size=None,
    ):
        super().__init__()
        normalized_shape = normalized_shape or hidden_size  # its older name
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        options = {"sequence_parallel": sequence_parallel, "dtype": params_dtype, "device": device}
        self.weight = norm_parameter(normalized_shape, not zero_centered_gamma, **options)
        if isinstance(self, LayerNorm):
            self.bias = norm_parameter(normalized_shape, 0, **options)

    def forward(self, x):
        return normalise(x, self.weight, getattr(self, "bias", None), self.eps, self.zero_centered_gamma)


class LayerNorm(_Norm):
    pass


class RMSNorm(_Norm):
    pass
