"""A stand-in for the removed `optimum.bettertransformer`: change the import and keep the calls."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from reloom.errors import ReloomError
from reloom.fusion.api import Model, fuse, unfuse
from reloom.fusion.model_types import REFUSED, TABLE, refusal, row_of

__all__ = ["BetterTransformer", "BetterTransformerManager"]

# Their loss, or the usual decoding of their logits, runs over padded positions too.
_HEADS_THAT_READ_PADDING = ("ForQuestionAnswering", "ForCTC", "ForXVector", "ForAudioFrameClassification")


# Code written for optimum catches these built-in types.
class _UnknownTypeError(ReloomError, NotImplementedError):
    pass


class _RefusedError(ReloomError, ValueError):
    pass


class BetterTransformerManager:
    """It answers optimum's questions about model types, such as `supports("bert")`."""

    @staticmethod
    def supports(model_type: str) -> bool:
        return refusal(model_type) is None

    @staticmethod
    def cannot_support(model_type: str) -> bool:
        """Tells whether the type is known not to fit, as opposed to merely unknown."""
        return model_type in REFUSED

    @staticmethod
    def requires_nested_tensor(model_type: str) -> bool:
        """Optimum's answer. reloom uses no nested tensors; `reloom fusable` says where it skips padding."""
        return model_type not in TABLE or TABLE[model_type].nested

    @staticmethod
    def requires_strict_validation(model_type: str) -> bool:
        """Optimum's answer. reloom checks the structure of every layer that it fuses."""
        return model_type not in TABLE or TABLE[model_type].strict


class BetterTransformer:
    """It has optimum's `transform` and `reverse`, which call `reloom.fuse` and `reloom.unfuse`."""

    @staticmethod
    def transform(
        model: Model,
        keep_original_model: bool = False,
        max_memory: dict[Any, Any] | None = None,
        offload_dir: object = None,
    ) -> Model:
        """Runs `reloom.fuse`, on a copy if `keep_original_model`, and leaves zeros at padding as optimum did.

        `max_memory` and `offload_dir` told optimum where to put the weights again. Here they never move.
        """
        try:
            fused = copy.deepcopy(model) if keep_original_model else model
            fuse(fused, skip_padding=True if _has_zeros_at_padding(model) else None)
        except ReloomError as error:
            model_type = getattr(getattr(model, "config", None), "model_type", None)
            unknown = isinstance(model_type, str) and model_type not in REFUSED and refusal(model_type)
            raise (_UnknownTypeError if unknown else _RefusedError)(str(error)) from None
        vars(fused)["use_bettertransformer"] = True
        return fused

    @staticmethod
    def reverse(bt_model: Model) -> Model:
        """Calls `reloom.unfuse`. Saving does not need it."""
        vars(bt_model).pop("use_bettertransformer", None)
        return unfuse(bt_model)


def _has_zeros_at_padding(model: object) -> bool:
    """Tells whether optimum removed this model's padding, and the model itself is not known to read it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return all(
        (row := row_of(each.config.model_type)) is not None
        and (not row.stacks or (row.nested and row.skips_padding))
        and not any(kind.__name__.endswith(_HEADS_THAT_READ_PADDING) for kind in type(each).__mro__)
        and getattr(getattr(each, "sequence_summary", None), "summary_type", "first") == "first"
        # wav2vec2 then has convolutions after its encoder.
        and not getattr(each.config, "add_adapter", False)
        for each in modules
        if isinstance(each, PreTrainedModel)
    )
