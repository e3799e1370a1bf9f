"""A table whose rows are chosen from another, each as one row or as the mean of several."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise, takewhile

import numpy as np

from reloom.storage.coalescing import GAP_WORTH_A_REQUEST
from reloom.tensor.boxes import Shape, cover
from reloom.tensor.combined import STEP
from reloom.tensor.computed import round_into
from reloom.tensor.dtypes import FLOAT64, FLOATS, Array, bits
from reloom.tensor.lazy import Tensor, concat
from reloom.tensor.memo import Memo


@dataclass(frozen=True, eq=False)
class Choice:
    """Says which old rows each new row is made from. A row with none is the mean of the first `known` old rows."""

    kept: int  # So many rows at the start stay as they are, and the arrays are for the rest.
    edges: Array
    rows: Array
    known: int

    @classmethod
    def of(cls, pieces: Sequence[Sequence[int]], known: int) -> "Choice":
        kept = sum(1 for _ in takewhile(lambda pair: list(pair[1]) == [pair[0]], enumerate(pieces)))
        edges = np.cumsum([0, *map(len, pieces[kept:])])
        return cls(kept, edges, np.fromiter(chain.from_iterable(pieces[kept:]), np.int32), known)

    def applied(self, table: Tensor, name: str) -> Tensor:
        parts = [table.narrow(0, 0, self.kept)] if self.kept else []
        if count := len(self.edges) - 1:
            matrix = table.reshape((table.shape[0], table.size // table.shape[0]))
            mean = Memo(partial(_mean_row, matrix.narrow(0, 0, self.known)))
            rest = Gathered((count, matrix.shape[1]), table.dtype, matrix, self, mean, name)
            parts.append(rest.reshape((count, *table.shape[1:])))
        return concat(parts)


@dataclass(frozen=True, slots=True)
class Gathered(Tensor):
    table: Tensor
    choice: Choice = field(repr=False)
    mean: Memo[Array]
    name: str
    starts: Shape = (0, 0)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, starts=(self.starts[0] + starts[0], self.starts[1] + starts[1]))

    def inputs(self) -> list[Tensor]:
        edges = self.choice.edges[self.starts[0] :][: self.shape[0] + 1]
        if (edges[1:] == edges[:-1]).any():
            return [self.table]
        return [run for _, run in self._runs(np.unique(self.choice.rows[edges[0] : edges[-1]]))]

    def _runs(self, wanted: Array) -> list[tuple[Array, Tensor]]:
        """Rows that lie near each other are read together. Gives their places in each such run, and the run."""
        columns = self.shape[1]
        gap = max(1, GAP_WORTH_A_REQUEST // (self.table.shape[1] * self.dtype.itemsize))
        breaks = (np.diff(wanted) > gap) | (np.diff(wanted // max(1, STEP // columns)) > 0)
        groups = np.split(wanted, np.flatnonzero(breaks) + 1) if len(wanted) else []
        return [
            (
                rows - rows[0],
                self.table.window((int(rows[0]), self.starts[1]), (int(np.ptp(rows)) + 1, columns)),
            )
            for rows in groups
        ]

    def fill(self, out: Array) -> None:
        step = max(1, STEP // self.shape[1])
        for top in range(0, len(out), step):
            self._fill_band(out[top : top + step], self.starts[0] + top)

    def _fill_band(self, out: Array, first: int) -> None:
        edges = self.choice.edges[first : first + len(out) + 1]
        wanted, places = np.unique(self.choice.rows[edges[0] : edges[-1]], return_inverse=True)
        values = np.concatenate([out[:0], *(run.read()[rows] for rows, run in self._runs(wanted))])
        edges, counts = edges - edges[0], np.diff(edges)
        # A table of whole numbers, such as each token's experts, has no mean. It takes the first piece's row.
        is_copy = counts == 1 if self.dtype in FLOATS else counts > 0
        bits(out)[is_copy] = bits(values)[places[edges[:-1][is_copy]]]
        for row, (start, stop) in enumerate(pairwise(edges)):
            if is_copy[row]:
                continue
            if start == stop:
                mean = self.mean()[self.starts[1] :][: self.shape[1]]
            else:  # A running sum has one order, whatever the window.
                mean = np.cumsum(values[places[start:stop]].astype(FLOAT64), axis=0)[-1] / (stop - start)
            if self.dtype in FLOATS:
                round_into(out[row], mean, self.name)
            else:
                out[row] = mean


def _mean_row(table: Tensor) -> Array:
    if table.dtype not in FLOATS:
        return table.narrow(0, 0, 1).read().reshape(-1)
    total = np.zeros(table.shape[1])
    for box in cover(table.shape, 0, table.size, max(STEP, table.shape[1])):
        total += table.window(*box).read().astype(FLOAT64).sum(axis=0)
    return total / table.shape[0]
