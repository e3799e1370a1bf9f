"""Between a tower's layers and named settings, of which any may differ from layer to layer.

The settings `mixer` and `feed` hold the kind of each of a layer's two blocks, or None where it lacks one. A prediction
layer is built like the last layer, but where a setting such as `prediction_feed` or `prediction_window` says otherwise.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.model.blocks.attention import Attention, CrossAttention
from reloom.model.blocks.base import Block
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.blocks.mlp import FeedForward, Mlp
from reloom.model.blocks.prediction import Prediction
from reloom.model.tower import Layer, Tower

PREDICTED = "prediction_"  # goes before the name of a setting that a prediction layer has its own value of
PLACES = ("mixer", "feed")
# The mixer and feed of a layer that is a single block, by its symbol in both Megatron's and transformers' patterns.
_SINGLE_BLOCKS = {"M": (Mamba2, None), "*": (Attention, None), "-": (None, Mlp), "E": (None, Experts)}


@dataclass(frozen=True)
class PerLayer:
    """A setting's value in each layer; `...` in a layer whose blocks do not have it."""

    values: tuple[Any, ...]

    def at(self, layer: int) -> Any:
        return self.values[min(layer, len(self.values) - 1)]

    @property
    def first(self) -> Any:
        return next(value for value in self.values if value is not ...)


def per_layer(values: Iterable[Any]) -> Any:
    """Gives a PerLayer, or the one value if all layers that have the setting agree."""
    each = PerLayer(tuple(values))
    first = each.first
    return first if all(value is ... or value == first for value in each.values) else each


def kinds_in(settings: Mapping[str, Any]) -> set[Any]:
    places = [settings[place] for place in PLACES]
    return {kind for place in places for kind in (place.values if isinstance(place, PerLayer) else [place])}


def single_blocks(pattern: str, key: str) -> dict[str, Any]:
    """Gives the settings for layers of one block each, from a pattern such as `M-M*E` that a config has under `key`."""
    if not pattern or set(pattern) - _SINGLE_BLOCKS.keys():
        raise ReloomError(
            f"The setting {key} is {pattern!r:.80}; reloom maps the layers {' '.join(_SINGLE_BLOCKS)}."
        )
    mixers, feeds = zip(*(_SINGLE_BLOCKS[symbol] for symbol in pattern), strict=True)
    return {"layers": len(pattern), "mixer": per_layer(mixers), "feed": per_layer(feeds)}


def single_block_prediction(pattern: str, key: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the settings for a prediction layer that a config spells as single blocks, such as `*E`."""
    feed = {"*E": Experts, "*-": Mlp}.get(pattern)
    if not {Attention, feed} <= kinds_in(settings) - {None}:
        raise Unmapped(
            f"The setting {key} is {pattern!r:.80}. reloom maps a prediction layer of attention and then a "
            "feed-forward block, both of kinds that the other layers have."
        )
    return {"prediction_mixer": Attention, "prediction_feed": feed}


def prediction_symbols(feed: Any) -> str:
    return symbols_of([Attention, None], [None, feed])


def symbols_of(mixers: Iterable[Any], feeds: Iterable[Any]) -> str:
    """Undoes `single_blocks`, and writes `?` for any other kind of layer."""
    symbols = {kinds: symbol for symbol, kinds in _SINGLE_BLOCKS.items()}
    return "".join(symbols.get(kinds, "?") for kinds in zip(mixers, feeds, strict=True))


def layers_of(settings: Mapping[str, Any], count: int, crossing: bool = False) -> tuple[Layer, ...]:
    """Equal layers are one object, so that what a block works out is worked out once."""
    varying = {name: value for name, value in settings.items() if isinstance(value, PerLayer)}
    built: dict[str, Layer] = {}
    layers = []
    for number in range(count):
        own = {name: value.at(number) for name, value in varying.items()}
        if (key := repr(own)) not in built:
            here = in_layer(settings, number)
            kinds = (here["mixer"], CrossAttention if crossing else None, here["feed"])
            built[key] = tuple(kind.of(here) for kind in kinds if kind)
        layers.append(built[key])
    return tuple(layers)


def predictions_of(settings: Mapping[str, Any], count: int) -> tuple[Layer, ...]:
    if not count:
        return ()
    # It runs apart from the layers, so it has none to borrow an index from.
    last = in_layer(settings, settings["layers"] - 1)
    last["index_borrowed"] = False
    last |= {name.removeprefix(PREDICTED): last[name] for name in last if name.startswith(PREDICTED)}
    return (tuple(kind.of(last) for kind in (last["mixer"], last["feed"], Prediction) if kind),) * count


def in_layer(settings: Mapping[str, Any], layer: int) -> dict[str, Any]:
    def own(value: PerLayer) -> Any:
        return value.first if value.at(layer) is ... else value.at(layer)

    return {name: own(value) if isinstance(value, PerLayer) else value for name, value in settings.items()}


def settings_of(tower: Tower) -> dict[str, Any]:
    distinct = {id(layer): _settings(layer) for layer in tower.layers}
    each = [distinct[id(layer)] for layer in tower.layers]
    names = dict.fromkeys(name for settings in distinct.values() for name in settings)
    found = each[0] if len(distinct) == 1 else {n: per_layer(s.get(n, ...) for s in each) for n in names}
    for layer in tower.predictions[:1]:
        own = _settings([block for block in layer if not isinstance(block, Prediction)])
        last = each[-1] | {"index_borrowed": False}
        unlike = {PREDICTED + name: value for name, value in own.items() if value != last.get(name, value)}
        found = own | found | unlike
    return found


def _settings(layer: Sequence[Block]) -> dict[str, Any]:
    settings: dict[str, Any] = dict.fromkeys(PLACES)
    for block in layer:
        settings |= block.settings
        settings["feed" if isinstance(block, FeedForward) else "mixer"] = type(block)
    return settings
