"""Finds the calls in which nobody can read the padded positions, so that the layers may skip them."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from reloom.fusion.hooks import has_hooks
from reloom.fusion.layer_call import FusedLayer
from reloom.fusion.model_types import row_of
from reloom.fusion.override import Override, has_foreign_forward, is_stock, override_of
from reloom.kernels.private import is_being_transformed

# These read the first position, or pool under the mask.
_CLASSIFIERS = ("ForSequenceClassification", "ForMultipleChoice", "ForNextSentencePrediction")
_PER_TOKEN = (nn.Dropout, nn.GELU, nn.Identity, nn.LayerNorm, nn.Linear, nn.ReLU, nn.SiLU, nn.Tanh)
_LIBRARIES = ("torch.", "transformers.", "sentence_transformers.")


class PoolingCall(Override):
    """Wraps a method that returns only what was pooled from real tokens, if its parts are the stock ones."""

    def has_stock_parts(self) -> bool:
        raise NotImplementedError

    def hiding_padding(self, *args: Any, **kwargs: Any) -> Any:
        token = _caller.set(self)
        try:
            return self.stock(*args, **kwargs)
        finally:
            _caller.reset(token)


_caller: ContextVar[PoolingCall | None] = ContextVar("reloom_pooling_call", default=None)


def skips_padding(first: FusedLayer, mask: Tensor | None, is_whole_stack: bool) -> bool:
    """Decides for one chain of layers. Anything that looks between the layers breaks up a whole stack."""
    if mask is None:
        return False
    skips = first.skip_padding
    if skips is None:
        caller = _caller.get()
        skips = (
            is_whole_stack
            and caller is not None
            and _is_unwatched(caller.module)
            and caller.has_stock_parts()
        )
    own = mask[:, 0, 0] if mask.shape[2] == 1 else mask[:, 0].diagonal(dim1=1, dim2=2)
    first.last_padding = own.clone(), skips
    return skips


class ClassifierForward(PoolingCall):
    description = "lets its layers skip padding"

    @staticmethod
    def suits(model: Any) -> bool:
        row = row_of(model.config.model_type)
        is_classifier = type(model).__name__.endswith(_CLASSIFIERS) and is_stock(model)
        # The others return their encoder's states or their cache, or record every layer's as speech heads do.
        is_text_encoder = row is not None and row.kind == "encoder" and model.main_input_name == "input_ids"
        return is_classifier and is_text_encoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_transformed() or self.module.training:
            return self.stock(*args, **kwargs)
        output = self.hiding_padding(*args, **kwargs)
        values = output.values() if isinstance(output, dict) else output
        # A head that was replaced may hand its tokens on. Recorded outputs are tuples, and have their padding.
        if any(isinstance(each, torch.Tensor) and each.dim() > 2 for each in values):
            return self.stock(*args, **kwargs)
        return output

    def has_stock_parts(self) -> bool:
        base = self.module.base_model
        readers = [each for each in self.module.children() if each is not base]
        readers += [each for name, each in base.named_children() if name == "pooler"]
        return is_stock(base) and all(
            (type(part).__module__.startswith("transformers.") or type(part) in _PER_TOKEN)
            and getattr(part, "summary_type", "first") == "first"
            for reader in readers
            for part in reader.modules()
        )


def _is_unwatched(module: nn.Module) -> bool:
    """Tells whether no hook or code of the user's sees what the parts give. Fused layers watch their own insides."""
    return (
        type(module).__module__.startswith(_LIBRARIES)
        and not (has_hooks(module) or has_foreign_forward(module))
        and (isinstance(override_of(module), FusedLayer) or all(map(_is_unwatched, module.children())))
    )
