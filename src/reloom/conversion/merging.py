"""`reloom merge`: which checkpoints are merged, once or whenever a run saves."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from reloom.conversion import watching
from reloom.conversion.convert import Conversion
from reloom.conversion.destination import destination_at, require_apart
from reloom.conversion.provenance import made_by, with_rounding_judged
from reloom.conversion.report import Report
from reloom.conversion.runs import Export, Iterations, chosen_saves, wanted_saves
from reloom.errors import ReloomError, require_count, some
from reloom.layouts.registry import saves_in
from reloom.layouts.saves import Save
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.checkpoints import Opening
from reloom.opening.stored_report import stored_report
from reloom.steps.combining.combine import combine
from reloom.steps.combining.recipe import MAX_SOURCES, Recipe
from reloom.storage.location import Location, noting_files

_POLLS_AFTER_A_REFUSAL = 12


@dataclass(frozen=True)
class Merging:
    sources: Sequence[PathLike | Model]
    method: str
    weights: Sequence[float] | str | None
    options: Mapping[str, Any]
    last: int | None
    iterations: Iterations | None
    watch: bool

    def run(self, conversion: Conversion, dst: PathLike) -> Report | Iterator[Export]:
        if self.watch and (self.last is None or self.iterations is not None):
            raise ReloomError("merge takes --watch with --last N, and without --iterations.", code="usage")
        if self.last is None and self.iterations is None:
            return conversion.write(lambda: self._merged(conversion, self.sources, dst), dst)
        if len(self.sources) != 1 or isinstance(self.sources[0], Model):
            raise ReloomError(
                "--last and --iterations take one source, which is a run's folder.", code="usage"
            )
        run = Location.of(self.sources[0])
        if self.last is not None:
            self._recipe(conversion, require_count("--last", self.last, MAX_SOURCES))
        if self.watch:
            return self._rolling(conversion, run, destination_at(dst))
        saves = chosen_saves(run, wanted_saves(self.iterations))
        paths = [save.path for save in self._newest(run, saves)]
        return conversion.write(lambda: _noting_unfinished(self._merged(conversion, paths, dst), saves), dst)

    def _recipe(self, conversion: Conversion, count: int) -> Recipe:
        recipe = Recipe.of(self.method, count, self.weights, **self.options)
        if recipe.method.against_base and conversion.opening.base is None:
            raise ReloomError(f"--method {recipe.name} needs the sources' common --base.", code="usage")
        return recipe

    def _newest(self, run: Location, saves: Sequence[Save]) -> list[Save]:
        # A save without a number, such as `release` or `final`, has no known place among the others.
        finished = [
            save for save in saves if not save.unfinished and (save.number is not None or not self.last)
        ]
        if len(finished) < (self.last or 0):
            names = f": {some(save.name for save in finished)}" if finished else ""
            raise ReloomError(
                f"--last {self.last} needs more than the {len(finished)} finished saves of {run}{names}.",
                code="not_found",
            )
        return finished[-(self.last or 0) :]

    def _merged(
        self, conversion: Conversion, sources: Sequence[PathLike | Location | Model], dst: PathLike | Location
    ) -> Model:
        recipe, target = self._recipe(conversion, len(sources)), conversion.target
        # A name may match in one source alone, as where one has a value head.
        opening = conversion.opening
        opening = replace(opening, unmerged=None, shares_base=True, drop=(), spare_drop=opening.drop)
        models = [each if isinstance(each, Model) else _opened(opening, each) for each in sources]
        if opening.optimizer and any(model.source.is_adapter for model in models):
            raise ReloomError(
                "The state of a LoRA run belongs to its factors, which a merge does not keep.", code="usage"
            )
        base = None
        if recipe.method.against_base and opening.base is not None:
            plain = replace(opening, from_=None, base=None, pick=None, optimizer=False, is_base=True)
            base = _opened(plain, opening.base)
        elif opening.base is not None and not any(model.source.is_adapter for model in models):
            raise ReloomError(
                f"--method {recipe.name} has no use for --base, as no source is an adapter.", code="usage"
            )
        everyone = [base, *models] if base else models
        for model in everyone:
            if model.source.files:
                require_apart(destination_at(dst), model.source.path)
        reasons = {reason for model in everyone for reason in model.remarks.dropped.values()}
        if unused := [glob for glob in opening.spare_drop if f"--drop {glob}" not in reasons]:
            raise ReloomError(f"--drop {some(unused)} matches no tensor of any source.")
        merged = combine(
            [with_rounding_judged(model, target) for model in models], base, recipe, _labels(everyone)
        )
        step = {"step": "merge", "method": recipe.name, "weights": list(recipe.weights), **recipe.options}
        source = made_by(
            step, merged.source, [model.source for model in models], base.source if base else None
        )
        return replace(merged, source=replace(source, checks=[*source.checks, *merged.source.checks]))

    def _rolling(self, conversion: Conversion, run: Location, folder: Location) -> Iterator[Export]:
        """Each average replaces the one before. Any other checkpoint in `folder` needs `--overwrite`."""
        merged, said, is_ours = None, "", conversion.overwrite
        while True:
            newest, polls = Save(run), 1
            try:
                if merged and not _is_unchanged(merged):
                    merged = None
                saves = self._newest(run, saves_in(run.afresh()) if run.afresh().is_dir() else [])
                newest, paths = saves[-1], [save.path for save in saves]
                if not merged or merged[0] != [path.path for path in paths]:
                    model = self._merged(conversion, paths, folder)
                    is_ours = is_ours or _shares_a_source(model, folder.afresh())
                    report = replace(conversion, overwrite=is_ours).finishing(partial(_write, model, folder))
                    merged, said, is_ours = ([path.path for path in paths], model), "", True
                    yield Export(newest, folder, report)
            except ReloomError as refusal:
                if refusal.code in ("usage", "overlap", "exists", "not_replaceable"):
                    raise
                is_early = newest.path == run
                polls = 1 if is_early else _POLLS_AFTER_A_REFUSAL
                if said != (said := str(refusal)):
                    waited = Export(Save(run, f"it cannot be averaged yet: {said.rstrip('.')}"), folder)
                    yield waited if is_early else Export(newest, folder, refusal=refusal.with_traceback(None))
            time.sleep(polls * watching.POLL_SECONDS)


def _opened(opening: Opening, path: PathLike | Location) -> Model:
    """Its fingerprint is to be of its own files alone."""
    with noting_files(apart=True):
        return opening.model(path)


def _write(model: Model, folder: Location, conversion: Conversion) -> Report:
    return conversion.write(lambda: model, folder.afresh())


def _is_unchanged(merged: tuple[list[str], Model]) -> bool:
    """A run that starts again from an earlier save writes the later ones anew."""
    try:
        merged[1].source.require_unchanged()
    except ReloomError:
        return False
    return True


def _shares_a_source(model: Model, folder: Location) -> bool:
    stored = stored_report(folder)
    match stored.get("steps"), stored.get("sources"):
        case [{"step": "merge"}], list(sources):
            return any(record in sources for record in model.source.made_from if not record.get("base"))
    return False


def _noting_unfinished(model: Model, saves: Sequence[Save]) -> Model:
    model.remarks.note(
        *(f"{save.name} is passed over, as {save.unfinished}." for save in saves if save.unfinished)
    )
    return model


def _labels(models: Sequence[Model]) -> list[str]:
    names = [model.source.name for model in models]
    return [f"{name} (source {n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
