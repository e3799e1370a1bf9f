"""What Meta's params.json and Mistral's have in common."""

from collections.abc import Collection, Mapping
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.config import Config, T, setting
from reloom.model.structure import Structure

# Each key, with Hugging Face's and the structure's setting.
_SIZES = {
    "dim": ("hidden_size", "hidden_size"),
    "n_layers": ("num_hidden_layers", "layers"),
    "n_heads": ("num_attention_heads", "heads"),
}
_SHARED = (
    *_SIZES,
    "n_kv_heads",
    "norm_eps",
    "vocab_size",
    "rope_theta",
    "hidden_dim",
    "head_dim",
    "max_seq_len",
)
_HARMLESS = ("max_batch_size",)


def stated(params: Config, key: str, kind: type[T], default: T | None = None) -> T:
    if params.get(key) is None and default is None:
        raise ReloomError(
            f"params.json lacks {key}, without which neither Meta's code nor Mistral's builds the model."
        )
    return setting(params, key, kind, None if params.get(key) is not None else default)


def require_known(
    params: Config, known: Collection[str], refused: Mapping[str, str] = {}, within: str = ""
) -> None:
    """`refused` says what model a key stands for. A null sets nothing."""
    for key in (key for key in refused if params.get(key) not in (None, False, -1, {})):
        raise ReloomError(
            f"params.json has {within}{key}, so this is {refused[key]}, which reloom does not read in this layout. "
            "Take the model's Hugging Face files."
        )
    known = {*known, *refused, *(() if within else (*_SHARED, *_HARMLESS))}
    if unknown := [within + key for key, value in params.items() if key not in known and value is not None]:
        raise ReloomError(
            f"params.json has {some(unknown)}, which reloom does not know, and which may change the model. "
            "If it changes nothing, remove it from the file."
        )


def shared_config(params: Config) -> dict[str, Any]:
    config: dict[str, Any] = {key: stated(params, own, int) for own, (key, _) in _SIZES.items()}
    heads = config["num_attention_heads"]
    config |= {
        "num_key_value_heads": stated(params, "n_kv_heads", int, heads),
        "head_dim": stated(params, "head_dim", int, config["hidden_size"] // heads),
        "rms_norm_eps": stated(params, "norm_eps", float),
        "hidden_act": "silu",
        "rope_scaling": None,
    }
    if params.get("vocab_size") not in (None, -1):
        config["vocab_size"] = stated(params, "vocab_size", int)
    if params.get("rope_theta") is not None:
        config["rope_theta"] = stated(params, "rope_theta", float)
    return config


def shared_params(structure: Structure) -> dict[str, Any]:
    params = {key: structure[name] for key, (_, name) in _SIZES.items()}
    return (
        params
        | {"n_kv_heads": structure["kv_heads"]}
        | {key: structure[key] for key in ("norm_eps", "vocab_size", "rope_theta")}
    )
