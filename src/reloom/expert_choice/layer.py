"""The module: parameters, settings, and ways to get them from elsewhere."""

import os
import warnings
from collections.abc import Callable
from functools import reduce
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from reloom.errors import ReloomError
from reloom.expert_choice.arguments import (
    ActType,
    Options,
    RankBy,
    Weights,
    check_count,
    check_options,
    parameter_shapes,
)
from reloom.expert_choice.functional import mix
from reloom.expert_choice.gradient_memory import release_gradient_memory
from reloom.expert_choice.paddle import read_layer, write_layer
from reloom.expert_choice.routing import Routing

Initialiser: TypeAlias = Callable[[Tensor], object]


class ExpertChoiceMoE(nn.Module):
    """A mixture of MLPs in which each expert picks its tokens from each sequence. Routing is not causal.

    With `p = softmax(gate)` over experts, `y[t] = x[t] + sum(p[t, e] * mlp_e(x[t]))` over the experts `e` that
    took token `t`. The defaults compute what Paddle's `FusedEcMoe` did.

    Args:
        act_type: "gelu" (exact), "relu" or "silu".
        capacity: tokens that each expert takes from each sequence. By default `seq_len // 16`.
        capacity_factor: sets the capacity to `ceil(capacity_factor * seq_len / num_experts)` instead.
        rank_by: experts prefer tokens by "probability" or by raw "logit". The earlier token wins a tie.
        residual: whether `x` is added to the result.
        weight_init: such as `torch.nn.init.xavier_uniform_`. Given each expert's matrix as `[out, in]`.
        bias_init: given each expert's bias as `[out]`. Both default to `torch.nn.Linear`'s distribution.
    """

    bmm_weight0: nn.Parameter
    bmm_bias0: nn.Parameter | None
    bmm_weight1: nn.Parameter
    bmm_bias1: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        inter_size: int,
        num_experts: int,
        act_type: ActType = "gelu",
        *,
        bias: bool = True,
        capacity: int | None = None,
        capacity_factor: float | None = None,
        rank_by: RankBy = "probability",
        residual: bool = True,
        weight_init: Initialiser | None = None,
        bias_init: Initialiser | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden_size", hidden_size)
        check_count("inter_size", inter_size)
        check_count("num_experts", num_experts)
        self.hidden_size, self.inter_size, self.num_experts = hidden_size, inter_size, num_experts
        self.act_type, self.rank_by, self.residual = act_type, rank_by, residual
        self.capacity, self.capacity_factor = capacity, capacity_factor
        check_options(self._options())
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ReloomError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
        for name, initialiser in ("weight_init", weight_init), ("bias_init", bias_init):
            if not (initialiser is None or callable(initialiser)):
                raise ReloomError(f"{name} must be a function that fills a tensor, not {initialiser!r}.")
        self._weight_init, self._bias_init = weight_init, bias_init
        for name, shape in parameter_shapes(num_experts, hidden_size, inter_size).items():
            if bias or "weight" in name:
                self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))
            else:
                self.register_parameter(name, None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            for weight, bias in (self.bmm_weight0, self.bmm_bias0), (self.bmm_weight1, self.bmm_bias1):
                bound = weight.shape[1] ** -0.5
                _initialise(weight.mT, self._weight_init, bound)
                if bias is not None:
                    _initialise(bias[:, 0], self._bias_init, bound)

    def forward(
        self, x: Tensor, gate: Tensor, mask: Tensor | None = None, *, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """The result has the shape and dtype of `x`.

        Args:
            x: `[batch, seq_len, hidden_size]`.
            gate: logits, `[batch, seq_len, num_experts]`.
            mask: `[batch, seq_len]`, 1 or True for a token and 0 for padding, like a tokenizer's `attention_mask`.
                Padding takes no slot and does not count towards `seq_len`.
            return_routing: return `(y, Routing)`.
        """
        y, routing = mix(x, gate, mask, self._weights(), self._options())
        return (y, routing) if return_routing else y

    def train(self, mode: bool = True) -> Self:
        if not mode:
            release_gradient_memory()
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled_call_impl": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_packs", None)  # Pickles of reloom 0.1 have it.
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        settings = {"act_type": self.act_type, "bias": self.bmm_bias0 is not None} | self._unlike(Options())
        sizes = f"{self.hidden_size}, {self.inter_size}, num_experts={self.num_experts}"
        return f"{sizes}, {_as_keywords(settings)}"

    @classmethod
    def from_dense(
        cls, up: nn.Linear, down: nn.Linear, num_experts: int, act_type: ActType = "gelu", **options: Any
    ) -> Self:
        """Gives a layer whose experts all start as copies of `down(act(up(x)))`. `options` are the constructor's."""
        for name, linear in ("up", up), ("down", down):
            if not isinstance(linear, nn.Linear):
                raise ReloomError(f"{name} must be a torch.nn.Linear, not {type(linear).__name__}.")
        if up.weight.shape != down.weight.shape[::-1]:
            raise ReloomError(
                f"up maps {up.in_features} features to {up.out_features}, so down must map them back, "
                f"not {down.in_features} to {down.out_features}."
            )
        check_count("num_experts", num_experts)
        dense = {"bmm_weight0": up.weight.T, "bmm_weight1": down.weight.T}
        biases = {"bmm_bias0": up.bias, "bmm_bias1": down.bias}
        dense |= {name: bias for name, bias in biases.items() if bias is not None}
        values = {name: tensor.detach().repeat(num_experts, 1, 1) for name, tensor in dense.items()}
        return cls._holding(values, act_type, options)

    @classmethod
    def from_paddle(
        cls, path: str | os.PathLike[str], act_type: ActType, *, prefix: str | None = None, **options: Any
    ) -> Self:
        """Reads a `FusedEcMoe` from a `.pdparams` file, which does not record the activation.

        `prefix` names the layer inside a larger model, as in "encoder.layers.3.moe". `options` are the
        constructor's; the dtype defaults to the file's.
        """
        check_options(Options(act_type))
        return cls._holding(read_layer(path, prefix), act_type, options)

    def to_paddle(self, path: str | os.PathLike[str], *, prefix: str = "") -> None:
        """Writes the parameters as a `.pdparams` file for `paddle.load`, replacing any file at `path`."""
        foreign = self._unlike(Options("relu" if self.act_type == "relu" else "gelu"))
        if foreign:
            warnings.warn(
                f"{path} will not record {_as_keywords(foreign)}, which Paddle's FusedEcMoe does not have: "
                "there these weights compute something else.",
                stacklevel=2,
            )
        write_layer(path, prefix, self._weights())

    @classmethod
    def _holding(cls, values: dict[str, Tensor], act_type: ActType, options: dict[str, Any]) -> Self:
        """Gives a layer that takes over `values` as its parameters, with zeros for absent biases."""
        first = values["bmm_weight0"]
        experts, hidden, inter = first.shape
        has_bias = "bmm_bias0" in values or "bmm_bias1" in values
        if has_bias and not options.get("bias", True):
            raise ReloomError("bias=False would drop the biases that these weights come with.")
        device = first.device if options.get("device") is None else options["device"]
        dtype = options.get("dtype") or reduce(torch.promote_types, [v.dtype for v in values.values()])
        # On the meta device, so that no time, memory or random numbers go into values that are replaced.
        layer = cls(
            hidden,
            inter,
            experts,
            act_type,
            **{"bias": has_bias, **options, "device": "meta", "dtype": dtype},
        )
        for name, blank in list(layer.named_parameters()):
            value = values[name] if name in values else first.new_zeros(blank.shape)
            layer.register_parameter(name, nn.Parameter(value.to(device, dtype)))
        return layer

    def _weights(self) -> Weights:
        return Weights(self.bmm_weight0, self.bmm_bias0, self.bmm_weight1, self.bmm_bias1)

    def _options(self) -> Options:
        return Options(self.act_type, self.capacity, self.capacity_factor, self.rank_by, self.residual)

    def _unlike(self, usual: Options) -> dict[str, object]:
        return {
            name: value for name, value in self._options()._asdict().items() if value != getattr(usual, name)
        }


def _initialise(stack: Tensor, initialiser: Initialiser | None, bound: float) -> None:
    if initialiser is None:
        stack.uniform_(-bound, bound)
    elif not stack.is_meta:
        # torch.nn.init would read the wrong fans from three axes, or from Paddle's [in, out].
        for own in stack:
            values = own.new_zeros(own.shape)
            returned = initialiser(values)
            own.copy_(returned if isinstance(returned, Tensor) else values)


def _as_keywords(settings: dict[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())
