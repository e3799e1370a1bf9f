"""Finds out whether the layers of a model type that is not listed have the form of one that is."""

import copy
import inspect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from reloom.errors import ReloomError
from reloom.fusion import layer_shapes
from reloom.fusion.layer_parts import Block
from reloom.fusion.layer_shapes import Shape
from reloom.fusion.layers import LayerForward
from reloom.fusion.model_types import REFUSED, TABLE, Row, refusal, row_of
from reloom.fusion.trial_run import check_against_stock

_LISTED = [shape for row in TABLE.values() for shape in row.stacks.values()]
_NORM_FIRST_SPEECH = replace(layer_shapes.WAV2VEC2, norm_first=True)
# Those whose layers need no more than a mask and rotary positions.
_FORMS = [
    shape
    for shape in dict.fromkeys([*_LISTED, layer_shapes.LLAMA, layer_shapes.DINOV2_SWIGLU, _NORM_FIRST_SPEECH])
    if shape.positions in (None, "rope") and not shape.time_first
]
# These act on large values alone, which a trial may never meet.
_LIMITS = ("attn_logit_softcapping", "clip_qkv")


def guess_row(model: PreTrainedModel) -> Row:
    """Raises `ReloomError` unless some stack of layers matches a known form, in names and in a trial run."""
    model_type, stacks = model.config.model_type, dict[str, Shape | None]()
    if model_type in REFUSED:
        raise ReloomError(str(refusal(model_type)))
    for stack, config in _modules_with_configs(model, model.config):
        for name, layers in stack.named_children():
            if isinstance(layers, nn.ModuleList) and len(layers):
                shape, kind = guess_shape(layers, name, config), type(stack).__name__
                # A row knows stacks by class, so all of one class must match alike.
                stacks[kind] = shape if stacks.get(kind, shape) == shape else None
    if not any(stacks.values()):
        raise ReloomError(str(refusal(model_type)))
    return Row("composite", {kind: shape for kind, shape in stacks.items() if shape}, skips_padding=False)


def _modules_with_configs(module: nn.Module, config: Any) -> list[tuple[nn.Module, Any]]:
    """Leaves out sub-models of listed types."""
    if isinstance(module, PreTrainedModel):
        config = module.config
        if row_of(config.model_type):
            return []
    return [
        (module, config),
        *(each for child in module.children() for each in _modules_with_configs(child, config)),
    ]


def guess_shape(layers: Iterable[nn.Module], name: str, config: Any) -> Shape | None:
    if any(getattr(config, limit, None) for limit in _LIMITS):
        return None
    for form in _FORMS:
        # Nothing is known of the loop, so each layer runs when it is called.
        shape = replace(form, layers=name, loop="adds_between_layers", guessed=True, sensitive_share=0)
        with suppress(ReloomError):
            if all(_passes(layer, shape, config) for layer in layers):
                return shape
    return None


def _passes(layer: nn.Module, shape: Shape, config: Any) -> bool:
    block = Block(layer, shape)
    # Attention code of a model's own may change its method with the input, as BigBird's does.
    code = inspect.unwrap(type(block.attention).forward).__code__
    weight = block.up.modules[0].weight
    if "ALL_ATTENTION_FUNCTIONS" not in code.co_names or weight.is_meta:
        return False
    if bool(vars(block.attention).get("is_causal")) != shape.is_decoder:
        return False
    if weight.dtype is not torch.float32 or not weight.is_cpu:  # rounding would hide a small difference
        layer = copy.deepcopy(layer).to("cpu", torch.float32)
    return check_against_stock(LayerForward(layer, shape, config, False, None))
