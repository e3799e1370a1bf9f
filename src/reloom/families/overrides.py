"""What users type after --set: what is plain is mended, and what transformers could not load is refused."""

import re
from difflib import get_close_matches
from typing import Any

from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.model.config import Config

_ACTIVATION_KEYS = ("hidden_act", "activation_function", "dense_act_fn", "hidden_activation")
# Those of transformers 5.
_ACTIVATION_NAMES = """
    gelu gelu_10 gelu_accurate gelu_fast gelu_new gelu_python gelu_python_tanh gelu_pytorch_tanh hardswish
    laplace leaky_relu linear mish prelu quick_gelu relu relu2 relu6 sigmoid silu sqrtsoftplus swish tanh xielu
"""
_ACTIVATIONS = _ACTIVATION_NAMES.split()
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBERS = re.compile(r"[\[(]?\s*-?[0-9]{1,18}(\s*[, ]\s*-?[0-9]{1,18})*\s*,?\s*[\])]?")


def mended(overrides: Config) -> dict[str, Any]:
    return {key: _mended(key, value) for key, value in overrides.items()}


def _mended(key: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if key == "model_type":
        return next((name for name in FAMILIES if name.replace("-", "_") == word.replace("-", "_")), value)
    if key == "architectures":
        return [value]
    if key in _ACTIVATION_KEYS and word not in _ACTIVATIONS:
        near = get_close_matches(word, _ACTIVATIONS, 1)
        raise _refusal(
            key,
            value,
            "transformers has no such activation" + (f"; the nearest is {near[0]}" if near else ""),
        )
    if key.endswith("_token_id") and _NUMBERS.fullmatch(word):
        ids = [int(number) for number in re.findall("-?[0-9]+", word)]
        return ids if len(ids) > 1 else ids[0]
    return word if key in _ACTIVATION_KEYS else _WORDS.get(word, value)


def require_loadable(overrides: Config, before: Config, config: Config) -> None:
    """Checks the keys that no table does. `before` is `config` without the overrides."""
    size = config.get("vocab_size")
    for key, value in overrides.items():
        if key.endswith("_token_id") and value is not None:
            ids = value if isinstance(value, list) and key == "eos_token_id" else [value]
            if not ids or any(type(each) is not int for each in ids):
                raise _refusal(
                    key, value, "it must be a whole number" + ", or a list of them" * (key == "eos_token_id")
                )
            if type(size) is int and not all(-size <= each < size for each in ids):
                raise _refusal(key, value, f"the vocabulary has {size:,} tokens")
        elif (
            value is not None
            and _kind(before.get(key)) not in (None, _kind(value))
            and not _is_flag(value, before[key])
        ):
            raise _refusal(
                key, value, f"it must be {_kind(before[key])}, as the config's {before[key]!r:.40} is"
            )
    pad = config.get("pad_token_id")
    if "vocab_size" in overrides and type(size) is int and type(pad) is int and pad >= size:
        raise _refusal("vocab_size", size, f"pad_token_id is {pad:,}, and transformers needs a row for it")


def _kind(value: Any) -> str | None:
    return {bool: "true or false", int: "a number", float: "a number", dict: "a mapping"}.get(type(value))


def _is_flag(value: Any, former: Any) -> bool:
    return type(former) is bool and value in (0, 1)


def _refusal(key: str, value: object, cause: str) -> ReloomError:
    return ReloomError(f"--set {key}={value!s:.60} is refused: {cause}.", code="usage")
