"""Lets `--drop` take the roles that `diff` prints, as it takes stored names."""

from collections.abc import Iterable

from reloom.errors import ReloomError, some
from reloom.model.ledger import matching_glob
from reloom.model.model import Model


def stored_names(model: Model, globs: Iterable[str]) -> dict[str, str]:
    """Gives each stored tensor that holds a role which one of `globs` matches, with that glob."""
    globs = tuple(globs)
    chosen = {role: glob for role in (model.weights if globs else ()) if (glob := matching_glob(role, globs))}
    names = {name: glob for role, glob in chosen.items() for name in model.origins[role]}
    for role in (role for role in model.weights if names and role not in chosen):
        for name in filter(names.__contains__, model.origins[role]):
            raise ReloomError(
                f"--drop {names[name]} names a part of {some([name])}, which also holds {role}.", code="usage"
            )
    return names
