"""A norm's offset of one. Some frameworks store a norm's scale, and some store what it adds to one.

This is a change of value, so it is a step of its own, and it does nothing where source and target agree.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32, DType
from reloom.tensor.lazy import Tensor


def norm_scales(model: Model) -> frozenset[str]:
    slots = model.structure.slots if model.structure else {}
    return frozenset(role for role, slot in slots.items() if slot.is_norm_scale)


def recentred(
    model: Model, centred: Collection[str], remarks: Remarks | None = None, *, may_read: bool = True
) -> Model:
    """Stores exactly the `centred` norms zero-centred. Unless it `may_read` them, changed ones become float32."""
    wanted = frozenset(centred)
    shifts = {role: 1.0 if role in model.centred else -1.0 for role in sorted(model.centred ^ wanted)}
    if not shifts:
        return model
    shifted = {
        role: affine(model.weights[role], role, shift=by, dtype=FLOAT32) for role, by in shifts.items()
    }
    # Next to one, 16 bits would round most of a small weight away. They are kept only if they lose nothing.
    dtype = model.dtype or FLOAT32
    if dtype.itemsize >= 4 or not may_read or not all(_holds(dtype, tensor) for tensor in shifted.values()):
        dtype = max(dtype, FLOAT32, key=lambda dtype: dtype.itemsize)
    shifted = {role: affine(model.weights[role], role, shift=by, dtype=dtype) for role, by in shifts.items()}
    for by, words in (
        (1.0, "one added to {:,} zero-centred norm weights"),
        (-1.0, "one taken from {:,} norm weights"),
    ):
        if remarks is not None and (count := sum(shift == by for shift in shifts.values())):
            remarks.change(f"{words.format(count)}, in {dtype.name}")
    return replace(model, weights={**model.weights, **shifted}, centred=wanted)


def _holds(dtype: DType, tensor: Tensor) -> bool:
    with np.errstate(all="ignore"):
        return all(np.array_equal(block.astype(dtype).astype(FLOAT32), block) for block in tensor.blocks())
