"""The keys of DeepSeek-V4's layers. transformers reads its own spelling, and the published one that is written."""

from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.families.tables.windows import layer_types
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import PREDICTED, per_layer
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

INDEXED = 4
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED,
    "heavily_compressed_attention": 128,
}
_LISTED, _HASHED, _THETA = "compress_ratios", "num_hash_layers", "compress_rope_theta"
_FRACTION, _ROTATED, _SPAN = "partial_rotary_factor", "qk_rope_head_dim", "original_max_position_embeddings"


def by_ratio(ratios: list[int], plain_theta: float, theta: float, scaling: Config | None) -> Fields:
    """A layer that has only its window, as a prediction layer does, has a plain rotation of its own."""

    def of(ratio: int) -> Fields:
        rope = {"rope_theta": theta if ratio else plain_theta, "rope_scaling": scaling if ratio else None}
        return rope | {"summary_tokens": ratio, "indexed": ratio == INDEXED}

    layers = {name: per_layer(of(ratio)[name] for ratio in ratios) for name in of(0)}
    return layers | {PREDICTED + name: value for name, value in of(0).items()}


def rope_of(structure: Structure) -> tuple[float, float, Config | None]:
    ratios = structure.each("summary_tokens")
    layer = ratios.index(max(ratios))
    return (
        structure.predicted("rope_theta"),
        structure.each("rope_theta")[layer],
        structure.each("rope_scaling")[layer],
    )


def hashing(hashed: list[bool], tokens: int) -> Fields:
    return {
        "hashed_tokens": per_layer(tokens * each for each in hashed),
        "router_selection_bias": per_layer(not each for each in hashed),
        f"{PREDICTED}hashed_tokens": 0,
        f"{PREDICTED}router_selection_bias": True,
    }


def _ratios(config: Config, fields: Fields) -> list[int]:
    rates = dict(section(config, "compress_rates"))
    rates |= {
        kind: config[key] for kind, key in zip([*_RATIOS][1:], _RATE_KEYS, strict=True) if config.get(key)
    }
    if any(_RATIOS.get(kind) != rate for kind, rate in rates.items()):
        raise Unmapped("reloom maps only the compress_rates 4 and 128, which are all that Megatron has.")
    listed, layers = config.get(_LISTED), fields["layers"]
    if listed is None or config.get("layer_types") is not None:
        kinds = [*_RATIOS]
        types = layer_types(config, fields, kinds, lambda layer: kinds[1 if layer > 1 and layer % 2 else 2])
        return [_RATIOS[kind] for kind in types]
    if not isinstance(listed, list) or len(listed) < layers or any(n not in _RATIOS.values() for n in listed):
        raise ReloomError(f"The setting {_LISTED} must have a 0, 4 or 128 for each of {layers} layers.")
    if any(listed[layers:]):
        raise Unmapped(f"reloom has no table for a prediction layer whose entry in {_LISTED} is not 0.")
    return [int(ratio) for ratio in listed[:layers]]


def _rope(config: Config, fields: Fields) -> tuple[float, float, Config | None]:
    stated = section(config, "rope_scaling") or section(config, "rope_parameters")
    plain, own = section(stated, "main"), section(stated, "compress")
    if not (plain and own):
        plain = {"rope_theta": setting(config, "rope_theta", float, 1e4)}
        own = {"attention_factor": 1.0, **stated, "rope_theta": setting(config, _THETA, float, 1.6e5)}
    kind, thetas = (
        own.get("rope_type", own.get("type", "default")),
        [setting(r, "rope_theta", float) for r in (plain, own)],
    )
    is_usual = kind == "default" or (
        kind == "yarn" and own.get("attention_factor") == 1 and own.get("truncate", True)
    )
    if plain.get("rope_type", "default") != "default" or not is_usual:
        raise Unmapped("reloom maps this family's rope only plain, or as YaRN with an attention_factor of 1.")
    return thetas[0], thetas[1], yarn(setting(own, "factor", float), own) if kind == "yarn" else None


def yarn(factor: float, config: Config) -> dict[str, Any] | None:
    betas = {
        key: setting(config, key, float, usual) for key, usual in (("beta_fast", 32.0), ("beta_slow", 1.0))
    }
    scaling = {
        "rope_type": "yarn",
        "factor": factor,
        _SPAN: setting(config, _SPAN, int),
        "attention_factor": 1.0,
    }
    return scaling | betas if factor != 1 else None


def _hashed(config: Config, layers: int) -> list[bool]:
    types = config.get("mlp_layer_types")
    if types is None:
        return [layer < setting(config, _HASHED, int, 3) for layer in range(layers)]
    if (
        not isinstance(types, list)
        or len(types) != layers
        or any(kind not in ("hash_moe", "moe") for kind in types)
    ):
        raise ReloomError(f"The setting mlp_layer_types must list hash_moe or moe for {layers} layers.")
    return [kind == "hash_moe" for kind in types]


def _read(config: Config, fields: Fields) -> Fields:
    size = fields["head_size"]
    rotated = int(size * setting(config, _FRACTION, float, setting(config, _ROTATED, float, size / 8) / size))
    layers = by_ratio(_ratios(config, fields), *_rope(config, fields))
    return (
        layers
        | hashing(_hashed(config, fields["layers"]), fields["vocab_size"])
        | {"rotated_head_size": rotated}
    )


def _write(structure: Structure) -> dict[str, Any]:
    plain_theta, theta, scaling = rope_of(structure)
    types = ["hash_moe" if tokens else "moe" for tokens in structure.each("hashed_tokens")]
    return {
        _LISTED: structure.each("summary_tokens") + [0] * structure["prediction_layers"],
        **({_HASHED: types.count("hash_moe")} if types == sorted(types) else {"mlp_layer_types": types}),
        _ROTATED: structure["rotated_head_size"],
        "rope_theta": plain_theta,
        _THETA: theta,
        "rope_scaling": scaling and {**scaling, "type": "yarn"},
    }


_RATE_KEYS = ("compress_rate_csa", "compress_rate_hca")
_KEYS = (
    _LISTED,
    "layer_types",
    "compress_rates",
    *_RATE_KEYS,
    _HASHED,
    "mlp_layer_types",
    _ROTATED,
    _FRACTION,
)
SETTINGS = Derived((*_KEYS, "rope_theta", _THETA, "rope_scaling", "rope_parameters"), _read, _write)
