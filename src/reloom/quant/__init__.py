"""The quantised formats. Each is one file: how to recognise it, its names and config, and how to decode and encode."""

from collections.abc import Mapping
from typing import Any

from reloom.errors import ReloomError, some
from reloom.quant import block_fp8, compressed_tensors, mxfp4
from reloom.quant.base import Format, Stored
from reloom.tensor.dtypes import FLOAT8S

FORMATS = (block_fp8.FORMAT, compressed_tensors.FORMAT, mxfp4.FORMAT)
RECIPES = {name: recipe for each in FORMATS for name, recipe in each.recipes.items()}
SCHEME = "quantization_config"


def format_of(scheme: object) -> Format:
    for each in FORMATS:
        if isinstance(scheme, dict) and each.recognises(scheme):
            return each
    method = scheme.get("quant_method") if isinstance(scheme, dict) else None
    raise ReloomError(
        f"The model is quantised with {method or 'an unnamed method'!s:.40}. "
        f"reloom knows only {some(each.summary for each in FORMATS)}; convert the unquantised model."
    )


def dequantise(stored: Stored, config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Puts each weight in the place of its codes and scales. Returns the config of the result, and the changes."""
    gone, changes = {SCHEME}, []
    if (scheme := config.get(SCHEME)) is not None:
        gone.update(format_of(scheme).config_keys)
        changes = list(format_of(scheme).decode(stored, scheme))
    eight_bits = frozenset(FLOAT8S)
    if name := next((name for name, tensor in stored.tensors.items() if tensor.dtype in eight_bits), None):
        raise ReloomError(f"{name} is FP8, but the config has no {SCHEME} to explain it.")
    return {key: value for key, value in config.items() if key not in gone}, changes
