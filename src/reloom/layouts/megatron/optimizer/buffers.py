"""Finds each parameter in the flat buffers of Megatron's distributed optimizer.

No file says where a parameter lies. Megatron lays them out last to first, each on a multiple of 64 within its
bucket, and every place that follows from this is confirmed: the master weights there must be the parameter's values.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from reloom.errors import ReloomError, some
from reloom.layouts.megatron.optimizer.records import KINDS, MASTER
from reloom.model.ledger import Ledger
from reloom.tensor.checks import Duplicate
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOATS, Array
from reloom.tensor.lazy import Tensor

Key = TypeVar("Key", bound=Hashable)
Buffer = Mapping[str, Tensor]  # a vector for each of KINDS

_ALIGNMENT = 64
_SAMPLE = 32  # values compared at each end of a parameter; `--check` compares them all


def locate(
    buffers: Sequence[Buffer], weights: Mapping[Key, Tensor], is_ordered: bool, where: str, ledger: Ledger
) -> dict[Key, dict[str, Tensor]]:
    """Gives the state of those of `weights` that `buffers` hold, which are expected in that order.

    Unless the order is known to be Megatron's, or where a buffer departs from it, only one may fit each place.
    """
    waiting, found = dict(weights), {}
    ends = {key: _ends(tensor, 0, tensor.size) for key, tensor in weights.items()}
    for buffer in buffers:
        master = _master_of(buffer, where)
        bucket = end = 0
        while end < master.size:
            # A buffer may be several buckets end to end, and a new one starts with no gap.
            aligned = end + (bucket - end) % _ALIGNMENT
            places = [start for start in dict.fromkeys((aligned, end)) if start < master.size]

            def fits(key: Key, start: int, master: Tensor = master) -> bool:
                stop, dtype = start + weights[key].size, weights[key].dtype
                with np.errstate(all="ignore"):
                    return stop <= master.size and _same(_ends(master, start, stop).astype(dtype), ends[key])

            expected = list(waiting)[:1] if is_ordered else []
            matches = [(key, start) for key in expected for start in places if fits(key, start)][:1]
            matches = matches or [(key, start) for start in places for key in waiting if fits(key, start)]
            if not matches and aligned >= master.size:
                break
            if len(matches) != 1:
                problem = "several parameters" if matches else "no parameter"
                raise ReloomError(
                    f"{where}: the master weights at {end:,} in a buffer match {problem} of the model, so the "
                    f"order of its buckets cannot be confirmed. Still to place: {some(map(str, waiting), 3)}. "
                    "The remainders of --use-precision-aware-optimizer and FP8 weights confirm none. "
                    "Have Megatron save it with --dist-ckpt-optim-fully-reshardable."
                )
            key, start = matches[0]
            weight = waiting.pop(key)
            bucket, end = bucket if start == aligned else start, start + weight.size
            found[key] = {kind: buffer[kind].narrow(0, start, end).reshape(weight.shape) for kind in KINDS}
            complaint = f"{where}: the master weights that were taken for {key} are not that parameter's."
            rounded = cast(found[key][MASTER], weight.dtype, str(key))
            ledger.thorough_checks.append(Duplicate(rounded, weight, complaint))
    return found


def _master_of(buffer: Buffer, where: str) -> Tensor:
    if not all(isinstance(buffer.get(kind), Tensor) and buffer[kind].dtype in FLOATS for kind in KINDS):
        raise ReloomError(
            f"{where}: a buffer has {some(map(str, buffer))}, where Adam's has master weights and two moments in "
            "floating point. The 8-bit and 16-bit remainders of --use-precision-aware-optimizer cannot be placed. "
            "Have Megatron save it with --dist-ckpt-optim-fully-reshardable."
        )
    if {buffer[kind].shape for kind in KINDS} != {(buffer[MASTER].size,)}:
        raise ReloomError(f"{where} is damaged: the vectors of a buffer differ in length.", code="damaged")
    return buffer[MASTER]


def _ends(tensor: Tensor, start: int, stop: int) -> Array:
    spans = ((start, min(start + _SAMPLE, stop)), (max(stop - _SAMPLE, start), stop))
    return np.concatenate([block.copy() for span in spans for block in tensor.blocks(*span)])


def _same(left: Array, right: Array) -> bool:
    return left.tobytes() == right.tobytes()
