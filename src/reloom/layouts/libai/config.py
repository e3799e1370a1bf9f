"""Between LiBai's config.yaml and Hugging Face's keys.

LiBai's `tie_word_embeddings` ties nothing: it only scales the logits, and only in projects/MT5.
"""

from contextlib import suppress
from typing import Any, NoReturn

from reloom.containers.text import read_json, read_yaml
from reloom.errors import ReloomError
from reloom.layouts.libai.folders import CONFIG
from reloom.model.config import Config
from reloom.model.structure import Structure
from reloom.storage.location import Location

SCALED = "scale_decoder_outputs"
RELATIVE_DISTANCE = 128  # fixed in LiBai's code
WRITTEN_CLASS = "projects.MT5.mt5_model.MT5ForPreTraining"

_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "head_size": "d_kv",
    "intermediate_size": "d_ff",
    "relative_attention_num_buckets": "relative_attention_num_buckets",
    "layernorm_eps": "layer_norm_epsilon",
}
_TOKENS = ("pad_token_id", "eos_token_id", "bos_token_id", "decoder_start_token_id")
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "embedding_dropout_prob")
MLPS = {"t5": "relu", "mt5": "gated-gelu"}  # by LiBai's model_type


def refuse_python(file: Location) -> NoReturn:
    raise ReloomError(
        f"{file} is a Python training config, and reloom never runs one.\n"
        f"Use the run's {CONFIG}, which LiBai saves in the output folder beside the checkpoints."
    )


def read_given_config(file: Location) -> dict[str, Any]:
    """`--config` may name a Hugging Face config, or a run's own."""
    if file.name.endswith(".py"):
        refuse_python(file)
    return read_run_config(file) if file.name.endswith((".yaml", ".yml")) else read_json(file)


def read_run_config(file: Location) -> dict[str, Any]:
    """Gives what `model.cfg` records. A top-level `cfg` holds the defaults from before the run changed them."""
    run = read_yaml(file)
    match run:
        case {"model": {"cfg": dict(cfg)} as model}:
            scaled = _is_scaled(file, model.get("_target_"), cfg)
        case _:
            raise ReloomError(
                f"{file} has no model.cfg mapping, which LiBai builds the model from.\n"
                "If it is not this run's config, move it away or name the right one with --config."
            )
    if nested := [key for key in (*_KEYS, "tie_word_embeddings") if isinstance(cfg.get(key), list | dict)]:
        raise ReloomError(f"{file}: model.cfg.{nested[0]} must be a single value.")
    config = {theirs: _number(cfg[ours]) for ours, theirs in _KEYS.items() if cfg.get(ours) is not None}
    if run.get("tokenization"):  # the trainer sets the size from the tokenizer, after it has saved this file
        config.pop("vocab_size", None)
    if (model_type := cfg.get("model_type")) is not None:
        if not isinstance(model_type, str) or model_type not in MLPS:
            raise ReloomError(f"{file}: model.cfg.model_type must be t5 or mt5.")
        config["feed_forward_proj"] = MLPS[model_type]
    if scaled is not None:
        config[SCALED] = scaled
    if type(dropout := cfg.get(_DROPOUTS[0])) in (int, float):
        config["dropout_rate"] = dropout
    return config | {key: cfg[key] for key in _TOKENS if type(cfg.get(key)) is int}


def _number(value: object) -> object:
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value  # PyYAML takes 1e-6 for text
    return value


def _is_scaled(file: Location, target: object, cfg: dict[str, Any]) -> object:
    """It is None if the class is the user's own, whose code alone could tell."""
    module, _, name = target.rpartition(".") if isinstance(target, str) else ("", "", "")
    if module.startswith("libai."):
        raise ReloomError(
            f"{file} builds {target}, which is another architecture. "
            "reloom reads the T5 and mT5 of LiBai's projects/T5 and projects/MT5."
        )
    if name in ("MT5Model", "MT5ForPreTraining"):
        return cfg.get("tie_word_embeddings")
    return False if name in ("T5Model", "T5ForPreTraining") else None


def run_config(structure: Structure, config: Config) -> bytes:
    """Gives a config.yaml for the model that has `structure` and the Hugging Face `config`."""
    import yaml

    cfg = {ours: config[theirs] for ours, theirs in _KEYS.items()}
    cfg |= dict.fromkeys(_DROPOUTS, config.get("dropout_rate", 0.1))
    cfg |= {key: config[key] for key in _TOKENS if type(config.get(key)) is int}
    cfg |= {
        "model_type": "mt5" if structure["gated"] else "t5",
        "tie_word_embeddings": structure["scaled_logits"],
        "is_encoder_decoder": True,
        "padding_idx": 0,
        "initializer_range": 1.0,
        "amp_enabled": False,
        "pretrained_model_path": None,
    }
    return yaml.safe_dump({"model": {"_target_": WRITTEN_CLASS, "cfg": cfg}}, sort_keys=False).encode()
