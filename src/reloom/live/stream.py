"""`reloom.stream`: a model's weights under Hugging Face's names, as a serving engine's `load_weights` takes them."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.families.hf_names import fit_to_class, hf_centred, hf_named
from reloom.families.settings import Settings
from reloom.kernels.arrays import to_torch
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.live.megatron.chunks import Part, chunks_of
from reloom.live.megatron.streaming import Bucket, planned, streamed
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.pipeline.hub import locate
from reloom.pipeline.integrity import Integrity
from reloom.pipeline.source import PathLike, Source, open_source
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT16, FLOAT32, FLOATS, DType, parse_float_dtype
from reloom.tensor.lazy import Tensor

_plans: WeakKeyDictionary[Any, dict[str, list[Bucket]]] = WeakKeyDictionary()


def stream(
    source: Any,
    *,
    config: PathLike | None = None,
    from_: str | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    dtype: object = None,
    bucket_size: int | str = "256MB",
    rank: int | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each name and tensor that `convert` would write for `hf`, in the same order.

    `source` is a checkpoint, or a live Megatron-Core GPT model or the list of its virtual stages. For a live model
    every rank must run the iterator to its end. All of them get the tensors, or only `rank` does. About
    `bucket_size` bytes are sent at a time, and the plan is kept for the next call.
    """
    wanted = None if dtype is None else parse_float_dtype(dtype)
    if not (chunks := chunks_of(source)):
        if isinstance(source, torch.nn.Module | list | tuple):
            raise ReloomError(
                f"Of live models, only Megatron-Core's can be streamed, and not a {type(source).__name__}."
            )
        return _from_files(open_source(source, from_=from_, config=config, set=set, drop=drop), wanted)
    if from_ or drop:
        raise ReloomError("from_= and drop= apply to a checkpoint, and not to a live model.", code="usage")
    if rank not in (None, *range(distributed.get_world_size())):
        raise ReloomError(
            f"rank={rank!r} is not one of the {distributed.get_world_size()} ranks.", code="usage"
        )
    size: Any = MAX_SHARD_SIZE.parse("bucket_size", bucket_size)
    part = Part(chunks)
    plans, key = _plans.setdefault(chunks[0], {}), repr((config, set, wanted, size))
    if key not in plans:
        named = partial(_named, dtype=wanted, is_live=True)
        plans[key], remarks = planned(part, partial(_settings, config, set or {}), named, size)
        _warn(remarks)
    return streamed(part, plans[key], rank)


def _settings(config: PathLike | None, overrides: Mapping[str, Any]) -> Settings:
    if config is None:
        raise ReloomError(
            "A live model does not know its vocabulary. Name its Hugging Face config with config=."
        )
    named = locate(config, weights=False)
    return Settings(overrides, read_json(named / "config.json" if named.is_dir() else named))


def _named(model: Model, dtype: DType | None, is_live: bool = False) -> dict[str, Tensor]:
    if is_live and dtype == FLOAT16 and model.dtype != FLOAT16:
        raise ReloomError(
            "A live model is not narrowed to float16, since a value beyond its range would go unseen."
        )
    remarks = Remarks()
    model = fit_to_class(recentred(model, hf_centred(model), may_read=not is_live), remarks)
    _warn(remarks.warnings)
    slots, named = model.structure.slots if model.structure else {}, {}
    for name, (tensor, roles) in hf_named(model).items():
        # What no gradient moves, such as a router's selection bias, needs all of float32.
        is_kept = tensor.dtype == FLOAT32 and roles[0] in slots and not slots[roles[0]].trained
        named[name] = (
            cast(tensor, dtype, name) if dtype and tensor.dtype in FLOATS and not is_kept else tensor
        )
    return named


def _from_files(source: Source, dtype: DType | None) -> Iterator[tuple[str, torch.Tensor]]:
    named = _named(source.model, dtype)
    _warn(source.ledger.warnings)
    integrity = Integrity(source)
    integrity.before()
    integrity.after(list(named.values()))  # a read of its own, since what was yielded cannot be taken back

    def read() -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, to_torch(tensor)) for name, tensor in named.items())
        source.require_unchanged()

    return read()


def _warn(remarks: Iterable[str]) -> None:
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
