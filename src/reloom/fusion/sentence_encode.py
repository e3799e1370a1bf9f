"""`SentenceTransformer.encode`, which pools under the mask and so never shows its caller any padding."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from reloom.fusion.model_types import row_of
from reloom.fusion.override import argument_names, has_foreign_forward, is_stock
from reloom.fusion.padding import PoolingCall
from reloom.kernels.private import CHILDREN

_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")


class EncodeCall(PoolingCall):
    """The model's `forward` returns every token's embedding, and so computes them all."""

    description = "lets its layers skip padding in `encode`"
    method = "encode"
    is_faithful: bool | None = None  # The first use of `_encode_one` compares it with the stock code.

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.names = argument_names(module, self.method)

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return _name_in_library(module) == "SentenceTransformer" and not has_foreign_forward(module, "encode")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.names, args, strict=False), **kwargs)
        if given.get("output_value", "sentence_embedding") != "sentence_embedding":
            return self.stock(*args, **kwargs)
        found = None
        if self.is_faithful is not False and len(given) == len(args) + len(kwargs):
            # The stock code then raises its own error.
            with suppress(AttributeError, KeyError, RuntimeError):
                found = self._encode_one(given)
        if found is not None and self.is_faithful:
            return found
        wanted = self.hiding_padding(*args, **kwargs)
        if found is not None:
            self.is_faithful = type(wanted) is np.ndarray and np.array_equal(found, wanted)
        return wanted

    def _encode_one(self, given: dict[str, Any]) -> Any:
        """Embeds one text with no other options, or gives None.

        The stock code walks every module three times to set its mode and device, which is a fifth of the call.
        """
        model, text = self.module, given.get(self.names[0])
        texts = text if type(text) is list else [text]
        if not (
            given.keys() <= {self.names[0], "normalize_embeddings"}
            and len(texts) == 1
            and type(texts[0]) is str
            and model.default_prompt_name is model.truncate_dim is None
            and model.device.type == "cpu"
            and _is_in_eval_mode(model)
        ):
            return None
        with torch.inference_mode():
            embeddings = model(model.preprocess(texts))["sentence_embedding"]
            if given.get("normalize_embeddings"):
                embeddings = F.normalize(embeddings)
        rows = embeddings.float().numpy() if embeddings.dtype is torch.bfloat16 else embeddings.numpy()
        return rows if texts is text else rows[0]

    def has_stock_parts(self) -> bool:
        parts = list(self.module.children())
        if [_name_in_library(each) for each in parts[:2]] != ["Transformer", "Pooling"]:
            return False
        model = parts[0].auto_model
        row = row_of(model.config.model_type)
        return (
            is_stock(model)
            and row is not None
            and row.skips_padding
            # With sound or images the mask does not line up with the states, and pooling ignores it.
            and model.main_input_name == "input_ids"
            and model.config.model_type != "vilt"
            and all(
                _name_in_library(each) in _AFTER_POOLING
                and getattr(each, "module_input_name", "sentence_embedding") == "sentence_embedding"
                for each in parts[2:]
            )
        )


def _name_in_library(module: nn.Module) -> str | None:
    kind = type(module)
    return kind.__name__ if kind.__module__.startswith("sentence_transformers.") else None


def _is_in_eval_mode(root: nn.Module) -> bool:
    states = [vars(root)]
    for state in states:
        states += [vars(child) for child in state[CHILDREN].values() if child is not None]
    return not any(state["training"] for state in states)
