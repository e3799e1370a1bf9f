"""A low-rank update of one matrix, and of a matrix that packs the rows of several. No value is changed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reloom.errors import ReloomError, some
from reloom.model.remarks import Remarks
from reloom.tensor.checks import same_bits
from reloom.tensor.computed import affine, cast
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, Zeros, concat
from reloom.tensor.weaving import unweave, weave


@dataclass(frozen=True)
class Factors:
    """`scale * up @ down`, for a matrix [out, in]."""

    down: Tensor
    up: Tensor
    scale: float
    origins: tuple[str, ...]
    magnitudes: Tensor | None = None  # DoRA's, one for each output

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def padded(self, rank: int) -> "Factors":
        return replace(self, down=self.down.pad_rows(rank), up=among_zeros(self.up, 0, rank))

    def zeros(self, outputs: int, inputs: int) -> "Factors":
        """They have the same rank, scale and dtypes, for a matrix that is to stay as it is."""
        down, up = Zeros((self.rank, inputs), self.down.dtype), Zeros((outputs, self.rank), self.up.dtype)
        return Factors(down, up, self.scale, ())

    def split(self, rows: Sequence[int], turns: int) -> list["Factors"]:
        """Gives one for each part of a packed matrix. They share `down`."""
        ups = unweave(self.up, rows, turns)
        lengths = unweave(self.magnitudes, rows, turns) if self.magnitudes else [None] * len(ups)
        return [replace(self, up=up, magnitudes=own) for up, own in zip(ups, lengths, strict=True)]


def alpha_for(scale: float, rank: int) -> float:
    alpha = float(f"{scale * rank:.14g}")
    return int(alpha) if alpha.is_integer() else alpha


def of_one_scale(named: Mapping[str, Factors], remarks: Remarks) -> Mapping[str, Factors]:
    scales = Counter(factors.scale for factors in named.values())
    dtypes = {tensor.dtype for factors in named.values() for tensor in (factors.down, factors.up)}
    if len(scales) == len(dtypes) == 1:
        return named
    [(usual, _)] = scales.most_common(1)
    remarks.change("the factors brought to one scale and one dtype, in float32")
    return {
        name: replace(
            factors,
            down=cast(factors.down, FLOAT32, name),
            up=affine(factors.up, name, factors.scale / usual, dtype=FLOAT32),
            scale=usual,
        )
        for name, factors in named.items()
    }


def fused(parts: Sequence[Factors | None], rows: Sequence[int], turns: int) -> Factors:
    """Undoes `split`. Parts with `down`s of their own each get their own columns of a wider `up`."""
    given = [part for part in parts if part]
    origins = tuple(dict.fromkeys(name for part in given for name in part.origins))
    lengths = [part.magnitudes for part in given if part.magnitudes]
    kinds = {(part.scale, part.down.dtype, part.up.dtype) for part in given}
    if len(kinds) > 1 or 0 < len(lengths) < len(parts):
        raise ReloomError(f"{some(origins)} adapt one matrix, but differ in scale, dtype or method.")
    downs: list[Tensor] = []
    firsts = {}
    for part in given:
        same = next(
            (n for n, down in enumerate(downs) if down is part.down or same_bits(down, part.down)), None
        )
        firsts[id(part)] = sum(down.shape[0] for down in downs[:same])
        downs += [part.down] if same is None else []
    rank = sum(down.shape[0] for down in downs)
    ups = [
        among_zeros(part.up, firsts[id(part)], rank) if part else Zeros((count, rank), given[0].up.dtype)
        for part, count in zip(parts, rows, strict=True)
    ]
    return Factors(
        concat(downs), weave(ups, turns), given[0].scale, origins, weave(lengths, turns) if lengths else None
    )


def among_zeros(matrix: Tensor, first: int, columns: int) -> Tensor:
    before, after = (
        Zeros((matrix.shape[0], n), matrix.dtype) for n in (first, columns - first - matrix.shape[1])
    )
    return concat([part for part in (before, matrix, after) if part.size], axis=1)
