"""The element types that checkpoints hold, as numpy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from reloom.errors import ReloomError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT64: DType = np.dtype(np.float64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT8_E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
BYTE: DType = np.dtype(np.uint8)
SIGNED_BYTE: DType = np.dtype(np.int8)

FLOATS = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)
FLOAT8S = (FLOAT8_E4M3, FLOAT8_E5M2, FLOAT8_E8M0)
_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]

# numpy, ml_dtypes and torch agree on these names.
BY_NAME: dict[str, DType] = {
    dtype.name: dtype for dtype in (*FLOATS, *FLOAT8S, *_INTEGERS, np.dtype(bool), np.dtype(np.complex64))
}

_SPELLINGS = {"bf16": BFLOAT16, "fp16": FLOAT16, "half": FLOAT16, "fp32": FLOAT32, "fp64": FLOAT64}
_SPELLINGS |= {dtype.name: dtype for dtype in FLOATS}


def parse_float_dtype(name: object) -> DType:
    dtype = _SPELLINGS.get(str(name).lower().removeprefix("torch."))
    if dtype is None:
        raise ReloomError(f"--dtype {name} is not one of bf16, fp16, fp32, fp64.", code="usage")
    return dtype


def bits(array: Array) -> Array:
    """Gives the same memory as unsigned integers, which numpy copies fastest and compares bit for bit."""
    return array.view(f"u{array.itemsize}")


def raw(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
