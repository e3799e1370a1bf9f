"""The records of c/program.h, which says what each field means."""

from ctypes import Structure, c_double, c_int64, c_void_p
from typing import Any

LOAD, STORE, NORM, ROTATE, CONVERT, PRODUCT, ATTEND, EMBED, TRANSPOSED_PRODUCT = range(9)
FLOAT32, BFLOAT16, INT8 = range(3)
ACTIVATIONS = (None, "gelu", "gelu_tanh", "relu", "silu", "quick_gelu", "tanh")
ABSENT, INT8_BLOCK = -1, 128
AVERAGES = -1
MOST_LANES, MOST_OUTLIERS = 16, 4
ARGUMENT_WORDS = 5  # an address and four strides


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Step(Structure):
    _fields_ = _fields(
        (c_int64, "kind source target width outputs heads key_heads format activation times plus centred"),
        (c_int64, "adjacent argument score_bias relative_keys relative_queries halved outlier_count"),
        (c_int64 * MOST_OUTLIERS, "outliers"),
        (c_double, "epsilon gain_offset scale"),
        (c_void_p, "weight bias gain block_scales block_sums outlier_weights"),
    )


class Call(Structure):
    _fields_ = _fields(
        (c_void_p, "steps"),
        (c_int64, "step_count features"),
        (c_void_p, "arguments"),
        (c_int64, "sequences length"),
        (c_void_p, "places starts"),
        (c_int64, "longest head_size capacity threads pause_after next_sequence next_step has_bad_id"),
        (c_void_p, "memory parallel barrier thread_number thread_count"),
    )
