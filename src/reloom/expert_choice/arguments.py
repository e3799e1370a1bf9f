"""The layer's settings and weights, and the refusal of those that do not fit."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from reloom.errors import ReloomError

ActType: TypeAlias = Literal["gelu", "relu", "silu"]
RankBy: TypeAlias = Literal["probability", "logit"]


class Options(NamedTuple):
    """The defaults are what Paddle's kernel did."""

    act_type: ActType = "gelu"
    capacity: int | None = None
    capacity_factor: float | None = None
    rank_by: RankBy = "probability"
    residual: bool = True


class Weights(NamedTuple):
    bmm_weight0: Tensor  # [experts, hidden, inter]
    bmm_bias0: Tensor | None  # [experts, 1, inter]
    bmm_weight1: Tensor  # [experts, inter, hidden]
    bmm_bias1: Tensor | None  # [experts, 1, hidden]


def parameter_shapes(experts: int, hidden: int, inter: int) -> dict[str, tuple[int, int, int]]:
    return {
        "bmm_weight0": (experts, hidden, inter),
        "bmm_bias0": (experts, 1, inter),
        "bmm_weight1": (experts, inter, hidden),
        "bmm_bias1": (experts, 1, hidden),
    }


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ReloomError(f"{name} must be a whole number of at least 1, not {value!r}.")


def check_options(options: Options) -> None:
    if options.act_type not in ("gelu", "relu", "silu"):
        raise ReloomError(f"act_type must be 'gelu', 'relu' or 'silu', not {options.act_type!r}.")
    if options.rank_by not in ("probability", "logit"):
        raise ReloomError(f"rank_by must be 'probability' or 'logit', not {options.rank_by!r}.")
    factor = options.capacity_factor
    if options.capacity is not None:
        check_count("capacity", options.capacity)
        if factor is not None:
            raise ReloomError("Set capacity or capacity_factor, not both.")
    elif factor is not None and not (isinstance(factor, Real) and 0 < float(factor) < math.inf):
        raise ReloomError(f"capacity_factor must be a finite number above 0, not {factor!r}.")


def check_shapes(shapes: dict[str, Sequence[int]]) -> None:
    """Holds the other parameters to the sizes of `bmm_weight0`."""
    sizes = shapes["bmm_weight0"]
    if len(sizes) != 3 or 0 in sizes:
        raise ReloomError(f"bmm_weight0 must be [num_experts, hidden_size, inter_size], not {list(sizes)}.")
    for name, wanted in parameter_shapes(*sizes).items():
        if name in shapes and tuple(shapes[name]) != wanted:
            raise ReloomError(
                f"{name} must be {list(wanted)} to go with a bmm_weight0 of {list(sizes)}, not {list(shapes[name])}."
            )


def check_tensors(x: Tensor, gate: Tensor, mask: Tensor | None, weights: Weights) -> None:
    parameters = {
        name: tensor
        for name, tensor in zip(Weights._fields, weights, strict=True)
        if tensor is not None or "weight" in name
    }
    tensors = {"x": x, "gate": gate, **parameters, **({} if mask is None else {"mask": mask})}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise ReloomError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
        if tensor.device != x.device:
            raise ReloomError(f"{name} is on {tensor.device}, but x is on {x.device}.")
        if name != "mask" and not tensor.is_floating_point():
            raise ReloomError(f"{name} must hold floating-point numbers, not {tensor.dtype}.")
        if name in parameters and tensor.dtype != x.dtype and not _autocast_joins(x, tensor):
            raise ReloomError(
                f"{name} is {tensor.dtype}, but x is {x.dtype}. Cast one, or use torch.autocast."
            )
    check_shapes({name: tensors[name].shape for name in parameters})
    experts, hidden, _ = weights.bmm_weight0.shape
    if x.dim() != 3 or x.shape[2] != hidden:
        raise ReloomError(f"x must be [batch, seq_len, hidden_size={hidden}], not {list(x.shape)}.")
    if gate.shape != (*x.shape[:2], experts):
        raise ReloomError(
            f"gate must be [batch, seq_len, num_experts] = {[*x.shape[:2], experts]}, not {list(gate.shape)}."
        )
    if mask is not None and mask.shape != x.shape[:2]:
        raise ReloomError(f"mask must be [batch, seq_len] = {list(x.shape[:2])}, not {list(mask.shape)}.")
    if mask is not None and mask.is_floating_point():
        # An additive attention mask marks real tokens with 0, and so would be read inside out.
        raise ReloomError(
            f"mask must hold booleans or integers, 1 for a token and 0 for padding, not {mask.dtype}."
        )


def _autocast_joins(x: Tensor, parameter: Tensor) -> bool:
    kind = x.device.type
    return (
        kind != "meta" and torch.is_autocast_enabled(kind) and torch.float64 not in (x.dtype, parameter.dtype)
    )
