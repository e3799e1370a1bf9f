"""`reloom.stream`: a model's weights under Hugging Face's names, as a serving engine's `load_weights` takes them."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import distributed

from reloom.compare.source_checks import Integrity
from reloom.errors import ReloomError
from reloom.families.hf_names import hf_named, hf_stored
from reloom.kernels.arrays import to_torch
from reloom.layouts.options import MAX_SHARD_SIZE
from reloom.live.buckets import Bucket, Exchange, in_buckets
from reloom.live.on_device import OnDevice
from reloom.live.opening import live_part, open_live
from reloom.live.placeholders import Holdings, Live, taken_stock
from reloom.live.quantising import quantised
from reloom.live.settling import settled
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.checkpoints import Opening
from reloom.opening.targets import target_for
from reloom.quant.base import Form
from reloom.steps import prepared

Pairs = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class _Plan:
    holdings: Holdings  # this rank's, for which it was made
    buckets: list[Bucket]
    forms: Mapping[str, Form]


_plans: WeakKeyDictionary[Any, dict[str, _Plan]] = WeakKeyDictionary()


def stream(
    source: Any,
    *,
    config: PathLike | None = None,
    from_: str | None = None,
    base: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    pick: str | None = None,
    accept: Iterable[str] = (),
    dtype: object = None,
    quantize: str | None = None,
    like: PathLike | None = None,
    bucket_size: int | str = "256MB",
    rank: int | None = None,
) -> Pairs:
    """Gives each name and tensor that `convert` would write for `hf`, in the same order.

    `source` is a checkpoint, a live Megatron-Core model or the list of its virtual stages, or a transformers model,
    which FSDP2 may have sharded. LoRA is merged. For a sharded model every rank makes the call and runs the iterator.
    All of them get the tensors, or only `rank` does. About `bucket_size` bytes are sent at a time, and the plan is
    kept for the next call.
    """
    opening = Opening(from_=from_, config=config, base=base, set=set, drop=drop, pick=pick)
    if isinstance(source, str | os.PathLike):
        target = target_for("hf", dtype, accept, quantize=quantize, like=like)
        return _from_files(settled(prepared(opening.model(source), target), target.accept))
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
    key = repr((opening, accept, dtype, quantize, like, size, rank))
    is_fresh = key in plans and plans[key].holdings == holdings  # an adapter may have been turned off since
    answers = live.world.from_every_rank((is_fresh, (size, rank)))
    if len({sending for _, sending in answers}) > 1:
        raise ReloomError("Every rank must give the same bucket_size= and rank=.", code="usage")
    if not all(fresh for fresh, _ in answers):
        everyone = live.world.from_every_rank((holdings, live.members()))
        near = everyone[live.world.rank if rank is None else rank][1]
        with live.world.agreeing():
            target = replace(target_for("hf", dtype, accept, quantize=quantize, like=like), may_read=False)
            model = settled(
                prepared(open_live(live, [each for each, _ in everyone], near, opening), target),
                target.accept,
            )
            # Weights cross between ranks as they are, and are quantised where they arrive.
            plain = (
                model.quantised.plain
                if model.quantised
                else {name: t for name, (t, _) in hf_named(model).items()}
            )
            plans[key] = _Plan(
                holdings, in_buckets(plain, size), model.quantised.recipe.forms if model.quantised else {}
            )
    pairs = _from_ranks(live, values, plans[key], rank)
    next(pairs)  # A generator that never started would be closed without sending what the others wait for.
    return pairs


def _from_files(model: Model) -> Pairs:
    tensors = {name: tensor for name, (tensor, _) in hf_stored(model).items()}
    integrity = Integrity(model.source)
    integrity.before()
    # This is a read of its own, since what was yielded cannot be taken back.
    integrity.after(list(tensors.values()))

    def read() -> Pairs:
        yield from ((name, to_torch(tensor)) for name, tensor in tensors.items())
        model.source.require_unchanged()

    return read()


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
        yield "", torch.empty(0)  # `stream` takes this one.
        yield from quantised(computed(), plan.forms)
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
