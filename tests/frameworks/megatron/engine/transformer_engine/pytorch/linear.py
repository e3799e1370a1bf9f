import torch
from torch.nn import functional

from .base import Module
from .norms import norm_parameter, normalise


class _Linears(Module):
    """A weight and a bias for each suffix. An absent bias is an empty tensor, outside the state dict."""

    def __init__(
        self,
        suffixes,
        in_features,
        out_features,
        *,
        init_method,
        bias=True,
        return_bias=False,
        parallel_mode=None,
        tp_group=None,
        tp_size=1,
        sequence_parallel=False,
        params_dtype=None,
        device=None,
        fuse_wgrad_accumulation=False,
        get_rng_state_tracker=None,
        rng_tracker_name=None,
        ub_name=None,
    ):
        super().__init__()
        self.tp_group, self.tp_size = tp_group, tp_size if tp_group is None else tp_group.size()
        self.parallel_mode, self.sequence_parallel = parallel_mode, sequence_parallel and self.tp_size > 1
        self.use_bias, self.return_bias, self.apply_bias = bias, return_bias, bias and not return_bias
        self.in_features = self._share(in_features, "row")
        self.out_features = self._share(out_features, "column")
        placement = {"dtype": params_dtype, "device": device}
        for suffix in suffixes:
            weight = torch.nn.Parameter(torch.empty(self.out_features, self.in_features, **placement))
            init_method(weight)
            setattr(self, f"weight{suffix}", _cut(weight, int(parallel_mode == "row")))
            setattr(self, f"bias{suffix}", self._bias(placement))

    def _share(self, size, mode):
        ranks = self.tp_size if self.parallel_mode == mode else 1
        assert size % ranks == 0, f"{size} is not divisible by {ranks}"
        return size // ranks

    def _bias(self, placement):
        if not self.use_bias:
            return torch.empty(0, **placement)
        bias = torch.nn.Parameter(torch.zeros(self.out_features, **placement))
        if self.parallel_mode == "row":
            bias.sequence_parallel = self.sequence_parallel
        return _cut(bias, 0) if self.parallel_mode == "column" else bias

    def _project(self, x):
        from megatron.core.tensor_parallel import mappings  # which imports this package

        mode = self.parallel_mode if self.tp_size > 1 else None
        if mode == "column" and self.sequence_parallel:
            x = mappings.gather_from_sequence_parallel_region(x, group=self.tp_group)
        elif mode == "column":
            x = mappings.copy_to_tensor_model_parallel_region(x, group=self.tp_group)
        y = functional.linear(x, self.weight)
        if mode == "row" and self.sequence_parallel:
            y = mappings.reduce_scatter_to_sequence_parallel_region(y, group=self.tp_group)
        elif mode == "row":
            y = mappings.reduce_from_tensor_model_parallel_region(y, group=self.tp_group)
        if self.return_bias:
            return y, self.bias
        return y + self.bias if self.use_bias else y


def _cut(parameter, axis):
    parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, axis, 1
    return parameter


class Linear(_Linears):
    def __init__(self, in_features, out_features, **options):
        super().__init__([""], in_features, out_features, **options)

    def forward(self, x, is_first_microbatch=None):
        return self._project(x)


class LayerNormLinear(_Linears):
    def __init__(
        self,
        in_features,
        out_features,
        eps=1e-5,
        normalization="LayerNorm",
        zero_centered_gamma=False,
        return_layernorm_output=False,
        **options,
    ):
        super().__init__([""], in_features, out_features, **options)
        self.return_layernorm_output = return_layernorm_output
        self.eps, self.normalization, self.zero_centered_gamma = eps, normalization, zero_centered_gamma
        like = {
            "sequence_parallel": self.sequence_parallel,
            "dtype": self.weight.dtype,
            "device": self.weight.device,
        }
        self.layer_norm_weight = norm_parameter(in_features, not zero_centered_gamma, **like)
        self.layer_norm_bias = None if normalization == "RMSNorm" else norm_parameter(in_features, 0, **like)
        # The norm is registered first, and the optimizer's flat buffers follow that order.
        for name in [name for name in ("weight", "bias") if name in self._parameters]:
            self._parameters[name] = self._parameters.pop(name)

    def forward(self, x, is_first_microbatch=None):
        norm = (self.layer_norm_weight, self.layer_norm_bias, self.eps, self.zero_centered_gamma)
        y = self._project(normed := normalise(x, *norm))
        if not self.return_layernorm_output:
            return y
        return (*y, normed) if self.return_bias else (y, normed)


class GroupedLinear(_Linears):
    """Its caller does the communication."""

    def __init__(self, num_gemms, in_features, out_features, **options):
        super().__init__(range(num_gemms), in_features, out_features, **options)
        self.num_gemms = num_gemms
        if self.tp_size > 1 and self.use_bias:
            raise ValueError("GroupedLinear doesn't support bias when TP > 1.")

    def forward(self, x, m_splits, is_first_microbatch=None):
        experts = range(self.num_gemms)
        biases = [getattr(self, f"bias{expert}") for expert in experts]
        rows = x.split([int(count) for count in m_splits])
        y = torch.cat(
            [
                functional.linear(
                    rows[e], getattr(self, f"weight{e}"), biases[e] if self.apply_bias else None
                )
                for e in experts
            ]
        )
        return (y, biases) if self.return_bias else y
