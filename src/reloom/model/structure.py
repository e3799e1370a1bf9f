"""What a model computes, in terms that belong to no framework: towers of blocks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reloom.errors import ReloomError
from reloom.model.blocks.base import Block, Slot, declaration
from reloom.model.blocks.ends import Embedding, FinalNorm, Heads, RelativePositions
from reloom.model.blocks.gated_streams import GatedJoin
from reloom.model.blocks.layer_inputs import LayerInputs
from reloom.model.blocks.opaque import Opaque
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.blocks.streams import StreamJoin
from reloom.model.layering import (
    PLACES,
    PREDICTED,
    PerLayer,
    in_layer,
    layers_of,
    predictions_of,
    settings_of,
)
from reloom.model.roles import Kind, Part
from reloom.model.tower import Site, Tower
from reloom.model.vision import VISION

MAX_LAYERS = 4096
MAX_EXPERTS = 1 << 20  # in all layers together
MAX_HEADS = 1 << 18  # likewise

LAYER_COUNTS = ("layers", "decoder_layers", "prediction_layers")
# These carry keys of the source's own config.
_OF_NO_BLOCK = ("other", "text_extras", "vision_extras", "audio_extras", "end_tokens")


@dataclass(frozen=True)
class Structure:
    """Tables reach the blocks' fields as named settings: `of` builds the tree from them, and indexing reads one."""

    # "text" has the embedding and the heads. An encoder-decoder also has "decoder", and a vision model "vision".
    towers: Mapping[str, Tower]
    other: Mapping[
        str, Any
    ]  # settings that change the arithmetic and that only the source's own framework has
    idle: Mapping[str, Any]  # settings of blocks that the model lacks, which configs record all the same

    @staticmethod
    def of(settings: Mapping[str, Any]) -> "Structure":
        require_known(settings)
        shared = in_layer(settings, 0)
        _require_within_limits(shared)
        start = (RelativePositions.of(shared),) if shared["positions"] == "relative" else ()
        inputs = (
            (LayerInputs.of(shared | {"input_layers": shared["layers"]}),)
            if shared.get("layer_input_size")
            else ()
        )
        last = GatedJoin if shared.get("gated_streams") else FinalNorm
        end = (last.of(shared),) if shared.get("norm_place", "pre") == "pre" else ()
        join = (StreamJoin.of(shared),) if shared.get("streams") else ()
        towers = {
            "text": Tower(
                start=(Embedding.of(shared), *inputs, *start),
                layers=layers_of(settings, shared["layers"]),
                predictions=predictions_of(settings, shared.get("prediction_layers", 0)),
                end=(*join, *end),
                heads=(Heads.of(shared),),
            )
        }
        if shared["kind"] == "encoder-decoder":
            layers = layers_of(settings, shared["decoder_layers"], crossing=True)
            towers["decoder"] = Tower(prefix="decoder.", start=start, layers=layers, end=end)
        if shared.get("vision"):
            towers["vision"] = Tower(prefix=VISION, start=(Opaque.of(shared),))
        used = _settings_in(towers)
        idle = {name: value for name, value in settings.items() if name not in used and name != "other"}
        return Structure(towers, settings.get("other", {}), idle)

    def changed(self, **settings: Any) -> "Structure":
        return Structure.of({**self.settings, **settings})

    @cached_property
    def used(self) -> dict[str, Any]:
        """Gives the settings of the blocks that the model has. One that differs between layers is a PerLayer."""
        return _settings_in(self.towers)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {**self.idle, **self.used, "other": self.other}

    def __getitem__(self, name: str) -> Any:
        """Gives a setting, as the first layer that has it has it; its default if nothing has."""
        value = self.settings[name] if name in self.settings else declaration(name).default
        return value.first if isinstance(value, PerLayer) else value

    def each(self, name: str) -> list[Any]:
        """Gives a setting in each layer. One whose blocks do not have it gets that of the first that has."""
        value, first = self.settings.get(name), self[name]
        values = [value.at(n) if isinstance(value, PerLayer) else first for n in range(self["layers"])]
        return [first if value is ... else value for value in values]

    def predicted(self, name: str) -> Any:
        """Gives a setting, as a prediction layer has it or would have it."""
        return self.settings.get(PREDICTED + name, self.each(name)[-1])

    def has(self, kind: type[Block]) -> bool:
        return any(isinstance(site.block, kind) for site in self.sites())

    @property
    def kind(self) -> Kind:
        return self["kind"]  # type: ignore[no-any-return]

    @property
    def parts(self) -> frozenset[Part]:
        return self["parts"]  # type: ignore[no-any-return]

    @property
    def tied(self) -> bool:
        return bool(self["tied"])

    def sites(self) -> Iterator[Site]:
        """Gives every block, in the order in which tensors are written."""
        for tower in self.towers.values():
            yield from tower.body()
        for tower in self.towers.values():
            yield from tower.outputs()

    @property
    def unused_roles(self) -> list[str]:
        sites = self.sites() if self.has(SharingAttention) else ()  # no other block has any
        return [
            s.prefix.format(s.layer) + slot.role for s in sites for slot in s.block.slots() if slot.unused
        ]

    @cached_property
    def slots(self) -> dict[str, Slot]:
        declared: dict[int, list[tuple[str, Slot]]] = {}
        slots: dict[str, Slot] = {}
        for block, prefix, layer, _ in self.sites():
            if id(block) not in declared:
                declared[id(block)] = [
                    (slot.role.format(slot.number), slot) for slot in block.slots() if not slot.unused
                ]
            numbered = prefix.format(layer)
            slots |= {numbered + role: slot for role, slot in declared[id(block)]}
        return slots


def require_known(names: Iterable[str]) -> None:
    """A misspelt setting would otherwise stay at its default, and give another model."""
    for name in {*names} - {*LAYER_COUNTS, *_OF_NO_BLOCK}:
        if (own := name.removeprefix(PREDICTED)) not in PLACES:
            declaration(own)


def setting_type(name: str) -> Any:
    return int if name in LAYER_COUNTS else declaration(name).type


def _settings_in(towers: Mapping[str, Tower]) -> dict[str, Any]:
    text = towers["text"]
    settings = {
        "layers": len(text.layers),
        "decoder_layers": len(towers["decoder"].layers) if "decoder" in towers else 0,
        "prediction_layers": len(text.predictions),
    }
    for block in (*text.start, *text.end, *text.heads, *towers.get("vision", Tower()).start):
        settings |= block.settings
    return settings | settings_of(text)


def _require_within_limits(settings: Mapping[str, Any]) -> None:
    layers = settings["layers"] + settings.get("prediction_layers", 0)
    most = max(layers, settings.get("decoder_layers", 0))
    experts, heads = settings.get("experts", 0), settings.get("heads", 0)
    if not settings["layers"]:
        raise ReloomError("The model has no layers.")
    if most > MAX_LAYERS or layers * experts > MAX_EXPERTS:
        raise ReloomError(
            f"{layers:,} layers of {experts:,} experts is past the limit of {MAX_LAYERS:,} layers "
            f"or {MAX_EXPERTS:,} experts in all."
        )
    if most * heads > MAX_HEADS:
        raise ReloomError(
            f"{layers:,} layers of {heads:,} attention heads is past the limit of {MAX_HEADS:,} heads in all."
        )
