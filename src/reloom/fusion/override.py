"""Gives one module a faster `forward`, and takes it away again."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn

from reloom.kernels.private import REPLICATE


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
        vars(self.module).update({self.method: self, REPLICATE: self.replica})

    def prepare(self) -> None:
        """Makes whatever the first call would have to, so that forked workers share it."""

    def ready(self) -> "Override | None":
        """Returns what does the work, which a copy or a pickle builds only when it is first needed."""
        return self

    def replica(self) -> nn.Module:
        """`nn.DataParallel` gets stock modules, because an override would run the original's weights.

        Pickles hold this method's name.
        """
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        remove_override(replica)
        return replica


def override_of(module: nn.Module) -> Override | None:
    found = vars(module).get("forward") or vars(module).get("encode")
    return found.ready() if isinstance(found, Override) else None


def remove_override(module: nn.Module) -> None:
    state = vars(module)
    for method in "forward", "encode":
        if isinstance(state.get(method), Override):
            del state[method]
    if isinstance(getattr(state.get(REPLICATE), "__self__", None), Override):
        del state[REPLICATE]


def has_foreign_forward(module: nn.Module, method: str = "forward") -> bool:
    """Tells whether someone else, such as accelerate's offloading, has replaced the method on this instance."""
    return method in vars(module) and not isinstance(vars(module)[method], Override)


def is_stock(module: nn.Module) -> bool:
    """Tells whether the module runs torch's or transformers' own code, which is all that the table describes."""
    return type(module).__module__.startswith(("torch.nn.modules.", "transformers.")) and not (
        has_foreign_forward(module)
    )


def argument_names(module: nn.Module, method: str = "forward") -> tuple[str, ...]:
    """Gives the arguments that the method takes by position, in order."""
    parameters = list(inspect.signature(getattr(type(module), method)).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
