"""A small result that takes a pass over whole tensors, and that every window of them needs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar
from uuid import uuid4

T = TypeVar("T")


@dataclass(frozen=True)
class Memo(Generic[T]):
    """Each process computes it once, however many pickled copies it gets. So `compute` must be deterministic."""

    compute: Callable[[], T] = field(compare=False)
    key: int = field(default_factory=lambda: uuid4().int)

    def __call__(self) -> T:
        if not (known := _known(self.key)):
            known.append(self.compute())
        result: T = known[0]
        return result


@lru_cache(maxsize=4096)
def _known(key: int) -> list[Any]:
    return []
