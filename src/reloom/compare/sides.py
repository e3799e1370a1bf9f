"""Opens the two checkpoints of a comparison, each with the options that are aimed at it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from reloom.compare.matching import Keyed
from reloom.errors import ReloomError, some
from reloom.families.plugins import family_named
from reloom.model.ledger import matching_glob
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
    only_compares: bool = False,
    optimizer: bool = False,
    base: PathLike | None = None,
) -> tuple[Model, Model]:
    """A caller that `only_compares` needs no whole model. Tensors that contradict their settings are then read by
    name, and what `--drop` cannot take from the files is left for `leave_out`."""
    models, shared_globs = [], _globs(both)
    for letter, path, aimed in zip("AB", paths, own, strict=True):
        aimed = aimed or {}
        if unknown := aimed.keys() - Reading.__annotations__.keys():
            raise ReloomError(f"{letter} takes from_, config, set and drop, not {some(sorted(unknown))}.")
        opening = Opening(
            from_=aimed.get("from_") or both.get("from_"),
            config=aimed.get("config") or both.get("config"),
            set={**(both.get("set") or {}), **(aimed.get("set") or {})},
            drop=() if only_compares else _globs(aimed),
            # Names differ between layouts, so one match is enough.
            spare_drop=(*shared_globs, *_globs(aimed)) if only_compares else shared_globs,
            drops_roles=not only_compares,
            base=base,
            shares_base=True,
            optimizer=optimizer,
        )
        try:
            model = opening.model(path)
        except ReloomError as refusal:
            if only_compares and not optimizer and (misfit := _by_name(path, opening)):
                model = misfit
                warnings.append(f"{letter} is compared by name: {str(refusal).splitlines()[0]}")
            elif only_compares and (whole := _with_nothing_dropped(path, opening)):
                model = whole
            else:
                raise ReloomError(f"{letter}: {refusal}", code=refusal.code) from None
        warnings += [f"{letter}: {warning}" for warning in model.remarks.warnings]
        models.append(model)
    if not only_compares:
        _require_matched(shared_globs, [model.remarks.dropped for model in models], "A or B")
    for flag, given in (("--set", both.get("set")), ("--config", both.get("config"))):
        if given:
            warnings.append(
                f"{flag} overrides both checkpoints, which hides any difference in what it sets. "
                "Put a: or b: before its value to aim it at one."
            )
    return models[0], models[1]


def leave_out(
    sides: Sequence[Keyed], models: Sequence[Model], both: Reading, own: Sequence[Reading | None]
) -> None:
    """Passes over the tensors that `--drop` names as `diff` prints them, or by all that they are stored as."""
    left_out = []
    for letter, side, model, aimed in zip("AB", sides, models, own, strict=True):
        globs = (*_globs(both), *_globs(aimed or {}))
        for name in list(side.tensors) if globs else ():
            stored = [matching_glob(origin, globs) for origin in side.origins[name]]
            if glob := matching_glob(name, globs) or (stored and all(stored) and stored[0]):
                side.passed_over[name] = f"--drop {glob}"
                del side.tensors[name]
        left_out.append(model.remarks.dropped | side.passed_over)
        _require_matched(_globs(aimed or {}), left_out[-1:], letter)
    _require_matched(_globs(both), left_out, "A or B")


def _require_matched(globs: Iterable[str], left_out: Iterable[Mapping[str, str]], where: str) -> None:
    reasons = {reason for dropped in left_out for reason in dropped.values()}
    if unused := [glob for glob in globs if f"--drop {glob}" not in reasons]:
        raise ReloomError(f"--drop {some(unused)} matches no tensor of {where}.")


def _globs(options: Reading) -> tuple[str, ...]:
    drop = options.get("drop", ())
    return (drop,) if isinstance(drop, str) else tuple(drop)


def _with_nothing_dropped(path: PathLike, opening: Opening) -> Model | None:
    with suppress(ReloomError):
        return replace(opening, spare_drop=()).model(path) if opening.spare_drop else None
    return None


def _by_name(path: PathLike, opening: Opening) -> Model | None:
    """Gives the checkpoint under its own names, if nothing but the fit of its tensors is wrong."""
    try:
        model = replace(opening, by_name=True).model(path)
        if family := family_named(model.config.get("model_type")):
            family.structure(model.config)
    except ReloomError:
        return None
    return model
