"""`--layers`: picks, reorders and repeats layers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.blocks.depth_scaled import DepthScaledAttention
from reloom.model.layering import PREDICTED, in_layer
from reloom.model.model import Model
from reloom.model.structure import MAX_LAYERS, Structure
from reloom.steps.editing.base import rebuilt, record_dropped, structure_for
from reloom.tensor.lazy import Tensor, concat

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_IN_A_LAYER = re.compile(r"((?:decoder\.)?layers\.)([0-9]+)(\..*)")
# Along these axes, a tensor has an equal part for each layer.
_BY_LAYER = {"layer_inputs.words.weight": 1, "layer_inputs.projection.weight": 0}
_BORROWED = ("keys_borrowed", "index_borrowed")


def parse_layers(given: str | Sequence[int]) -> tuple[int, ...]:
    text = given if isinstance(given, str) else ",".join(map(str, given))
    layers: list[int] = []
    for word in re.sub(r"\s*[-\u2013]\s*", "-", text).replace(",", " ").split() or [""]:
        if not (found := _RANGE.fullmatch(word)):
            raise ReloomError(f"--layers {text:.80} is not a list such as 0,2,5-9.", code="usage")
        first, last = int(found[1]), int(found[2] or found[1])
        if len(layers) + abs(last - first) >= MAX_LAYERS:
            raise ReloomError(f"--layers names more than the limit of {MAX_LAYERS:,} layers.", code="usage")
        layers += range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return tuple(layers)


def with_layers(model: Model, picked: Sequence[int]) -> Model:
    old = structure_for(model, "--layers")
    count = old["layers"]
    _require_possible(old, picked)
    towers = {
        name: replace(tower, layers=tuple(tower.layers[n] for n in picked)) if tower.layers else tower
        for name, tower in old.towers.items()
    }
    # A kind of block that no layer has any more keeps its settings, as configs still state them.
    idle = {
        name: value for name, value in in_layer(old.settings, 0).items() if not name.startswith(PREDICTED)
    }
    idle |= {"text_extras": _followed(idle["text_extras"], picked, count)} if "text_extras" in idle else {}
    structure = Structure(towers, _followed(old.other, picked, count), idle).changed()
    _require_lenders(structure)

    def former(role: str) -> str:
        if not (found := _IN_A_LAYER.fullmatch(role)):
            return role
        number = int(found[2])  # Prediction layers are numbered on from the others.
        return (
            f"{found[1]}{picked[number] if number < len(picked) else number - len(picked) + count}{found[3]}"
        )

    def change(role: str, tensor: Tensor) -> Tensor:
        if (axis := _BY_LAYER.get(role)) is None:
            return tensor
        parts = tensor.chunk(count, axis)
        return concat([parts[n] for n in picked], axis)

    record_dropped(model, map(former, structure.slots), "--layers leaves out its layer")
    model.remarks.change(f"{len(picked):,} layers made from {len(set(picked)):,} of the {count:,}")
    return replace(rebuilt(model, structure, former, change), config=_followed(model.config, picked, count))


def _require_possible(structure: Structure, picked: Sequence[int]) -> None:
    count = structure["layers"]
    if absent := sorted({n for n in picked if n >= count}):
        raise ReloomError(f"--layers names {some(absent)}, but the model's layers are 0 to {count - 1}.")
    if structure["decoder_layers"] not in (0, count):
        raise ReloomError("--layers applies to the encoder and the decoder alike, and these differ in depth.")
    if structure.other.get("scale_attn_by_inverse_layer_idx"):
        raise ReloomError(
            "With scale_attn_by_inverse_layer_idx, a layer computes otherwise in another place."
        )
    if structure.has(DepthScaledAttention) and list(picked) != list(range(len(picked))):
        raise ReloomError(
            "This model weights each layer by its depth, so a layer computes otherwise in another place. "
            "--layers can only keep its first layers."
        )


def _require_lenders(structure: Structure) -> None:
    lenders = set()
    for number, layer in enumerate(structure.towers["text"].layers):
        for settings in (block.settings for block in layer):
            for name in filter(settings.__contains__, _BORROWED):
                if not settings[name]:
                    lenders.add((name, settings.get("window")))
                elif (name, settings.get("window")) not in lenders:
                    raise ReloomError(
                        f"Layer {number} of the result would take its {name.partition('_')[0]} from an earlier "
                        "layer of its kind, and --layers leaves it none."
                    )


def _followed(config: Mapping[str, Any], picked: Sequence[int], count: int) -> dict[str, Any]:
    """A key that no table reads may list a value for each layer too, and transformers checks its length."""

    def is_by_layer(key: str, value: object) -> bool:
        return isinstance(value, list) and len(value) == count and bool(re.search("layer|block", key))

    return {
        key: [value[n] for n in picked] if is_by_layer(key, value) else value for key, value in config.items()
    }
