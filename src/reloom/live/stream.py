"""`reloom.stream`: a model's weights under Hugging Face's names, as a serving engine's `load_weights` takes them."""

import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed

from reloom.compare.source_checks import Integrity
from reloom.errors import ReloomError
from reloom.families.hf_names import fit_to_class, hf_centred, hf_named
from reloom.kernels.arrays import to_torch
from reloom.layouts.base import Options
from reloom.layouts.hf.recipes import Recipe
from reloom.layouts.hf.writing import recipe_for
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.layouts.registry import layout_named, options_for
from reloom.live.buckets import Bucket, Exchange, in_buckets
from reloom.live.on_device import OnDevice
from reloom.live.opening import live_part, open_live
from reloom.live.placeholders import Holdings, Live, taken_stock
from reloom.live.quantising import quantised
from reloom.model.ledger import Remarks
from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.opening.checkpoints import PathLike, Source, open_source
from reloom.opening.hub import locate
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOATS, DType, parse_float_dtype
from reloom.tensor.lazy import Tensor

Pairs = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class _Plan:
    holdings: Holdings  # this rank's, for which it was made
    buckets: list[Bucket]
    recipe: Recipe | None


_plans: WeakKeyDictionary[Any, dict[str, _Plan]] = WeakKeyDictionary()


def stream(
    source: Any,
    *,
    config: PathLike | None = None,
    from_: str | None = None,
    base: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    dtype: object = None,
    quantize: str | None = None,
    like: PathLike | None = None,
    bucket_size: int | str = "256MB",
    rank: int | None = None,
) -> Pairs:
    """Each name and tensor that `convert` would write for `hf`, in the same order.

    `source` is a checkpoint, a live Megatron-Core model or the list of its virtual stages, or a transformers model,
    which FSDP2 may have sharded. LoRA is merged. For a sharded model every rank makes the call and runs the iterator.
    All of them get the tensors, or only `rank` does. About `bucket_size` bytes are sent at a time, and the plan is
    kept for the next call.
    """
    drop = [drop] if isinstance(drop, str) else list(drop)
    if isinstance(source, str | os.PathLike):
        opened = open_source(source, from_=from_, config=config, base=base, set=set, drop=drop)
        return _from_files(opened, _Form.of(dtype, quantize, like))
    live = live_part(source)
    values, holdings = taken_stock(live)
    with live.world.agreeing():
        if from_ or base:
            raise ReloomError(
                "from_= and base= apply to a checkpoint, and not to a live model.", code="usage"
            )
        if rank not in (None, *range(live.world.size)):
            raise ReloomError(f"rank={rank!r} is not one of the {live.world.size} ranks.", code="usage")
        size: Any = MAX_SHARD_SIZE.parse("bucket_size", bucket_size)
    plans = _plans.setdefault(live.module, {})
    key = repr((config, set, drop, dtype, quantize, like, size, rank))
    is_fresh = key in plans and plans[key].holdings == holdings  # an adapter may have been turned off since
    answers = live.world.from_every_rank((is_fresh, (size, rank)))
    if len({sending for _, sending in answers}) > 1:
        raise ReloomError("Every rank must give the same bucket_size= and rank=.", code="usage")
    if not all(fresh for fresh, _ in answers):
        everyone = live.world.from_every_rank((holdings, live.members()))
        near = everyone[live.world.rank if rank is None else rank][1]
        with live.world.agreeing():
            opened = open_live(live, [each for each, _ in everyone], near, config, set, drop)
            tensors, recipe = _Form.of(dtype, quantize, like).named(opened, may_read=False)
            plans[key] = _Plan(holdings, in_buckets(tensors, size), recipe)
    return _from_ranks(live, values, plans[key], rank)


@dataclass(frozen=True)
class _Form:
    """In which the tensors are wanted."""

    dtype: DType | None
    options: Options

    @classmethod
    def of(cls, dtype: object, quantize: str | None, like: PathLike | None) -> "_Form":
        options = options_for(layout_named("hf"), {"quantize": quantize, "like": like})
        if like is not None:
            options = Options(**vars(options) | {"like": locate(like, download=False)})
        return cls(None if dtype is None else parse_float_dtype(dtype), options)

    def named(self, source: Source, may_read: bool) -> tuple[dict[str, Tensor], Recipe | None]:
        remarks = Remarks(warnings=list(source.ledger.warnings))
        model = fit_to_class(recentred(source.model, hf_centred(source.model), may_read=may_read), remarks)
        for remark in remarks.warnings:
            warnings.warn(remark, stacklevel=3)
        tensors = _named(model, self.dtype)
        return tensors, recipe_for(self.options, tensors, model.hf_config())


def _named(model: Model, dtype: DType | None) -> dict[str, Tensor]:
    slots, named = model.structure.slots if model.structure else {}, {}
    for name, (tensor, roles) in hf_named(model).items():
        # What no gradient moves, such as a router's selection bias, needs all of float32.
        is_kept = tensor.dtype == FLOAT32 and roles[0] in slots and not slots[roles[0]].trained
        named[name] = (
            cast(tensor, dtype, name) if dtype and tensor.dtype in FLOATS and not is_kept else tensor
        )
    return named


def _in_form(pairs: Pairs, recipe: Recipe | None) -> Pairs:
    chosen = frozenset(recipe.names if recipe else ())
    for name, values in pairs:
        yield from quantised(name, values, recipe).items() if recipe and name in chosen else [(name, values)]


def _from_files(source: Source, form: _Form) -> Pairs:
    tensors, recipe = form.named(source, may_read=True)
    integrity = Integrity(source)
    integrity.before()
    integrity.after(list(tensors.values()))  # a read of its own, since what was yielded cannot be taken back

    def read() -> Pairs:
        yield from ((name, to_torch(tensor)) for name, tensor in tensors.items())
        source.require_unchanged()

    return _in_form(read(), recipe)


def _from_ranks(
    live: Live, values: Mapping[Hashable, torch.Tensor], plan: _Plan, receiver: int | None
) -> Pairs:
    with live.world.agreeing():
        exchange = Exchange(live, values, plan.buckets, receiver)
    waiting = iter(plan.buckets)

    def computed() -> Pairs:
        for bucket in waiting:
            on_device = OnDevice(exchange.device, exchange.run(bucket))
            if receiver in (None, live.world.rank):
                yield from ((name, on_device.copy(tensor)) for name, tensor in bucket.tensors.items())

    failure = None
    try:
        yield from _in_form(computed(), plan.recipe)
    except Exception as error:
        failure = error
    except GeneratorExit:
        if live.world.size == 1 or not distributed.is_initialized():
            raise
    for bucket in waiting:  # which the other ranks still wait for
        exchange.run(bucket)
    with live.world.agreeing():
        if failure:
            raise failure
