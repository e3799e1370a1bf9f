"""Runs a chain of layers in one native call: gathers their weights, masks and positions for the kernels."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from reloom.fusion import deberta_positions, lowering, native_masks
from reloom.fusion.fast_operators import weight_and_bias
from reloom.fusion.layer_call import Call, FusedLayer
from reloom.fusion.masks import Sight
from reloom.fusion.snapshot import Snapshot
from reloom.kernels import launch, native_linear
from reloom.kernels.operands import Operands, Precision, is_plain
from reloom.native.library import Library, Unsupported


class NativeRun:
    """Making one raises `Unsupported` if the kernels cannot do these calls. Calling it does them."""

    def __init__(
        self, calls: Sequence[Call], library: Library, precision: Precision | None, skip_padding: bool
    ) -> None:
        first = calls[0]
        self.library, self.precision, self.hidden = library, precision, first.hidden
        native_linear.check_input(self.hidden)
        self.operands = Operands(library, self.hidden.dtype, precision)
        self.layers = layers = _described([call.layer for call in calls], self.operands)

        self.size = self.hidden.shape[0], self.hidden.shape[1]
        self.tensors: dict[Hashable, Tensor | None] = {"hidden": self.hidden.float()}
        self.caches: list[tuple[Call, tuple[Hashable, Hashable]]] = []
        self._sights: list[Sight] = []
        self._numbers: dict[Hashable, int] = {}
        self._buckets: dict[int, Tensor] = {}
        if first.layer.shape.is_modern:
            wirings = tuple([self._wire(number, call, layers[number]) for number, call in enumerate(calls)])
        else:  # every layer gets the same arguments
            wirings = (self._wire(0, first, layers[0]),) * len(calls)
        self.batch, keys = native_masks.arrange(self.size, self._sights, first.layer.shape, skip_padding)
        self.tensors.update((("spans", number), each) for number, each in enumerate(keys))
        self.program = lowering.program_for(self.hidden.shape[2], layers, wirings)

    def __call__(self) -> Tensor:
        result = self.tensors["result"] = self.batch.blank(self.hidden.shape[2])
        for call, names in self.caches:
            self.tensors.update(
                (name, self.batch.blank(call.layer.block.qkv.modules[1].weight.shape[0])) for name in names
            )
        launch.run(self.library, self.program, self.batch, self.tensors)
        for (layer, given), names in self.caches:
            stored: Any = [self.tensors.pop(name) for name in names]
            heads = (
                each.to(self.hidden.dtype).view(*self.size, -1, layer.block.head_size) for each in stored
            )
            given["cache"].update(
                *(each.transpose(1, 2) for each in heads), layer.block.attention.layer_idx, kwargs={}
            )
        return result.to(self.hidden.dtype)

    def _wire(self, number: int, call: Call, layer: lowering.Layer) -> lowering.Wiring:
        given, shape = call.given, call.layer.shape
        terms: dict[str, Hashable] = {}
        if (bias := given.get("position_bias")) is not None:
            heads = layer.attention.output.matrix.inputs // layer.head_size
            self.tensors["bias"] = _expanded(bias, self.size[0], heads, self.size[1], self.size[1])
            terms["score_bias"] = "bias"
        if shape.positions == "disentangled" and call.layer.block.attention.relative_attention:
            terms = {name: (name, number) for name in ("relative_keys", "relative_queries")}
            self.tensors.update(zip(terms.values(), self._relative_tables(call, layer), strict=True))
        cache = None
        if given.get("cache") is not None:
            self.caches.append((call, cache := (("keys", number), ("values", number))))
        return lowering.Wiring(self._sight(call), self._angles(call), tuple(terms.items()), cache)

    def _sight(self, call: Call) -> Hashable:
        if (key := call.sight_key) not in self._numbers:
            self._numbers[key] = len(self._sights)
            self._sights.append(call.sight)
        return "spans", self._numbers[key]

    def _angles(self, call: Call) -> tuple[Hashable, Hashable] | None:
        if (angles := call.angles) is None:
            return None
        number = self._numbers.setdefault(id(angles), len(self._numbers))
        names = ("cosines", number), ("sines", number)
        if names[0] not in self.tensors:
            for name, values in zip(names, call.cosines_and_sines(), strict=True):
                self.tensors[name] = _expanded(values, *self.size, call.layer.block.head_size)
        return names

    def _relative_tables(self, call: Call, layer: lowering.Layer) -> list[Tensor]:
        def project(linear: nn.Linear, x: Tensor) -> Tensor:
            return native_linear.linear(self.library, x, *weight_and_bias(linear), self.precision)

        positions, embeddings = call.given.get("relative_pos"), call.given.get("rel_embeddings")
        if not isinstance(embeddings, Tensor):
            raise Unsupported("there are no relative embeddings")
        if id(positions) not in self._buckets:
            self._buckets[id(positions)] = deberta_positions.buckets_by_distance(positions, self.size[1])
        tables = deberta_positions.tables(
            call.layer.block.attention, embeddings, self._buckets[id(positions)], project
        )
        if any(len(table) != layer.attention.output.matrix.inputs for table in tables):
            raise Unsupported("the sizes of the weights do not fit together")
        return tables


def _described(layers: list[FusedLayer], operands: Operands) -> tuple[lowering.Layer, ...]:
    known, key = layers[0].descriptions, (operands.dtype, operands.format, operands.adds_pairs, *layers)
    if key in known and (memory := known[key][0].memory()):
        operands.alive.append(memory)
        described: tuple[lowering.Layer, ...] = known[key][1]
    else:
        described = tuple([lowering.describe(layer.block, operands) for layer in layers])
        known[key] = (
            Snapshot((each for layer in layers for each in layer.module.modules()), operands),
            described,
        )
    return described


def _expanded(tensor: Any, *size: int) -> Tensor:
    """As float32, with leading axes of 1 repeated."""
    if not (isinstance(tensor, Tensor) and is_plain(tensor)) or tensor.dim() != len(size):
        raise Unsupported("a table of positions is not a plain CPU tensor")
    if tensor.shape[-1] != size[-1] or any(
        own not in (1, full) for own, full in zip(tensor.shape, size, strict=True)
    ):
        raise Unsupported(f"a table of positions has the shape {tuple(tensor.shape)}")
    return tensor.float().expand(size)
