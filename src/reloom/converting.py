"""`reloom.convert`, which takes a stored checkpoint or a model in memory. Only a torch model needs torch."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

from reloom.conversion.convert import READING, Conversion
from reloom.conversion.report import Report
from reloom.conversion.runs import Export, Iterations, require_all_exported, wanted_saves
from reloom.errors import ReloomError
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.arrays import open_arrays


class Keywords(TypedDict, total=False):
    """The flags of `reloom convert`, and `progress`."""

    from_: str | None
    config: PathLike | None
    base: PathLike | None
    set: Mapping[str, Any] | None
    drop: Iterable[str]
    pick: str | None
    accept: Iterable[str]
    dtype: object
    optimizer: bool
    check: bool
    dry_run: bool
    overwrite: bool
    resume: bool
    workers: int | None
    ray: str | None
    progress: Callable[[str, int, int], None] | None
    max_shard_size: int | str | None
    pad_vocab_multiple: int | None
    quantize: str | None
    like: PathLike | None
    tp: int | None
    pp: int | None
    vpp: int | None
    ep: int | None
    etp: int | None
    stage_layers: str | Sequence[int] | None
    impl: str | None
    grouped_gemm: bool | None
    for_: str | None
    global_batch_size: int | None
    titan_release: str | None
    unscanned: bool | None
    tokens_per_step: int | None


@overload
def convert(
    src: object,
    dst: PathLike,
    to: str = ...,
    *,
    iterations: None = None,
    watch: Literal[False] = False,
    **keywords: Unpack[Keywords],
) -> Report: ...
@overload
def convert(
    src: PathLike,
    dst: PathLike,
    to: str = ...,
    *,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Unpack[Keywords],
) -> list[Report]: ...
def convert(
    src: Any,
    dst: PathLike,
    to: str = "hf",
    *,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Unpack[Keywords],
) -> Report | list[Report]:
    """Converts `src` into the folder `dst`, or raises ReloomError and leaves it as it was.

    `src` is a checkpoint's path, URL or Hub id, or what `reloom.open` returned, or a mapping of Hugging Face's names
    to arrays or tensors, with `config=`. It may also be a live model, as for `stream`: every rank then makes the call,
    and they write side by side. `progress` is called with a step's name, the bytes done and the bytes in all.

    With `iterations` or `watch`, `src` is a run, each save gets a folder in `dst`, and the result is a list.
    """
    result: Report | list[Report] = written(src, dst, to, iterations=iterations, watch=watch, **keywords)
    return result


def written(
    src: Any,
    dst: PathLike,
    to: str,
    *,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Any,
) -> Any:
    """It does the work of `convert`, and of `edit`, which adds the keyword `change`."""
    given = {"iterations": iterations, "watch": watch, **keywords}
    torch = sys.modules.get("torch")  # Without it there is no live model.
    if torch and isinstance(src, torch.nn.Module | list | tuple):
        from reloom.live.saving import save

        return save(src, dst, to, **given)
    return from_files_or_arrays(Conversion.of(to, **keywords), src, dst, given)


def from_files_or_arrays(conversion: Conversion, src: Any, dst: PathLike, given: Mapping[str, Any]) -> Any:
    iterations, watch, torch = given.get("iterations"), bool(given.get("watch")), sys.modules.get("torch")
    if isinstance(src, Model):
        _refuse(given, "an open model", *READING, "iterations", "watch")
        return conversion.write(lambda: src, dst)
    if isinstance(src, Mapping):
        _refuse(given, "tensors in memory", "from_", "optimizer", "resume", "ray", "iterations", "watch")
        if torch:
            from reloom.kernels.arrays import from_torch

            src = {
                name: from_torch(value) if torch.is_tensor(value) else value for name, value in src.items()
            }
        return conversion.write(partial(open_arrays, src, conversion.opening), dst)
    if iterations is None and not watch:
        return conversion.run(src, dst)
    return collected(conversion.run_on_saves(src, dst, iterations, watch), iterations, watch)


def collected(outcomes: Iterable[Export], iterations: Iterations | None, watch: bool) -> list[Report]:
    exports = {}
    for export in outcomes:
        if watch and not export.report:
            cause = export.refusal or export.save.unfinished
            warnings.warn(
                f"{export.save.name} is not exported{'' if export.is_final else ' for now'}: {cause}",
                stacklevel=2,
            )
        if not watch or wanted_saves(iterations):  # Otherwise this never returns.
            exports[export.save.name] = export
    require_all_exported(exports.values())
    return [export.report for export in exports.values() if export.report]


def _refuse(given: Mapping[str, object], source: str, *names: str) -> None:
    for name in filter(given.get, names):
        raise ReloomError(f"{name}= applies to a checkpoint, and not to {source}.", code="usage")
