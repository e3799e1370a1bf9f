"""A stand-in for the removed `optimum.bettertransformer`: change the import and keep the calls."""

import copy
from typing import Any

from reloom.errors import ReloomError
from reloom.fusion.api import Model, fuse, unfuse
from reloom.fusion.model_types import REFUSED, TABLE, refusal

__all__ = ["BetterTransformer", "BetterTransformerManager"]


# Code written for optimum catches these built-in types.
class _UnknownTypeError(ReloomError, NotImplementedError):
    pass


class _RefusedError(ReloomError, ValueError):
    pass


class BetterTransformerManager:
    """Answers about model types, such as "bert"."""

    @staticmethod
    def supports(model_type: str) -> bool:
        return refusal(model_type) is None

    @staticmethod
    def cannot_support(model_type: str) -> bool:
        """Whether the type is known not to fit, as opposed to merely unknown."""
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
    @staticmethod
    def transform(
        model: Model,
        keep_original_model: bool = False,
        max_memory: dict[Any, Any] | None = None,
        offload_dir: object = None,
    ) -> Model:
        """`reloom.fuse`, on a copy if `keep_original_model`.

        `max_memory` and `offload_dir` told optimum where to put the weights again. Here they never move.
        """
        try:
            fused = fuse(copy.deepcopy(model) if keep_original_model else model)
        except ReloomError as error:
            model_type = getattr(getattr(model, "config", None), "model_type", None)
            unknown = isinstance(model_type, str) and model_type not in REFUSED and refusal(model_type)
            raise (_UnknownTypeError if unknown else _RefusedError)(str(error)) from None
        vars(fused)["use_bettertransformer"] = True
        return fused

    @staticmethod
    def reverse(bt_model: Model) -> Model:
        """`reloom.unfuse`. Saving does not need it."""
        vars(bt_model).pop("use_bettertransformer", None)
        return unfuse(bt_model)
