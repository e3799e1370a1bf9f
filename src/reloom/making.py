"""`reloom.merge`, `reloom.edit` and `reloom.extract`. Each takes the keywords of `reloom.convert` too."""

from collections.abc import Sequence
from typing import Any, Unpack

from reloom.conversion.convert import Conversion
from reloom.conversion.editing import Editing
from reloom.conversion.extracting import Extraction
from reloom.conversion.merging import Merging
from reloom.conversion.report import Report
from reloom.conversion.runs import Iterations
from reloom.converting import Keywords, collected, from_files_or_arrays, written
from reloom.model.model import Model
from reloom.model.source import PathLike


def merge(
    sources: PathLike | Sequence[PathLike | Model],
    dst: PathLike,
    to: str = "hf",
    *,
    method: str = "mean",
    weights: Sequence[float] | str | None = None,
    last: int | None = None,
    iterations: Iterations | None = None,
    watch: bool = False,
    decay: float | None = None,
    density: float | None = None,
    scale: float | None = None,
    seed: int | None = None,
    **keywords: Unpack[Keywords],
) -> Report:
    """Writes one model from several, or from the `last` saves of one run, or from the saves that `iterations` names.

    With `watch`, it renews `dst` whenever the run saves, and never returns.
    """
    listed = list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    options = {"decay": decay, "density": density, "scale": scale, "seed": seed}
    merging = Merging(listed, method, weights, options, last, iterations, watch)
    outcome = merging.run(Conversion.of(to, **keywords), dst)
    return outcome if isinstance(outcome, Report) else collected(outcome, None, watch)[-1]


def edit(
    src: object,
    dst: PathLike,
    to: str = "hf",
    *,
    layers: Sequence[int] | str | None = None,
    vocab_size: int | None = None,
    tokenizer: PathLike | None = None,
    untie: bool = False,
    text_only: bool = False,
    experts: int | None = None,
    experts_per_token: int | None = None,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Writes `src` with other layers, tokens, head or experts. `src` and the result are as for `convert`."""
    editing = Editing.of(layers, vocab_size, tokenizer, untie, text_only, experts, experts_per_token)
    return written(src, dst, to, iterations=iterations, watch=watch, change=editing.applied, **keywords)


def extract(
    src: PathLike | Model,
    dst: PathLike,
    to: str = "peft",
    *,
    rank: int,
    linear_only: bool = False,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Writes the LoRA of this `rank` that takes `base` nearest to `src`. The result is as for `convert`.

    The report's `steps[0]["held"]` is the share of the squared change that the adapter holds.
    """
    given = {**keywords, "base": None, "iterations": iterations, "watch": watch}
    return from_files_or_arrays(Extraction.asked(rank, linear_only, to, **keywords), src, dst, given)
