"""What one set of factors makes of one tensor of the base."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import prod

from reloom.errors import ReloomError
from reloom.layouts.peft.factors import Factors
from reloom.model.lora import AdapterConfig, Update
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Rounded, cast
from reloom.tensor.dtypes import FLOAT32, FLOATS
from reloom.tensor.lazy import Tensor, stack
from reloom.tensor.low_rank import Merged, Sum
from reloom.tensor.weaving import unweave

_TURNS_EXPERTS_SINCE = (0, 19)  # before this version, peft took every stack of experts for [experts, in, out]


@dataclass(frozen=True)
class Merger:
    config: AdapterConfig
    transposed: Collection[str] | None  # the base's matrices that are [in, out], if reloom knows the model

    def weight(self, update: Update, key: str, name: str, base: Tensor) -> Tensor:
        if len(base.shape) > 2 and key == update.module:
            flat = _as_linear(update, name, base, self.config.rank(key))
            return self.weight(flat, key, name, base.reshape((base.shape[0], prod(base.shape[1:])))).reshape(
                base.shape
            )
        matrices, turned = self.factors(update, key, name, base)
        if len(base.shape) == 2:
            return _merged(base, matrices[0], name, turned)
        return stack([_merged(*pair, name, turned) for pair in zip(base.unstack(), matrices, strict=True)])

    def factors(self, update: Update, key: str, name: str, base: Tensor) -> tuple[list[Factors], bool]:
        """Gives those of the matrix or of each expert, and tells whether the base stores them [in, out].

        `key` is what the config's patterns are matched with, and `name` is the base's own.
        """
        if base.dtype not in FLOATS or len(base.shape) not in (2, 3):
            raise ReloomError(
                f"The adapter changes {name}, which is {base.dtype.name} {list(base.shape)}. reloom merges into "
                "floating-point matrices and stacks of experts only."
            )
        rank, scale = self.config.rank(key), self.config.scale(key)
        if len(base.shape) == 3 and key != update.module:
            return self._experts(update, name, base, rank, scale)
        a, b = ("embedding_A", "embedding_B") if "embedding_A" in update.parts else ("A", "B")
        turned = a != "A" or self._is_conv1d(name)
        outputs, inputs = base.shape[1::-1] if turned else base.shape[:2]
        shapes = {a: (rank, inputs), b: (outputs, rank), "magnitude_vector": (outputs,)}
        if len(base.shape) == 3:
            raise ReloomError(f"The adapter changes the convolution {name}, which only a peft adapter can.")
        _require_shapes(update, shapes, name, base, rank)
        lengths, origins = update.parts.get("magnitude_vector"), tuple(update.names.values())
        return [Factors(update.parts[a], update.parts[b], scale, origins, lengths)], turned

    def bias(self, update: Update, name: str, base: Tensor) -> Tensor:
        _require_shapes(update, {"B.bias": base.shape}, name, base, self.config.rank(update.module))
        return Sum(
            base.shape, base.dtype, base, update.parts["B.bias"], self.config.scale(update.module), name
        )

    def _is_conv1d(self, name: str) -> bool:
        """peft records `fan_in_fan_out` for the last module that it wrapped, so the model is the better witness."""
        if self.transposed is not None:
            return name in self.transposed
        return self.config.has("fan_in_fan_out") and not name.endswith("lm_head.weight")

    def _experts(
        self, update: Update, name: str, base: Tensor, rank: int, scale: float
    ) -> tuple[list[Factors], bool]:
        experts, rows, columns = base.shape
        if "A" not in update.parts or len(update.parts) > 2:
            raise ReloomError(f"{name} is a stack of experts, which takes a plain LoRA only.")
        a, b = update.parts["A"], update.parts["B"]
        if rows == columns:
            turned = name in (self.transposed or ()) or self.config.version < _TURNS_EXPERTS_SINCE
        else:
            turned = a.shape[1:] == (rows,)
        outputs, inputs = (columns, rows) if turned else (rows, columns)
        _require_shapes(
            update, {"A": (experts * rank, inputs), "B": (outputs, rank * experts)}, name, base, rank
        )
        # An expert has neighbouring rows of A, but the experts take turns in the columns of B.
        pairs = zip(a.chunk(experts), unweave(b.transpose(), [rank] * experts, rank), strict=True)
        origins = tuple(update.names.values())
        return [Factors(down, up.transpose(), scale, origins) for down, up in pairs], turned


def _as_linear(update: Update, name: str, kernels: Tensor, rank: int) -> Update:
    """A convolution's A has its kernel size and its B a kernel of one, so the update is a product of matrices."""
    outputs, ones = kernels.shape[0], (1,) * (len(kernels.shape) - 2)
    shapes = {
        "A": (rank, *kernels.shape[1:]),
        "B": (outputs, rank, *ones),
        "magnitude_vector": (1, outputs, *ones),
    }
    _require_shapes(update, shapes, name, kernels, rank)
    flat = {"A": (rank, prod(kernels.shape[1:])), "B": (outputs, rank), "magnitude_vector": (outputs,)}
    return replace(
        update, parts={part: t.reshape(flat.get(part, t.shape)) for part, t in update.parts.items()}
    )


def _merged(base: Tensor, factors: Factors, name: str, turned: bool) -> Tensor:
    exact = cast(base, FLOAT32, name) if _is_rounded(base) else base
    left, right = (factors.down.transpose(), factors.up.transpose()) if turned else (factors.up, factors.down)
    return Merged(base.shape, base.dtype, exact, left, right, factors.scale, name, factors.magnitudes, turned)


def _is_rounded(tensor: Tensor) -> bool:
    """A quantised base is rounded so, on its way to its own dtype."""
    return isinstance(tensor, Rounded) or any(map(_is_rounded, tensor.inputs()))


def _require_shapes(update: Update, shapes: dict[str, Shape], name: str, base: Tensor, rank: int) -> None:
    for part, shape in shapes.items():
        if part in update.parts and update.parts[part].shape != shape:
            raise ReloomError(
                f"The adapter does not fit its base: {update.names[part]} is {list(update.parts[part].shape)}, but "
                f"{name} is {list(base.shape)}, which at rank {rank} needs {list(shape)}."
            )
