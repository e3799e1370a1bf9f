"""Builds a list of steps for the kernels. All sizes are checked here, because the C code trusts them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from reloom.kernels.operands import Linear, Matrix, Norm
from reloom.native import abi
from reloom.native.library import Unsupported

_UNUSED = dict.fromkeys(("times", "plus", "score_bias", "relative_keys", "relative_queries"), abi.ABSENT)


class Features(NamedTuple):
    """Names a run of features in the workspace, for every token."""

    first: int
    width: int

    def part(self, offset: int, width: int) -> "Features":
        _require(offset + width <= self.width)
        return Features(self.first + offset, width)


class Program:
    """Steps that read and write `Features`. Tensors are named here, and given to `launch.run` by those names."""

    def __init__(self) -> None:
        self.features = self.head_size = 0
        self.tensors: dict[Hashable, int] = {}
        self._steps: list[abi.Step] = []
        self._outliers: tuple[int, ...] = ()  # The last converted input has these.
        self._spaces: dict[Hashable, Features] = {}

    def space(self, name: Hashable, width: int) -> Features:
        """The same name and width give the same features, so layers use one workspace in turn."""
        if (name, width) not in self._spaces:
            self._spaces[name, width] = Features(self.features, width)
            self.features += width
        return self._spaces[name, width]

    def load(self, tensor: Hashable, width: int, into: str | None = None) -> Features:
        """Loads from `[batch, length, width]`, the first time that it is named."""
        target = self.space(into or tensor, width)
        if tensor not in self.tensors:
            self._add(abi.LOAD, target=target.first, width=width, argument=self._number(tensor))
        return target

    def embed(self, table: Matrix, ids: Hashable, target: Features, adds: bool) -> None:
        """Looks up the int64 `ids`, of `[batch, length]`. The kernels check that each is in the table."""
        _require(table.inputs == target.width and table.format != abi.INT8 and not table.transposed)
        self._add(
            abi.EMBED,
            target=target.first,
            plus=_first(target if adds else None),
            width=table.inputs,
            outputs=table.outputs,
            halved=table.format == abi.BFLOAT16,
            weight=table.address,
            argument=self._number(ids),
        )

    def store(self, source: Features, tensor: Hashable) -> None:
        self._add(abi.STORE, source=source.first, width=source.width, argument=self._number(tensor))

    def norm(self, norm: Norm, source: Features, target: Features, plus: Features | None = None) -> Features:
        """Takes the norm of each run of `norm.width` features. Either operand may be the target."""
        _require(source.width % norm.width == 0 and source.width == target.width == (plus or target).width)
        places = {"source": source.first, "target": target.first, "plus": _first(plus)}
        self._add(abi.NORM, heads=source.width // norm.width, **places, **norm._asdict())
        return target

    def rotate(self, heads: Features, cosines: Features, sines: Features, adjacent: bool) -> None:
        size = cosines.width
        _require(size == sines.width and size % 2 == 0 and heads.width % size == 0)
        places = {"target": heads.first, "times": cosines.first, "plus": sines.first}
        self._add(abi.ROTATE, width=size, heads=heads.width // size, adjacent=adjacent, **places)

    def input_for(self, linear: Linear, source: Features) -> Features:
        """Gives `source` in the format of this linear's weight, until the next call of this."""
        format, width = linear.matrix.format, source.width
        if format == abi.FLOAT32:
            return source
        ranges = 2 * -(-width // abi.INT8_BLOCK) if format == abi.INT8 else 0
        self._outliers = outliers = linear.matrix.outliers
        target = self.space("converted", -(-width >> format) + ranges + len(outliers))
        places = {"source": source.first, "target": target.first}
        self._add(
            abi.CONVERT, width=width, format=format, outliers=outliers, outlier_count=len(outliers), **places
        )
        return Features(target.first, width)

    def product(
        self,
        linear: Linear,
        source: Features,
        target: Features,
        activation: str | None = None,
        gain: int = 0,
        times: Features | None = None,
        plus: Features | None = None,
    ) -> Features:
        """Computes `activation(linear(source)) * gain * times + plus`.

        The source is from `input_for`, and no operand is the target.
        """
        matrix = linear.matrix
        _require(source.width == matrix.inputs and target not in (source, times, plus))
        _require(matrix.format != abi.INT8 or matrix.outliers == self._outliers)
        _require(all(each.width == matrix.outputs for each in (target, times, plus) if each))
        self._add(
            abi.TRANSPOSED_PRODUCT if matrix.transposed else abi.PRODUCT,
            source=source.first,
            target=target.first,
            width=matrix.inputs,
            outputs=matrix.outputs,
            format=matrix.format,
            activation=abi.ACTIVATIONS.index(activation),
            times=_first(times),
            plus=_first(plus),
            halved=linear.halved,
            weight=matrix.address,
            bias=linear.bias,
            gain=gain,
            block_scales=matrix.block_scales,
            block_sums=matrix.block_sums,
            outlier_count=len(matrix.outliers),
            outlier_weights=matrix.outlier_weights,
        )
        return target

    def attend(
        self,
        source: Features,
        target: Features,
        head_size: int,
        scale: float,
        format: int,
        spans: Hashable,
        **terms: Hashable,
    ) -> Features:
        """Attends from queries, keys and values side by side. `terms` names the tensors that add to the scores."""
        heads, key_heads = target.width // head_size, (source.width - target.width) // (2 * head_size)
        _require(scale > 0 and key_heads > 0 and heads % key_heads == 0 and heads * head_size == target.width)
        _require((heads + 2 * key_heads) * head_size == source.width)
        self.head_size = max(self.head_size, head_size)
        tensors = {field: self._number(name) for field, name in {"argument": spans, **terms}.items()}
        sizes = {"width": head_size, "heads": heads, "key_heads": key_heads, "format": format}
        self._add(abi.ATTEND, source=source.first, target=target.first, scale=scale, **sizes, **tensors)
        return target

    def finished(self) -> "Program":
        self.steps = (abi.Step * len(self._steps))(*self._steps)
        self.features |= 1  # so that strips fall into different sets of the cache
        return self

    def _number(self, tensor: Hashable) -> int:
        return self.tensors.setdefault(tensor, len(self.tensors))

    def _add(self, kind: int, **fields: Any) -> None:
        self._steps.append(abi.Step(kind=kind, **_UNUSED | fields))


def _first(features: Features | None) -> int:
    return abi.ABSENT if features is None else features.first


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported("the sizes of the weights do not fit together")
