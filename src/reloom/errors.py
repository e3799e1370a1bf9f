"""The one exception that callers catch, and help with wording it."""

from collections.abc import Iterable


class ReloomError(Exception):
    """A refusal. The message names the cause and, where there is one, the remedy.

    `code` is for programs: it stays the same when the wording changes. The manual lists the codes.
    With the code `differs`, `accept` lists the names that `--accept` would take.
    """

    code = "refused"

    def __init__(self, *message: object, code: str | None = None, accept: Iterable[str] = ()) -> None:
        super().__init__(*message)
        self.accept = list(accept)
        if code:
            self.code = code

    def as_dict(self) -> dict[str, object]:
        """Gives what `--json` prints."""
        return {"error": str(self), "code": self.code} | ({"accept": self.accept} if self.accept else {})


class StorageError(ReloomError):
    """A disk, a server or a cluster failed. It says nothing about the checkpoint, and trying again may work."""

    code = "storage"


class Unmapped(ReloomError):
    """A family's table cannot express a config that transformers builds. The model can still keep its own names."""


class Misfit(ReloomError):
    """The tensors are not those that a table calls for."""


class ValuesInMotion(ReloomError):
    """A plan that is kept for a live model must not depend on its values."""


def some(names: Iterable[object], shown: int = 5) -> str:
    """Gives the first few of `names` for a message, with a count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - shown} more" if len(listed) > shown else ""
    return ", ".join(str(name).replace("\n", "\\n") for name in listed[:shown]) + rest


def require_count(flag: str, value: object, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise ReloomError(f"{flag} must be a whole number from 1 to {most:,}, not {value!r}.", code="usage")
    return value
