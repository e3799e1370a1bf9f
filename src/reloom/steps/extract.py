"""`reloom extract`: the LoRA that is nearest to a full fine-tune."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any, NamedTuple, TypeAlias

from reloom.errors import ReloomError, some
from reloom.layouts.peft.by_role import adapter_of
from reloom.layouts.peft.factors import Factors
from reloom.model.lora import AdapterConfig, Lora
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, WORDS
from reloom.steps.combining.agreement import judge_settings, require_same_tensors
from reloom.steps.combining.combine import alike
from reloom.storage.local import keeping_files_open
from reloom.tensor.combined import require_finite, unrounded
from reloom.tensor.lazy import Tensor
from reloom.tensor.nearest_low_rank import LowRank, nearest_low_rank, squared_distance
from reloom.tensor.stored import from_array
from reloom.tensor.weaving import weave

# peft adapts a matrix by its module's class. These names are tables, or modules that peft leaves alone.
_NO_LINEAR = re.compile(
    r".*(embed(?!.*proj)|\bwte|\bwpe|^shared|relative_attention_bias|conv1d|mixer\.out_proj).*"
)
_HEADS = ("lm_head.output", "sequence_head", "token_head", "span_head", "next_sentence")
_TASKS = {"sequence_head": "SEQ_CLS", "token_head": "TOKEN_CLS", "span_head": "QUESTION_ANS"}


@dataclass(frozen=True)
class Piece:
    """A matrix as peft sees it, or with no `rank` any other tensor."""

    roles: Sequence[str]
    new: Tensor
    old: Tensor
    rank: int = 0
    turns: int = 1

    def solved(self) -> LowRank | float:
        """Gives the factors, or else only the squared length of the change."""
        with keeping_files_open():
            total = squared_distance(self.new, self.old)
            if not isfinite(total):
                require_finite(self.roles[0], ("the fine-tune", "the base"), (self.new, self.old))
            return nearest_low_rank(self.new, self.old, self.rank, total) if self.rank and total else total


Solve: TypeAlias = Callable[[Sequence[Piece]], Iterable[tuple[Piece, LowRank | float]]]


class Extracted(NamedTuple):
    lora: Lora
    facts: dict[str, Any]


def extract(
    tuned: Model, base: Model, rank: int, linear_only: bool, solve: Solve, remarks: Remarks
) -> Extracted:
    if not (base.family and base.structure):
        raise ReloomError(f"extract needs to know which tensors are linear layers, but {base.obstacle}")
    base, tuned = alike([base, tuned])
    labels = "The fine-tune", "its base"
    require_same_tensors(tuned, base, labels)
    judge_settings(tuned, base, labels, "the base", remarks)
    assert base.family and base.structure
    bindings = base.family.live_schema.bind(base.structure, "hf")
    pieces = [piece for binding in bindings for piece in _pieces(binding, tuned, base, rank)]
    results = {piece.roles[0]: result for piece, result in solve([p for p in pieces if p.new != p.old])}
    factors, whole, held, of_linears, of_others = (
        dict[str, Factors](),
        dict[str, tuple[str, Tensor]](),
        0.0,
        0.0,
        0.0,
    )
    for piece in pieces:
        if isinstance(result := results.get(piece.roles[0], 0.0), LowRank):
            origins = tuple(name for role in piece.roles for name in tuned.origins[role])
            joined = Factors(from_array(result.down), from_array(result.up), 1.0, origins)
            rows = [base.weights[role].shape[0] for role in piece.roles]
            factors |= zip(piece.roles, joined.split(rows, piece.turns), strict=True)
            held, of_linears = held + result.held, of_linears + result.total
        elif result:
            whole |= {role: (tuned.origins[role][0], tuned.weights[role]) for role in piece.roles}
            of_others += result
    if not factors:
        others = f" It differs only in {some(whole, 3)}." if whole else ""
        raise ReloomError(
            f"The fine-tune has its base's linear layers, so there is no LoRA to extract.{others}"
        )
    if linear_only:
        remarks.dropped |= {stored: "--linear-only" for stored, _ in whole.values()}
    share = (held + (0 if linear_only else of_others)) / (of_linears + of_others)
    remarks.change(
        f"a LoRA of rank {rank:,} holds {share:.1%} of the change, and {held / of_linears:.1%} of that in linear layers"
        + (f"; {len(whole):,} other tensors are kept whole" if whole and not linear_only else "")
    )
    lora = adapter_of(factors, {} if linear_only else whole, base, {"task_type": _task_of(base)})
    facts = {"rank": rank, "held": round(share, 6), "held_in_linears": round(held / of_linears, 6)}
    return Extracted(_listing_copies(lora, bindings, base), facts)


def _pieces(binding: Binding, tuned: Model, base: Model, rank: int) -> list[Piece]:
    roles, each = binding.used_roles, len(binding.slots)
    is_linear = binding.rule.stacked or (
        binding.name.endswith(".weight") and not _NO_LINEAR.fullmatch(binding.name)
    )
    is_linear &= len(binding.slots[0].shape) == 2 and not (
        binding.rule.swapped or binding.roles[0].startswith(_HEADS)
    )
    if not (is_linear and len(roles) == len(binding.roles)):
        return [Piece([role], unrounded(tuned.weights[role], role), base.weights[role]) for role in roles]

    def matrix(model: Model, own: Sequence[str]) -> Tensor:
        parts = [model.weights[role] for role in own]
        return weave([unrounded(part, own[0]) for part in parts] if model is tuned else parts, binding.turns)

    groups = (roles[first : first + each] for first in range(0, len(roles), each))
    return [Piece(own, matrix(tuned, own), matrix(base, own), rank, binding.turns) for own in groups]


def _task_of(model: Model) -> str | None:
    structure = model.described("peft")
    if "lm_head" in structure.parts:
        return {"decoder": "CAUSAL_LM", "encoder-decoder": "SEQ_2_SEQ_LM"}.get(structure.kind)
    return next((task for part, task in _TASKS.items() if part in structure.parts), None)


def _listing_copies(lora: Lora, bindings: Sequence[Binding], base: Model) -> Lora:
    """peft keeps a copy of each module that it is told of. It loads any other tensor into the base itself."""
    members: dict[str, list[Binding]] = {}
    for binding in bindings:
        for depth in range(1, binding.name.count(".") + 1):
            members.setdefault(binding.name.rsplit(".", depth)[0], []).append(binding)
    is_tied = base.described("peft").tied or base.described("peft").kind == "encoder-decoder"

    def is_copied(module: str) -> bool:
        return all(
            each.name in lora.whole
            and each.name in (f"{module}.weight", f"{module}.bias")
            and not (is_tied and each.roles[0] in (WORDS, OUTPUT))  # A copy would leave its twin behind.
            for each in members.get(module, ())
        )

    modules = [
        module for module in dict.fromkeys(n.rpartition(".")[0] for n in lora.whole) if is_copied(module)
    ]
    return replace(lora, config=AdapterConfig({**lora.config.keys, "modules_to_save": modules or None}))
