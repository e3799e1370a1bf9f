"""`reloom.convert`, which takes a stored checkpoint or a model in memory. Only the second needs torch."""

import sys
from typing import Any, Literal, overload

from reloom.conversion import convert as stored
from reloom.conversion.report import Report
from reloom.conversion.runs import Iterations
from reloom.opening.checkpoints import PathLike


@overload
def convert(
    src: Any,
    dst: PathLike,
    to: str = ...,
    *,
    iterations: None = None,
    watch: Literal[False] = False,
    **keywords: Any,
) -> Report: ...
@overload
def convert(src: PathLike, dst: PathLike, to: str = ..., **keywords: Any) -> list[Report]: ...
def convert(
    src: Any,
    dst: PathLike,
    to: str = "hf",
    *,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Any,
) -> Report | list[Report]:
    """Converts the checkpoint at `src` into the folder `dst`, or raises ReloomError and leaves it as it was.

    Either may be an fsspec URL. The keywords are the flags of `reloom convert`: `from_`, `config`, `base`, `set`,
    `drop`, `dtype`, `optimizer`, `check`, `dry_run`, `overwrite`, `resume`, `workers`, `ray`, and those that each
    layout declares, such as `tp`. `progress` is called with a step's name, the bytes done and the bytes in all.

    With `iterations` or `watch`, `src` is a run, each save gets a folder in `dst`, and the result is a list.

    `src` may also be a live model, as for `stream`. Every rank then makes the call, and they write side by side.
    """
    torch = sys.modules.get("torch")  # without which there is no live model
    if not (torch and isinstance(src, torch.nn.Module | list | tuple)):
        return stored.convert(src, dst, to, iterations=iterations, watch=watch, **keywords)
    from reloom.live.saving import save

    return save(src, dst, to, iterations=iterations, watch=watch, **keywords)
