"""Finds each parameter in the flat buffers of Megatron's distributed optimizer.

No file says where a parameter lies. Megatron lays them out last to first, each on a multiple of 64 within its
bucket, and every place that follows from this is confirmed: the master weights there must be the parameter's values.
Remainders confirm nothing, so they are placed only where the order is known and the sizes fill every bucket.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from reloom.errors import ReloomError, some
from reloom.layouts.megatron.optimizer.records import MASTER
from reloom.layouts.optimizers.masters import Rounds, rebuilt
from reloom.layouts.optimizers.records import moments_in
from reloom.model.ledger import Ledger
from reloom.tensor.checks import Duplicate
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, FLOATS, Array
from reloom.tensor.lazy import Tensor

Key = TypeVar("Key", bound=Hashable)
Buffer = Mapping[str, Tensor]  # a vector of the master weights, and one of each moment

_ALIGNMENT = 64
_SAMPLE = 32  # values compared at each end of a parameter; `--check` compares them all
_REMEDY = "Have Megatron save it with --dist-ckpt-optim-fully-reshardable."


def locate(
    buffers: Sequence[Buffer],
    weights: Mapping[Key, Tensor],
    is_ordered: bool,
    is_quantised: bool,
    where: str,
    ledger: Ledger,
    *,
    is_coalesced: bool = False,
) -> dict[Key, dict[str, Tensor]]:
    """Gives the state of those of `weights` that `buffers` hold, which are expected in that order.

    Unless the order is known to be Megatron's, or where a buffer departs from it, only one may fit each place.
    A buffer is one bucket, unless it `is_coalesced`.
    """
    buffers = [_vectors(buffer, where) for buffer in buffers]
    whole = [buffer for buffer in buffers if buffer[MASTER].dtype in FLOATS]
    ends = {key: _ends(tensor, 0, tensor.size) for key, tensor in weights.items()}

    def is_same(key: Key, master: Tensor) -> bool:
        with np.errstate(all="ignore"):
            return _ends(master, 0, master.size).astype(weights[key].dtype).tobytes() == ends[key].tobytes()

    def rounding(key: Key, master: Tensor, is_thorough: bool = False) -> Rounds:
        is_coarse = is_quantised and len(weights[key].shape) > 1
        return Rounds(
            master.reshape(weights[key].shape), weights[key], is_coarse, f"{where}: {key}", is_thorough
        )

    placed = partial(_by_values, whole, weights, is_ordered, is_coalesced, where)
    try:
        found = dict(placed(is_same))
        for key, state in found.items():
            complaint = f"{where}: the master weights that were taken for {key} are not that parameter's."
            rounded = cast(state[MASTER], weights[key].dtype, str(key))
            ledger.thorough_checks.append(Duplicate(rounded, weights[key], complaint))
    except _Unplaced:
        # Weights that went through FP8, and masters that went through float16, are only near each other.
        found = dict(placed(lambda *pair: rounding(*pair).holds()))
        ledger.thorough_checks += [rounding(key, state[MASTER], True) for key, state in found.items()]
    if len(whole) < len(buffers):
        waiting = {key: tensor for key, tensor in weights.items() if key not in found}
        if is_quantised or not is_ordered or any(tensor.dtype != BFLOAT16 for tensor in waiting.values()):
            raise _unplaced_remainders(where, "reloom does not know the order of this model's parameters")
        found |= _by_sizes(
            [buffer for buffer in buffers if buffer[MASTER].dtype not in FLOATS], waiting, where
        )
    return found


class _Unplaced(ReloomError):
    pass


def _by_values(
    buffers: Sequence[Buffer],
    weights: Mapping[Key, Tensor],
    is_ordered: bool,
    is_coalesced: bool,
    where: str,
    agrees: Callable[[Key, Tensor], bool],
) -> Iterator[tuple[Key, dict[str, Tensor]]]:
    waiting = list(weights)
    for buffer in buffers:
        master, bucket, end = buffer[MASTER], 0, 0
        while end < master.size:
            aligned = end + (bucket - end) % _ALIGNMENT
            # A further bucket starts with no gap. Where there is none, the gap must not be searched: Megatron saves
            # uninitialised memory there, which may hold a stale copy of a small parameter.
            starts = dict.fromkeys((aligned, end) if is_coalesced else (aligned,))
            places = [start for start in starts if start < master.size]

            def fits(key: Key, start: int, master: Tensor = master) -> bool:
                stop = start + weights[key].size
                return stop <= master.size and agrees(key, master.narrow(0, start, stop))

            expected = waiting[:1] if is_ordered else []
            matches = [(key, start) for key in expected for start in places if fits(key, start)][:1]
            matches = matches or [(key, start) for start in places for key in waiting if fits(key, start)]
            if not matches and aligned >= master.size:
                break
            if len(matches) != 1:
                problem = "several parameters" if matches else "no parameter"
                raise _Unplaced(
                    f"{where}: the master weights at {end:,} in a buffer match {problem} of the model, so the "
                    f"order of its buckets cannot be confirmed. Still to place: {some(map(str, waiting), 3)}. {_REMEDY}"
                )
            key, start = matches[0]
            # Those that it passed are frozen, or lie in another buffer.
            place = waiting.index(key)
            waiting = waiting[place + 1 :] + waiting[:place]
            bucket, end = bucket if start == aligned else start, start + weights[key].size
            yield key, _state(buffer, start, weights[key])


def _by_sizes(
    buckets: Sequence[Buffer], weights: Mapping[Key, Tensor], where: str
) -> dict[Key, dict[str, Tensor]]:
    waiting, found = list(reversed(list(weights))), {}
    for bucket in buckets:
        start = 0
        while start < bucket[MASTER].size:
            if not waiting or start + weights[waiting[-1]].size > bucket[MASTER].size:
                raise _unplaced_remainders(
                    where, "the parameters do not fill its buckets, as when some were frozen"
                )
            weight = weights[key := waiting.pop()]
            state = _state(bucket, start, weight)
            found[key] = state | {MASTER: rebuilt(weight, state[MASTER], f"{where}: {key}")}
            start += weight.size + -weight.size % _ALIGNMENT
    if waiting:
        raise _unplaced_remainders(
            where, "its buckets lack room for some parameters, as when those were frozen"
        )
    return found


def _unplaced_remainders(where: str, reason: str) -> ReloomError:
    return ReloomError(
        f"{where} has the 16-bit remainders of --use-precision-aware-optimizer, which do not tell whose they are, "
        f"and {reason}. {_REMEDY}"
    )


def _state(buffer: Buffer, start: int, weight: Tensor) -> dict[str, Tensor]:
    return {kind: t.narrow(0, start, start + weight.size).reshape(weight.shape) for kind, t in buffer.items()}


def _vectors(buffer: Buffer, where: str) -> Buffer:
    master = buffer.get(MASTER)
    if not isinstance(master, Tensor) or master.dtype not in (*FLOATS, np.dtype(np.int16)):
        raise ReloomError(
            f"{where}: a buffer has {some(map(str, buffer))}, and no master weights among them."
        )
    state = {kind: value for kind, value in buffer.items() if kind != MASTER and isinstance(value, Tensor)}
    vectors = {MASTER: master, **moments_in("a buffer", state, where)}
    if {vector.shape for vector in vectors.values()} != {(master.size,)}:
        raise ReloomError(f"{where} is damaged: the vectors of a buffer differ in length.", code="damaged")
    return vectors


def _ends(tensor: Tensor, start: int, stop: int) -> Array:
    spans = ((start, min(start + _SAMPLE, stop)), (max(stop - _SAMPLE, start), stop))
    return np.concatenate([block.copy() for span in spans for block in tensor.blocks(*span)])
