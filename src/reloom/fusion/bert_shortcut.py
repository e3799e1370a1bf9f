"""Runs a plain call of a BERT-like model on the native kernels, from its ids to its pooled output.

For one short query, transformers' decorators, embeddings, mask builder and pooler are a good part of the call.
"""

import ctypes
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from reloom.fusion import lowering, native_masks
from reloom.fusion.fast_operators import weight_and_bias
from reloom.fusion.hooks import attention_backend, has_hooks, recorded
from reloom.fusion.layers import LayerForward, StackForward
from reloom.fusion.masks import Sight
from reloom.fusion.override import Override, argument_names, is_stock, override_of
from reloom.fusion.padding import skips_padding
from reloom.fusion.snapshot import Snapshot
from reloom.kernels import launch
from reloom.kernels.choice import library_for, loses_to_onednn, pinned, pinning
from reloom.kernels.native_linear import linear_program
from reloom.kernels.operands import Operands, is_plain
from reloom.kernels.private import (
    BUFFERS,
    address_of,
    has_dispatch_mode,
    has_global_hooks,
    is_being_transformed,
)
from reloom.native.library import Library, Unsupported

_MODELS = {"BertModel", "CamembertModel", "RobertaModel", "XLMRobertaModel"}
_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_TABLES = {"ids": "word_embeddings", "types": "token_type_embeddings", "positions": "position_embeddings"}
# Its strides are 0, so it has any size.
_ZEROS = torch.zeros((), dtype=torch.int64, device="cpu").expand(2, 2)

# This says, for the code that would be left out and a dtype, whether `_Whole` does the same.
_proven: dict[object, bool] = {}


class ShortcutForward(Override):
    description = "calls its fused layers directly"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.names = argument_names(module)
        self._whole: _Whole | None = None

    @staticmethod
    def suits(model: nn.Module) -> bool:
        return type(model).__name__ in _MODELS and is_stock(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed() or torch.is_grad_enabled():
            return self.stock(*args, **kwargs)
        given = dict(zip(self.names, args, strict=False), **kwargs)
        if len(given) == len(args) + len(kwargs) and _is_plain_call(given):
            with suppress(Unsupported):
                whole, _memory = self._current()
                return whole(given["input_ids"], given.get("token_type_ids"), given.get("attention_mask"))
        return self.stock(*args, **kwargs)

    def prepare(self) -> None:
        with suppress(Unsupported), torch.no_grad():
            self._current()

    def _current(self) -> "tuple[_Whole, object]":
        """Gives the model as it is now, and what keeps its memory alive."""
        library, whole = library_for(pinned()), self._whole
        if has_global_hooks() or recorded() or has_dispatch_mode() or torch.is_autocast_enabled("cpu"):
            raise Unsupported("something watches the modules")
        if whole is not None and whole.library is library and (memory := whole.memory()):
            return whole, memory
        self._whole = None
        Operands(library, self.module.dtype, None)  # This refuses a dtype before the slower checks.
        chain = _chain(self.module)
        operands = Operands(library, chain[0].block.up.dtype, chain[0].precision)
        if chain[0].precision != "int8" and loses_to_onednn(library, operands.dtype):
            raise Unsupported("oneDNN is faster")
        whole = _Whole(self.module, chain, library, operands)
        if (key := (*whole.code(), operands.dtype)) not in _proven:
            try:
                _proven[key] = _is_faithful(self.module, chain, library)
            except (AttributeError, RuntimeError, TypeError):  # Its parts have other names or arguments.
                _proven[key] = False
        if not _proven[key]:
            raise Unsupported("this release of transformers does something more")
        self._whole = whole
        return whole, operands


def _is_plain_call(given: dict[str, Any]) -> bool:
    ids = given.get("input_ids")
    if ids is None or not is_plain(ids) or ids.dim() != 2 or not ids.numel():
        return False
    return all(
        (value is None or (name == "return_dict" and value is True))
        or (name in _INPUTS and is_plain(value) and value.shape == ids.shape)
        for name, value in given.items()
    )


def _chain(model: Any) -> list[LayerForward]:
    """Gives every layer, if nothing would notice that the model's modules are not called."""
    config, stack = model.config, override_of(model.encoder)
    if not (
        all(
            getattr(config, name) is False
            for name in ("output_hidden_states", "output_attentions", "is_decoder")
        )
        and config.return_dict is True
        and "is_causal" not in vars(config)
        and attention_backend(config) == "sdpa"
        and isinstance(stack, StackForward)
        and all(is_stock(each) and not each.training for each in model.modules())
        and not any(has_hooks(each) for each in model.modules() if each is not model)
    ):
        raise Unsupported("the model is not as it was loaded")
    first = override_of(next(iter(model.encoder.layer), model.encoder))
    if (
        not isinstance(first, LayerForward)
        or first.watch.obstacle()
        or not (chain := stack.chain_from(first))
    ):
        raise Unsupported("a layer is not fused")
    return chain


class _Whole:
    """Holds one program for the embeddings and the layers, and one for the pooler."""

    def __init__(self, model: Any, chain: list[LayerForward], library: Library, operands: Operands) -> None:
        self.model, self.first, self.library, self.dtype = model, chain[0], library, operands.dtype
        self.embeddings, exact = model.embeddings, operands.unrounded()
        tables = {ids: _part(self.embeddings, name, nn.Embedding) for ids, name in _TABLES.items()}
        if any(each.max_norm is not None or not each.weight.is_contiguous() for each in tables.values()):
            raise Unsupported("an embedding is not a plain table")
        start = lowering.Embeddings(
            tuple((ids, exact.linear(each.weight, None).matrix) for ids, each in tables.items()),
            lowering.describe_norm(_part(self.embeddings, "LayerNorm", nn.LayerNorm), exact),
        )
        _part(self.embeddings, "dropout", nn.Dropout)
        self.width, self.pooler = start.tables[0][1].inputs, None
        layers = tuple(lowering.describe(layer.block, operands) for layer in chain)
        wirings = (lowering.Wiring("spans", None, (), None),) * len(layers)
        self.program = lowering.program_for(self.width, layers, wirings, start)
        if model.pooler is not None:
            _part(model.pooler, "activation", nn.Tanh)
            dense = exact.linear(*weight_and_bias(_part(model.pooler, "dense", nn.Linear)))
            self.pooler, self.pooled_width = linear_program(dense, self.width, "tanh"), dense.matrix.outputs
        # RoBERTa counts its real tokens, and BERT has a buffer of positions.
        self.count_positions = getattr(self.embeddings, "create_position_ids_from_input_ids", None)
        self.parts = model, model.encoder, self.embeddings, model.pooler or model
        self.snapshot = Snapshot(model.modules(), operands)
        self.settings = self.code(), dict(vars(model.config))

    def code(self) -> list[object]:
        return [type(part).forward for part in self.parts]

    def memory(self) -> object | None:
        has_pooler = self.model.pooler is not None
        is_same = (self.code(), vars(self.model.config)) == self.settings and has_pooler == bool(self.pooler)
        return self.snapshot.memory() if is_same else None

    def __call__(self, ids: Tensor, types: Tensor | None, mask: Tensor | None) -> Any:
        """Each of torch's ops would cost one query a percent, because the weights flush its code from the cache."""
        count, length = ids.shape
        buffers = vars(self.embeddings)[BUFFERS]
        positions = buffers["position_ids"]
        if self.count_positions:
            positions = self.count_positions(ids, self.embeddings.padding_idx)
        elif count > 1:
            positions = positions.expand(count, -1)
        if types is None and _is_filled_with(buffers["token_type_ids"], 0):
            types = _ZEROS
        tensors: dict[Any, Any] = dict(zip(_TABLES, (ids, types, positions), strict=True))
        if not all(
            each is not None and is_plain(each) and each.dtype is torch.int64 for each in tensors.values()
        ):
            raise Unsupported("the ids are not int64")
        if positions.dim() != 2 or positions.shape[0] != count or positions.shape[1] < length:
            raise Unsupported("the input is longer than the model takes")

        batch, tensors["spans"] = launch.Batch(count, length, length), None
        if mask is not None and not _is_filled_with(mask, 1):
            sight = Sight(mask.bool()[:, None, None], causal=False, blind_gives_zeros=True)
            skips = skips_padding(self.first, sight.mask, is_whole_stack=True)
            batch, (tensors["spans"],) = native_masks.arrange(
                (count, length), [sight], self.first.shape, skips
            )
        outputs: list[Any] = [batch.blank(self.width)]
        launch.run(self.library, self.program, batch, tensors | {"result": outputs[0]})
        self.first.detour = None
        if self.pooler is not None:
            firsts = launch.Batch(count, 1, 1)
            pooled = firsts.blank(self.pooled_width)
            launch.run(self.library, self.pooler, firsts, {"x": outputs[0], "y": pooled})
            outputs.append(pooled.squeeze_(1))
        if self.dtype is not torch.float32:
            outputs = [each.to(self.dtype) for each in outputs]
        return BaseModelOutputWithPoolingAndCrossAttentions(*outputs)


def _is_filled_with(tensor: Tensor, value: int) -> bool:
    if not (is_plain(tensor) and tensor.dtype is torch.int64 and tensor.is_contiguous()):
        return bool((tensor == value).all())
    return (
        ctypes.string_at(address_of(tensor), tensor.nbytes)
        == value.to_bytes(8, sys.byteorder) * tensor.numel()
    )


def _part(module: nn.Module, name: str, kind: type[nn.Module]) -> Any:
    if type(part := getattr(module, name, None)) is not kind:
        raise Unsupported(f"{name} is not a {kind.__name__}")
    return part


def _is_faithful(model: Any, chain: list[LayerForward], library: Library) -> bool:
    """Compares `_Whole` with this release's own `forward`, on ids with padding and token types and without."""
    operands = Operands(library, chain[0].block.up.dtype, None)
    whole, ids = _Whole(model, chain, library, operands), torch.tensor([[3, 0, 2, 1]], device="cpu")
    limit = 1e-4 if operands.dtype is torch.float32 else 1e-1
    for types, mask in (None, None), (ids % model.config.type_vocab_size, ids != 1):
        found = whole(ids, types, mask)
        with pinning("stock"):
            wanted = type(model).forward(model, input_ids=ids, token_type_ids=types, attention_mask=mask)
        chain[0].last_padding = None
        if type(found) is not type(wanted) or found.keys() != wanted.keys():
            return False
        for ours, theirs in zip(found.values(), wanted.values(), strict=True):
            if ours.shape != theirs.shape or (ours[:, :3] - theirs[:, :3]).norm() > limit * theirs.norm():
                return False
    return True
