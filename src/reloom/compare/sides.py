"""Opens the two checkpoints of a comparison, each with the options that are aimed at it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from reloom.errors import ReloomError, some
from reloom.families.plugins import family_named
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.checkpoints import Opening


class Reading(TypedDict, total=False):
    """The keywords of `reloom.open`."""

    from_: str | None
    config: PathLike | None
    set: Mapping[str, Any] | None
    drop: Iterable[str]


@dataclass(frozen=True)
class Side:
    """One of the two checkpoints, as a result describes it."""

    path: str
    layout: str
    dtype: str | None
    left_out: dict[str, str]  # stored names that were not compared, each with the reason

    @classmethod
    def of(cls, model: Model) -> "Side":
        dtype = model.dtype
        return cls(str(model.source.path), model.source.layout, dtype and dtype.name, model.remarks.dropped)


def open_sides(
    paths: tuple[PathLike, PathLike],
    both: Reading,
    own: tuple[Reading | None, Reading | None],
    warnings: list[str],
    *,
    accept_misfits: bool = False,
    optimizer: bool = False,
    base: PathLike | None = None,
) -> tuple[Model, Model]:
    """With `accept_misfits`, tensors that contradict their settings are read by name instead of refused."""
    models, shared_globs = [], _globs(both)
    for letter, path, aimed in zip("AB", paths, own, strict=True):
        aimed = aimed or {}
        if unknown := aimed.keys() - Reading.__annotations__.keys():
            raise ReloomError(f"{letter} takes from_, config, set and drop, not {some(sorted(unknown))}.")
        options: dict[str, Any] = {
            "from_": aimed.get("from_") or both.get("from_"),
            "config": aimed.get("config") or both.get("config"),
            "set": {**(both.get("set") or {}), **(aimed.get("set") or {})},
            "drop": _globs(aimed),
            "base": base,
            "shares_base": True,
            "spare_drop": shared_globs,  # names differ between layouts, so one match is enough
        }
        try:
            model = Opening(optimizer=optimizer, **options).model(path)
        except ReloomError as refusal:
            misfit = _by_name(path, options) if accept_misfits and not optimizer else None
            if misfit is None:
                raise ReloomError(f"{letter}: {refusal}", code=refusal.code) from None
            model = misfit
            warnings.append(f"{letter} is compared by name: {str(refusal).splitlines()[0]}")
        warnings += [f"{letter}: {warning}" for warning in model.remarks.warnings]
        models.append(model)
    reasons = {reason for model in models for reason in model.remarks.dropped.values()}
    if unused := [glob for glob in shared_globs if f"--drop {glob}" not in reasons]:
        raise ReloomError(f"--drop {some(unused)} matches no tensor of A or B.")
    for flag, given in (("--set", both.get("set")), ("--config", both.get("config"))):
        if given:
            warnings.append(
                f"{flag} overrides both checkpoints, which hides any difference in what it sets. "
                "Put a: or b: before its value to aim it at one."
            )
    return models[0], models[1]


def _globs(options: Reading) -> tuple[str, ...]:
    drop = options.get("drop", ())
    return (drop,) if isinstance(drop, str) else tuple(drop)


def _by_name(path: PathLike, options: dict[str, Any]) -> Model | None:
    """Gives the checkpoint under its own names, if nothing but the fit of its tensors is wrong."""
    try:
        model = Opening(by_name=True, **options).model(path)
        if family := family_named(model.config.get("model_type")):
            family.structure(model.config)
    except ReloomError:
        return None
    return model
