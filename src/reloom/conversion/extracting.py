"""`reloom extract`. The factors are found first, on the conversion's workers, and then written as any adapter is."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from reloom.compare.source_checks import Integrity
from reloom.conversion.convert import Conversion
from reloom.conversion.provenance import made_by
from reloom.conversion.report import Report
from reloom.errors import ReloomError, require_count
from reloom.layouts.peft.writing import unmerged
from reloom.layouts.registry import LAYOUTS
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.source import PathLike
from reloom.opening.bases import recording_base
from reloom.opening.checkpoints import Opening
from reloom.steps.combining.combine import include_remarks
from reloom.steps.extract import Piece, extract
from reloom.storage.location import Location
from reloom.tensor.nearest_low_rank import LowRank
from reloom.workers.threads import Cluster, Demand, Threads, Workers, spread

MAX_RANK = 4096


@dataclass(frozen=True, kw_only=True)
class Extraction(Conversion):
    rank: int
    linear_only: bool

    @classmethod
    def asked(cls, rank: int, linear_only: bool, to: str, **keywords: Any) -> "Extraction":
        plain = Conversion.of(to, **keywords)
        if plain.opening.base is None:
            raise ReloomError("extract needs the model that was fine-tuned, as --base.", code="usage")
        if plain.opening.optimizer:
            raise ReloomError(
                "--optimizer has no meaning for an adapter that no optimizer trained.", code="usage"
            )
        if not plain.target.layout.adapter:
            able = " or ".join(sorted(name for name, layout in LAYOUTS.items() if layout.adapter))
            raise ReloomError(f"extract writes an adapter, so --to takes {able}.", code="usage")
        fields: dict[str, Any] = vars(plain) | {
            "opening": replace(plain.opening, unmerged=None, shares_base=True)
        }
        return cls(**fields, rank=require_count("--rank", rank, MAX_RANK), linear_only=linear_only)

    def write(
        self,
        open_it: Callable[[], Model],
        dst: PathLike | Location,
        cluster: AbstractContextManager[Cluster | None] | None = None,
    ) -> Report:
        with self.cluster() as machines:
            return super().write(lambda: self._adapter(open_it(), machines), dst, nullcontext(machines))

    def _adapter(self, tuned: Model, machines: Cluster | None) -> Model:
        named, digests = self.opening.base, list[bytes]()
        assert named is not None
        base = Opening(download=self.opening.download, is_base=True).model(named)
        step = {"step": "extract", "rank": self.rank} | ({"linear_only": True} if self.linear_only else {})
        source = made_by(step, tuned.source, [tuned.source], base.source)
        workers: Workers = machines or Threads(self.workers, source.files)

        def solve(pieces: Sequence[Piece]) -> Iterator[tuple[Piece, LowRank | float]]:
            done, total = 0, sum(piece.new.nbytes for piece in pieces)
            for piece, result in spread(Piece.solved, pieces, workers, _demand):
                done += piece.new.nbytes
                if self.progress:
                    self.progress("Factorising", done, total)
                if isinstance(result, LowRank):
                    digests.append(hashlib.sha256(result.up.tobytes() + result.down.tobytes()).digest())
                yield piece, result

        remarks, integrity = Remarks(), Integrity(source, workers, self.progress)
        include_remarks(remarks, tuned.remarks, tuned.source.name)
        include_remarks(remarks, base.remarks, base.source.name)
        integrity.before()
        lora, facts = extract(tuned, base, self.rank, self.linear_only, solve, remarks)
        integrity.after([*tuned.weights.values(), *base.weights.values()])
        # Another CPU may find other factors of the same product, and those must not join these.
        solution = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
        source = replace(
            source, is_adapter=True, base=named, solution=solution, steps=[step | facts], checks=()
        )
        adapter = unmerged(recording_base(lora, str(named)), base)
        return replace(adapter, source=source, remarks=remarks, companions=tuned.companions)


def _demand(piece: Piece) -> Demand:
    return Demand(piece.new.nbytes, (24 << 20) + 96 * piece.rank * sum(piece.new.shape))
