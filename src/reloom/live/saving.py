"""`reloom.convert` for a live model. Rank 0 plans and publishes as for any source, and all ranks run the jobs."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from reloom.conversion.convert import Conversion
from reloom.conversion.destination import destination_at
from reloom.conversion.report import Report
from reloom.errors import ReloomError
from reloom.live.opening import live_part, open_live
from reloom.live.placeholders import taken_stock
from reloom.live.rank_workers import Crew
from reloom.model.source import PathLike

_FOR_FILES = ("from_", "base", "optimizer", "resume", "ray", "iterations", "watch")


def save(model: object, dst: PathLike, to: str, **keywords: Any) -> Report:
    live = live_part(model)
    values, holdings = taken_stock(live)
    with live.world.agreeing():
        if given := [name for name in _FOR_FILES if keywords.pop(name, None)]:
            raise ReloomError(f"{given[0]}= applies to a checkpoint, and not to a live model.", code="usage")
        conversion, destination = Conversion.of(to, **keywords), destination_at(dst)
    everyone, crew = live.world.from_every_rank(holdings), Crew(live.world, values)

    report = None
    with live.world.agreeing():
        if live.world.rank:
            crew.follow()
        else:
            with crew.leading():
                report = conversion.write(
                    partial(open_live, live, everyone, {}, conversion.opening), destination, nullcontext(crew)
                )
    result: Any = live.world.from_every_rank(report)[0]
    return result  # type: ignore[no-any-return]
