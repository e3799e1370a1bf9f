"""Opens a checkpoint of any layout, with the base that an adapter, or a run without its tower, needs."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.own_names import judge_names
from reloom.families.request import RATES, Request
from reloom.layouts.averages import is_average
from reloom.layouts.base import Adapter, Layout, Unmerged
from reloom.layouts.hf.folders import TRAINER_SAVE
from reloom.layouts.hf.reading import WEIGHT_FILES
from reloom.layouts.peft.reading import adapters_in
from reloom.layouts.peft.writing import unmerged
from reloom.layouts.registry import layout_named, recognised, saves_in
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.source import LIVE, PathLike, Source
from reloom.model.tokens import Tokens
from reloom.opening.bases import (
    OTHER_BASE,
    at_recorded_revision,
    judge_left_out,
    judge_scale,
    mark_of,
    recorded_base,
    recording_base,
)
from reloom.opening.beside import judge_files_beside
from reloom.opening.companions import companions_in
from reloom.opening.dropped_roles import stored_names
from reloom.opening.hub import is_hub_id, locate
from reloom.opening.lookalikes import blaming_lfs_pointers, is_lfs_pointer, not_a_checkpoint
from reloom.opening.stored_report import merged_adapters, saved_config
from reloom.steps.merge import merge
from reloom.steps.tokens import with_own_files, with_special_ids
from reloom.storage.local import keeping_files_open
from reloom.storage.location import Location, noting_files


def open(
    path: PathLike,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    base: PathLike | None = None,
    pick: str | None = None,
) -> Model:
    """Gives the model in a checkpoint of any layout. No tensor is read until its values are asked for."""
    return Opening(from_=from_, config=config, set=set, drop=drop, base=base, pick=pick).model(path)


@dataclass(frozen=True, kw_only=True)
class Opening:
    """How a source is to be read."""

    from_: str | None = None
    config: PathLike | None = None
    set: Mapping[str, Any] | None = None
    drop: Iterable[str] = ()
    base: PathLike | None = None
    pick: str | None = None
    optimizer: bool = False
    spare_drop: Iterable[str] = ()  # These are like `drop`, but need not match.
    drops_roles: bool = True  # A glob that matches no stored name is tried on the roles.
    by_name: bool = False
    download: bool = True
    unmerged: Unmerged | None = None
    is_base: bool = False
    shares_base: bool = False  # `base` is given for several sources, so this one need not have a use for it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "drop", (self.drop,) if isinstance(self.drop, str) else tuple(self.drop))
        if self.optimizer and is_average(self.pick):
            raise ReloomError(
                f"The optimizer's state belongs to the run's own weights, and not to --pick {self.pick}.",
                code="usage",
            )
        if self.optimizer:  # A LoRA run's state is that of its factors, so they stay unmerged.
            object.__setattr__(self, "unmerged", "with its base")

    def model(self, path: PathLike | Location, ledger: Ledger | None = None) -> Model:
        """A caller that gives its own `ledger` closes it itself."""
        location = locate(path, download=self.download)
        with noting_files(), blaming_lfs_pointers(location):
            layout, root = detect(location, self.from_)
            name = (
                location.path.removeprefix(root.parent.path).lstrip("/")
                if location.is_local
                else str(location)
            )
            source = Source(
                layout=layout.name, path=location, root=root, name=str(path) if is_hub_id(path) else name
            )
            return self._read(layout, source, ledger)

    def in_memory(self, name: str, read: Callable[[Request, Ledger], Model | Adapter]) -> Model:
        place = Location.of(f"memory://{name}")
        layout = Layout(
            name=LIVE,
            summary="",
            families=(),
            recognise=lambda path: None,
            read=lambda _, *given: read(*given),
        )
        return self._read(layout, Source(path=place, root=place, name=str(place)), None)

    def _read(
        self, layout: Layout, unread: Source, given: Ledger | None, dropped_roles: Mapping[str, str] = {}
    ) -> Model:
        ledger, source = given or Ledger(dropped_roles=dropped_roles), unread
        ledger.drop_globs, ledger.spare_globs = tuple(self.drop), tuple(self.spare_drop)
        ledger.pick = self.pick or ledger.pick
        with noting_files() as files, keeping_files_open():
            base = self._lender(source) if self.base is not None and layout.borrows_tower else None
            own = _tokens_in(*layout.companion_folders(source.path), source.root)
            request, inherited, folders = self._configured(layout, source, ledger)._request(
                layout, source, own, base
            )
            found = layout.read(source.path, request, ledger)
            source = replace(
                source, files=files, checks=ledger.checks, thorough_checks=ledger.thorough_checks
            )
            if source.layout != LIVE:
                source = replace(source, adapters=merged_adapters(source.root))
                judge_files_beside(source, ledger)
            if isinstance(found, Adapter):
                model, base = self._adapted(found, layout, source, request, ledger)
                inherited, source = Tokens(model.companions), replace(source, is_adapter=True)
                if self.optimizer and found.resumed:
                    model = found.resumed(replace(model, source=source))
            else:
                model = self._whole(replace(found, source=source, remarks=ledger.remarks), base, ledger)
                self._judge_names(model, request)
        if given is None:
            globs = ledger.unused_globs() if self.drops_roles and not dropped_roles else ()
            if names := stored_names(model, globs):
                return self._read(layout, unread, None, names)
            ledger.close()
        facts, has_folder = model.remarks.facts, base and base.source.name
        source = replace(
            source,
            iteration=source.root.name
            if TRAINER_SAVE.fullmatch(source.root.name)
            else facts.get("iteration") or facts.get("checkpoint"),
            checks=model.source.checks,
            adapters=model.source.adapters,
            other_folders=[
                *folders,
                *([base.source.root, *base.source.other_folders] if base and has_folder else []),
            ],
            options={"set": dict(self.set or {}), "drop": sorted(self.drop)}
            | ({"optimizer": True} if self.optimizer else {})
            | ({"pick": self.pick} if self.pick else {}),
            base=base.source.base if base else None,
        )
        model = replace(model, source=source)
        if self.unmerged and source.is_adapter:
            return replace(model, companions=own.files)
        for name in filter(lambda name: is_lfs_pointer(own.files[name]), own.files):
            model.remarks.note(
                f"{name} is only a Git LFS pointer, and is carried as one. `git lfs pull` fetches it."
            )
        return with_special_ids(with_own_files(model, inherited, own), request.overrides)

    def _configured(self, layout: Layout, source: Source, ledger: Ledger) -> "Opening":
        """A URL that the run records is not followed, since the user did not name it."""
        name = None if self.config or self.base else layout.started_from(source.path)
        if not name or not (is_hub_id(name) or os.path.isdir(name)):
            return self
        ledger.remarks.note(
            f"The save has no config, so that of {name} is read, as the run records. --config names another."
        )
        return replace(self, config=name)

    def _request(
        self, layout: Layout, source: Source, own: Tokens, base: Model | None
    ) -> tuple[Request, Tokens, Sequence[Location]]:
        """Also gives the files that the source inherits, and the folder of `--config`."""
        given: Mapping[str, Any] = base.hf_config() if base else {}
        folders = [] if self.config is None else [locate(self.config, weights=False)]
        for named in folders:
            given = layout.read_config(named / "config.json" if named.is_dir() else named)
        inherited = Tokens({**(base.companions if base else {}), **_tokens_in(*folders).files})
        request = Request(
            overrides=self.set or {},
            given=given,
            saved=saved_config(source.root),
            tokens=Tokens({**inherited.files, **own.files}),
            folders=[*layout.companion_folders(source.path), source.root, source.root.parent],
            base=base,
            optimizer=self.optimizer,
            by_name=self.by_name,
            unmerged=bool(self.unmerged),
        )
        if (rates := request.of_optimizer.keys() & set(RATES)) and not (
            layout.lacks_rates and self.optimizer
        ):
            why = f"a save of {layout.name} records its own" if self.optimizer else "--optimizer is not given"
            raise ReloomError(f"--set optimizer.{min(rates)} would change nothing, as {why}.", code="usage")
        return request, inherited, folders

    def _judge_names(self, model: Model, request: Request) -> None:
        if self.by_name or model.structure:
            return
        source, weights = model.source, str(model.remarks.facts.get("weights"))
        is_live = source.layout == LIVE and not request.given and "model_type" not in request.overrides
        was_loadable = is_live or bool(request.saved) or (source.layout == "hf" and weights in WEIGHT_FILES)
        keeps_config = not request.given and all(key.endswith("_token_id") for key in request.overrides)
        judge_names(model, was_loadable and not self.drop, was_loadable and keeps_config)

    def _lender(self, source: Source) -> Model | None:
        assert self.base is not None
        lender = Opening(download=self.download, is_base=True).model(self.base)
        if lender.family and lender.family.text:
            return lender
        if self.shares_base:
            return None
        raise _needs_no_base(source)

    def _whole(self, model: Model, lender: Model | None, ledger: Ledger) -> Model:
        if self.optimizer and model.training is None:
            raise ReloomError(f"reloom reads no optimizer state from the layout {model.source.layout}.")
        if self.base is None:
            return model
        if not lender or not any(
            tensor is lender.weights.get(role) for role, tensor in model.weights.items()
        ):
            if self.shares_base:
                return model
            raise _needs_no_base(model.source)
        model.remarks.note(f"The run has no vision tower, so that of {lender.source.name} is taken.")
        model.remarks.changes += lender.remarks.changes
        model.remarks.differences += lender.remarks.differences
        ledger.thorough_checks += lender.source.thorough_checks
        return model

    def _adapted(
        self, adapter: Adapter, layout: Layout, source: Source, request: Request, ledger: Ledger
    ) -> tuple[Model, Model | None]:
        """Gives the adapter merged into its base, or else as `unmerged` gives it, and the base."""
        if self.is_base:
            raise ReloomError(
                f"{source.path} is a PEFT adapter, so it cannot be the base of another. Merge it first, or name the "
                "weights file of a model that lies beside it."
            )
        if self.optimizer and not adapter.resumed:
            raise ReloomError(
                f"reloom reads no optimizer state from this adapter of the layout {layout.name}."
            )
        # Special ids wait for the merge, which may grow the vocabulary.
        of_base = {
            k: v
            for k, v in request.overrides.items()
            if k not in adapter.own_keys and not k.endswith("_token_id")
        }
        base = None
        if adapter.saved_base:
            if self.config is None and self.base is not None:
                ledger.remarks.note(
                    "The save holds its own base, so --base gives only the config and the tokenizer."
                )
            request, inherited, _ = replace(self, config=self.config or self.base, set=of_base)._request(
                layout, source, Tokens(), None
            )
            base = replace(
                adapter.saved_base(request),
                companions=inherited.files,
                remarks=ledger.remarks,
                source=Source(checks=ledger.checks),
            )
            if not base.structure and source.layout != LIVE:
                judge_names(base, was_loadable=False, keeps_config=False)
        elif self.unmerged != "alone" or self.base is not None or adapter.needs_base:
            base = self._base_of(adapter, source, of_base, ledger)
        lora = adapter.on(base)
        ledger.require_empty()
        judge_scale(lora, ledger.remarks)
        marks = [mark_of(lora)] if base and source.layout != LIVE and not self.by_name else []
        if base and set(marks) & set(base.source.adapters):
            ledger.remarks.differ(
                OTHER_BASE,
                f"This adapter is already merged into {base.source.name}, as its reloom.json records. "
                "Name the model that it was trained on with --base.",
            )
        if not self.unmerged:
            assert base
            merged = merge(base, lora)
            return replace(
                merged, source=replace(merged.source, adapters=[*base.source.adapters, *marks])
            ), base
        named = None
        if base:
            merge(base, lora)  # It refuses an adapter that does not fit.
            judge_left_out(adapter.left_out, lora, base, ledger.remarks)
            # peft loads only a base in Hugging Face's layout.
            if self.base is not None and (self.unmerged != "alone" or base.source.layout == "hf"):
                named = str(base.source.base)
        lora = recording_base(lora, named)
        return replace(unmerged(lora, base), source=source, remarks=ledger.remarks), base

    def _base_of(
        self, adapter: Adapter, source: Source, overrides: Mapping[str, Any], ledger: Ledger
    ) -> Model:
        name = (
            recorded_base(adapter, source.root, ledger.remarks)
            if self.base is None
            else at_recorded_revision(adapter, self.base)
        )
        opening, facts = (
            Opening(config=self.config, set=overrides, is_base=True, download=False),
            dict(ledger.remarks.facts),
        )
        if self.unmerged:  # Only its headers are needed, and none of it is converted.
            base = opening.model(name)
        else:
            base = replace(opening, download=self.download, drop=self.drop, spare_drop=self.spare_drop).model(
                name, ledger
            )
        ledger.remarks.facts |= facts
        return replace(base, source=replace(base.source, base=name))


def _tokens_in(*folders: Location) -> Tokens:
    # The last wins.
    return Tokens({name: file for folder in folders for name, file in companions_in(folder).items()})


def _needs_no_base(source: Source) -> ReloomError:
    return ReloomError(
        f"--base is for an adapter, or a Megatron run that lacks its vision tower. {source.path} is a whole model.",
        code="usage",
    )


def detect(path: Location, layout_name: str | None = None) -> tuple[Layout, Location]:
    """Gives the layout of the checkpoint at `path`, and its top folder."""
    if layout_name is None:
        if found := recognised(path):
            return found
        if path.is_dir() and not saves_in(path) and adapters_in(path):
            return layout_named("peft"), path
    elif root := layout_named(layout_name).recognise(path):
        return layout_named(layout_name), root
    elif path.is_file():  # A bare file may bear no mark of its layout.
        return layout_named(layout_name), path.parent
    raise not_a_checkpoint(path, layout_name or "any layout that reloom reads")
