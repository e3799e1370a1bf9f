"""Tells what kind of live model was given, and opens it as a source."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from reloom.containers.text import read_json
from reloom.conversion.convert import LIVE
from reloom.errors import ReloomError
from reloom.families.request import Settings
from reloom.layouts.base import Layout
from reloom.live.megatron.chunks import MegatronPart, is_megatron
from reloom.live.placeholders import Holdings, Live, placeholders
from reloom.live.transformers_part import TransformersPart, transformers_model_in
from reloom.model.ledger import Ledger
from reloom.model.tokens import highest_token_id
from reloom.opening.checkpoints import PathLike, Source
from reloom.opening.companions import companions_in
from reloom.opening.hub import locate
from reloom.storage.location import Location, noting_files


def live_part(thing: object) -> Live:
    if is_megatron(thing):
        return MegatronPart(thing)
    if isinstance(thing, nn.Module) and transformers_model_in(thing):
        return TransformersPart(thing)
    raise ReloomError(
        f"Of live models, reloom reads Megatron-Core's and transformers', and not a {type(thing).__name__}."
    )


class _InMemory(Source):
    def left_behind(self) -> dict[str, str]:
        return {}


def open_live(
    live: Live,
    holdings: Sequence[Holdings],
    near: Mapping[str, Sequence[int]],
    config: PathLike | None,
    overrides: Mapping[str, Any] | None,
    drop: Iterable[str],
) -> Source:
    """From every rank's `holdings`. Where ranks hold the same, the model's tensors refer to those that are `near`."""
    tensors, notes = placeholders(holdings, near), [holding.notes for holding in holdings]
    layout = Layout(
        name=LIVE,
        summary="a model in memory",
        families=["*"],
        recognise=lambda path: None,
        read=lambda path, settings, ledger: live.model(tensors, notes, settings, ledger),
    )
    ledger = Ledger(drop_globs=(drop,) if isinstance(drop, str) else tuple(drop))
    place = Location.of(f"memory://{type(live.module).__name__}")
    with noting_files() as files:
        named = [] if config is None else [locate(config, weights=False)]
        given = read_json(named[0] / "config.json" if named[0].is_dir() else named[0]) if named else {}
        companions = companions_in(named[0]) if named else {}
        settings = Settings(overrides or {}, given, {}, partial(highest_token_id, companions))
        model = replace(layout.read(place, settings, ledger), companions=companions)
    ledger.close()
    return _InMemory(layout, place, place, model, ledger, str(place), files, tuple(named))
