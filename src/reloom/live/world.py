"""The ranks that share a live model, and how they come to agree."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

from reloom.errors import ReloomError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """By default, one process that needs no process group."""

    rank: int = 0
    size: int = 1

    @classmethod
    def of_the_job(cls) -> "World":
        is_distributed = distributed.is_available() and distributed.is_initialized()
        return cls(distributed.get_rank(), distributed.get_world_size()) if is_distributed else cls()

    def from_every_rank(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    @contextmanager
    def agreeing(self) -> Iterator[None]:
        """A failure in the block on any rank is raised on all, so that none goes on to wait for the others."""
        try:
            yield
        except Exception as failure:
            self.from_every_rank((str(failure), getattr(failure, "code", "refused")))
            raise
        for rank, failed in enumerate(self.from_every_rank(None)):
            if failed:
                raise ReloomError(f"On rank {rank}: {failed[0]}", code=failed[1])
