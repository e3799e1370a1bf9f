"""Code that is imported only when it is first used. A conversion needs few of the layouts."""

from pkgutil import resolve_name
from typing import Any

_NAMES: list[str] = []


class OnFirstUse:
    """It stands for `package.module:name`, and calling it calls that."""

    def __init__(self, name: str) -> None:
        self._name = name
        _NAMES.append(name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return resolve_name(self._name)(*arguments, **keywords)


def import_deferred() -> None:
    """Afterwards, every difference is declared."""
    for name in _NAMES:
        resolve_name(name)
