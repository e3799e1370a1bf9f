"""The quantised formats. Each is one file: how to recognise it, its names and config, and how to decode and encode."""

from collections.abc import Mapping
from typing import Any

from reloom.errors import ReloomError
from reloom.quant import bitsandbytes, block_fp8, compressed_tensors, gptq, mxfp4, nvfp4
from reloom.quant.base import Format, Stored
from reloom.tensor.dtypes import FLOAT8S, FLOATS

# The first that recognises a config reads it.
FORMATS: tuple[Format, ...] = tuple(
    file.FORMAT for file in (block_fp8, nvfp4, compressed_tensors, mxfp4, bitsandbytes, gptq)
)
RECIPES = {name: recipe for each in FORMATS for name, recipe in each.recipes.items()}
METHODS = tuple(dict.fromkeys(method for each in FORMATS for method in each.reads))
SCHEME = "quantization_config"
# Others, such as BitNet's, may round floats as they load, so their config is part of the model.
_ONLY_STORAGE = ("bitsandbytes", "gptq", "awq", "mxfp4", "modelopt")


def format_of(scheme: object) -> Format:
    for each in FORMATS:
        if isinstance(scheme, dict) and each.recognises(scheme):
            return each
    method = scheme.get("quant_method") if isinstance(scheme, dict) else None
    raise ReloomError(
        f"By its {SCHEME}, the model is quantised with {method or 'an unnamed method'!s:.40}. "
        f"reloom knows only the usual forms of {', '.join(METHODS)}. Convert the unquantised model."
    )


def dequantise(stored: Stored, config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Puts each weight in the place of its codes and scales. Returns the config of the result, and the changes."""
    plain, changes = dict(config), []
    scheme = plain.pop(SCHEME, None)
    if isinstance(text := plain.get("text_config"), dict) and SCHEME in text:  # Kimi K2.5 states it there.
        scheme, plain["text_config"] = (
            scheme or text[SCHEME],
            {key: text[key] for key in text if key != SCHEME},
        )
    if scheme is not None and not _is_left_over(scheme, stored):
        changes = list(format_of(scheme).decode(stored, scheme))
        plain = {key: plain[key] for key in plain if key not in format_of(scheme).config_keys}
    eight_bits = frozenset(FLOAT8S)
    if name := next((name for name, tensor in stored.tensors.items() if tensor.dtype in eight_bits), None):
        raise ReloomError(f"{name} is FP8, but the config has no {SCHEME} to explain it.")
    return plain, changes


def _is_left_over(scheme: object, stored: Stored) -> bool:
    """A model that was dequantised is often saved with its former config."""
    is_storage = isinstance(scheme, dict) and scheme.get("quant_method") in _ONLY_STORAGE
    return is_storage and all(
        t.dtype in FLOATS or name.endswith("_ids") for name, t in stored.tensors.items()
    )
