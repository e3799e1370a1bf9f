"""Gives one module a faster `forward`, and takes it away again."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn


class Override:
    """Stands in for one method, usually `forward`, on one instance.

    The module keeps its class, parameters and hooks, which transformers needs to save it and to record its
    outputs.
    """

    description: str
    method = "forward"

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.method)(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lets `inspect.signature` see the stock arguments, which `generate` and `Trainer` look for."""
        bound: Callable[..., Any] = getattr(type(self.module), self.method).__get__(self.module)
        return bound

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this from the outermost `forward`."""
        return self.__wrapped__.__code__

    def install(self) -> None:
        vars(self.module)[self.method] = self

    def ready(self) -> "Override | None":
        """Returns what does the work, which a copy or a pickle builds only when it is first needed."""
        return self


def override_of(module: nn.Module) -> Override | None:
    found = vars(module).get("forward")
    return found.ready() if isinstance(found, Override) else None


def remove_override(module: nn.Module) -> None:
    if isinstance(vars(module).get("forward"), Override):
        del vars(module)["forward"]


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether someone else, such as accelerate's offloading, has replaced `forward` on this instance."""
    return "forward" in vars(module) and not isinstance(vars(module)["forward"], Override)


def is_stock(module: nn.Module) -> bool:
    """Whether the module runs torch's or transformers' own code, which is all that the table describes."""
    return type(module).__module__.startswith(("torch.nn.modules.", "transformers.")) and not (
        has_foreign_forward(module)
    )


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """The arguments that `forward` takes by position, in order."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
