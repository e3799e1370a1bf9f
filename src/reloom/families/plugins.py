"""Families that installed packages declare through an entry point. Nothing that a checkpoint names is loaded."""

import os
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.model.family import Family

GROUP = "reloom.families"


class Plugin(NamedTuple):
    family: Family
    package: str
    code: bytes  # of the module that declares it


def family_named(model_type: object) -> Family | None:
    """The search for plug-ins takes time, so it is made only for a type that reloom has no table for."""
    if not isinstance(model_type, str):
        return None
    plugin = None if model_type in FAMILIES else plugins().get(model_type)
    return plugin.family if plugin else FAMILIES.get(model_type)


def code_of_plugin(model_type: object) -> bytes:
    """It is empty unless a plug-in has the table for this type."""
    is_plugged_in = family_named(model_type) and model_type not in FAMILIES
    return plugins()[str(model_type)].code if is_plugged_in else b""


def all_families() -> list[Family]:
    return [*FAMILIES.values(), *(plugin.family for plugin in plugins().values())]


@cache
def plugins() -> dict[str, Plugin]:
    from importlib.metadata import distributions

    # `python -m` puts the current folder on the path, and that may be a checkpoint.
    installed = [folder for folder in sys.path if os.path.abspath(folder) != os.getcwd()]
    entries = {
        e.value: e for each in distributions(path=installed) for e in each.entry_points.select(group=GROUP)
    }
    found: dict[str, Plugin] = {}
    for _, entry in sorted(entries.items()):
        package = entry.dist.name if entry.dist else entry.module
        try:
            family = entry.load()
            if not isinstance(family, Family):
                raise TypeError(f"it is a {type(family).__name__}, and not a family")
        except (Exception, SystemExit) as error:
            cause = f"it called sys.exit({error})" if isinstance(error, SystemExit) else error
            raise ReloomError(
                f"The plug-in {entry.value} failed to load: {cause}. Mend or uninstall {package}.",
                code="dependency",
            ) from error
        if (name := family.model_type) in FAMILIES:
            warnings.warn(
                f"reloom has its own table for {name}, so that of {package} is not used.", stacklevel=2
            )
        elif name in found:
            raise ReloomError(
                f"Both {found[name].package} and {package} declare the family {name}. Uninstall one.",
                code="dependency",
            )
        else:
            found[name] = Plugin(family, package, Path(sys.modules[entry.module].__file__ or "").read_bytes())
    return found
