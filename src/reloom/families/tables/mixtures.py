"""The keys that families with experts share."""

from collections.abc import Container
from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.layering import per_layer
from reloom.model.structure import Structure


def dense_on(layers: Container[int], fields: Fields) -> Fields:
    return {"feed": per_layer(Mlp if layer in layers else Experts for layer in range(fields["layers"]))}


def dense_layers_of(structure: Structure) -> list[int]:
    return [layer for layer, feed in enumerate(structure.each("feed")) if feed is not Experts]


def first_dense_layers(default: int) -> Setting:
    key = "first_k_dense_replace"
    return Derived(
        (key,),
        lambda config, fields: dense_on(range(setting(config, key, int, default)), fields),
        lambda structure: {key: len(dense_layers_of(structure))},
    )


def mlp_layer_types(dense_layers: int, obeys_count: bool = True) -> Setting:
    """Serving engines read first_k_dense_replace alone. transformers falls back on it only if it `obeys_count`."""
    key, count = "mlp_layer_types", first_dense_layers(dense_layers)

    def read(config: Config, fields: Fields) -> Fields:
        types, layers = config.get(key), fields["layers"]
        if types is None:
            counted = count.read(config, fields)
            if not obeys_count and counted != count.read({}, fields):
                raise Unmapped(f"transformers ignores this family's first_k_dense_replace. Give {key} too.")
            return counted
        if (
            not isinstance(types, list)
            or len(types) != layers
            or any(t not in ("dense", "sparse") for t in types)
        ):
            raise ReloomError(f"The setting {key} must list dense or sparse for {layers} layers.")
        return dense_on([layer for layer in range(layers) if types[layer] == "dense"], fields)

    def write(structure: Structure) -> dict[str, Any]:
        types = ["sparse" if feed is Experts else "dense" for feed in structure.each("feed")]
        return {key: types} | (count.write(structure) if types == sorted(types) else {})

    return Derived((key, *count.keys), read, write)


def shared_experts(key: str, default: int, also: str = "", may_lack: bool = False) -> Setting:
    """They are counted in experts of the usual size. `also` is another spelling of the key, which is only read."""

    def read(config: Config, fields: Fields) -> Fields:
        if not (count := setting({key: config.get(also, default), **config}, key, int, 0)) and not may_lack:
            raise Unmapped(f"transformers builds this family with at least one of {key}.")
        return {"shared_expert_size": count * fields["expert_size"]}

    return Derived(
        (key, also) if also else (key,),
        read,
        lambda structure: {key: structure["shared_expert_size"] // (structure["expert_size"] or 1)},
    )


def grouped_routing(groups: int, top_groups: int, scale: float) -> list[Setting]:
    """As in DeepSeek-V3, a group's score is that of its two best experts."""

    def read(config: Config, fields: Fields) -> Fields:
        return {
            "router_group_score_experts": 2 if fields["router_top_groups"] < fields["router_groups"] else 0
        }

    return [
        Key("norm_topk_prob", "router_normalised", default=True),
        Key("routed_scaling_factor", "router_scale", default=scale),
        Key("n_group", "router_groups", default=groups),
        Key("topk_group", "router_top_groups", default=top_groups),
        Derived((), read),
    ]


def _write_experts_size(structure: Structure) -> dict[str, Any]:
    return {"intermediate_size": structure["expert_size"]}


# For a family that has no dense layers, and so no other use for the key.
EXPERTS_OF_INTERMEDIATE_SIZE = Derived(
    ("intermediate_size",), lambda config, fields: {"expert_size": fields["ffn_size"]}, _write_experts_size
)
