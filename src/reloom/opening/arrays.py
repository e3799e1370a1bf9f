"""Opens a mapping of Hugging Face's names to NumPy arrays or torch tensors, such as a state dict."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.request import Request
from reloom.layouts.base import Adapter
from reloom.layouts.peft.in_saves import saved_adapter
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.opening.checkpoints import Opening
from reloom.tensor.dtypes import BY_NAME, Array, raw
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import stored


def open_arrays(arrays: Mapping[str, object], opening: Opening) -> Model:
    def read(request: Request, ledger: Ledger) -> Model | Adapter:
        ledger.add({name: _lazy(name, values) for name, values in arrays.items()})
        if adapter := saved_adapter(request, ledger):
            return adapter
        if not request.stated("model_type"):
            raise ReloomError(
                "Tensors alone do not say what model they are. Name its config with config=.", code="usage"
            )
        return read_hf_names(ledger, request.resolve({}, ledger.remarks))

    return opening.in_memory("arrays", read)


def _lazy(name: object, values: object) -> Tensor:
    if isinstance(name, str) and isinstance(values, Tensor):
        return values
    if isinstance(name, str) and isinstance(values, np.ndarray) and values.dtype.name in BY_NAME:
        dtype = BY_NAME[values.dtype.name]
        return stored(_Memory(np.asarray(values, dtype, order="C")), 0, values.shape, dtype)
    raise ReloomError(
        f"{name!r:.200} is a {type(values).__name__}, and not a named array of numbers.", code="usage"
    )


@dataclass(frozen=True, eq=False)
class _Memory:
    array: Array

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            buffer[:] = raw(self.array)[offset : offset + len(buffer)]
