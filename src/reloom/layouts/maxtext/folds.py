"""The scales that MaxText keeps in its weights and transformers in its code, and how a weight is turned either way."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from reloom.layouts.maxtext import rope
from reloom.layouts.maxtext.flags import Flags
from reloom.layouts.optimizers.grouping import patterns
from reloom.model.remarks import Remarks
from reloom.model.roles import WORDS
from reloom.model.structure import Structure
from reloom.tensor.computed import affine, before_rescaling, rescaled
from reloom.tensor.dtypes import FLOAT32, DType
from reloom.tensor.lazy import Tensor

# A gradient is divided by the factor that its weight is multiplied by.
POWERS = {"exp_avg": -1, "exp_avg_sq": -2, "momentum_buffer": -1}

_SCALE_THEIR_SCORES = ("qwen2", "qwen3", "qwen3_moe", "gemma3", "gpt_oss", "deepseek")


@dataclass(frozen=True)
class Folds:
    structure: Structure
    flags: Flags

    @cached_property
    def factors(self) -> Mapping[str, float]:
        """A role's weight is the stored one times its factor. Those of one are left out."""
        structure, flags, hidden = self.structure, self.flags, self.structure["hidden_size"]
        own = structure["head_size"] if flags["decoder_block"] in _SCALE_THEIR_SCORES else 1
        if flags["model_name"] == "gemma3-27b":
            own = hidden // structure["heads"]
        query = math.sqrt((structure["attention_scale_size"] or structure["head_size"]) / own)
        words = hidden**-0.5 if structure["scaled_embedding"] else 1.0
        logits = hidden**-0.5 if flags["normalize_embedding_logits"] else 1.0
        endings = {WORDS: words, "final_norm.weight": logits / words if structure.tied else 1.0}
        # A norm would undo a factor that came before it.
        scaled = ("query_norm.weight",) if structure["qk_norm"] else ("query.weight", "query.bias")
        endings |= {f"attention.{ending}": query for ending in scaled}
        changed = {ending: factor for ending, factor in endings.items() if factor != 1}
        slots = structure.slots if changed else {}
        return {role: factor for role in slots for ending, factor in changed.items() if role.endswith(ending)}

    def _described(self) -> str:
        by_factor: dict[float, list[str]] = {}
        for role, factor in self.factors.items():
            by_factor.setdefault(factor, []).append(role)
        return "; ".join(
            f"{' and '.join(patterns(roles, self.structure.slots))} by {factor:.4g}"
            for factor, roles in by_factor.items()
        )

    def record(self, verb: str, usual: DType, remarks: Remarks) -> None:
        if self.factors:
            remarks.change(f"MaxText's scales {verb} {self._described()}")
        if self.structure.tied and usual.itemsize > 2:
            remarks.note(
                "MaxText rounds a tied embedding to bfloat16 for the logits, even when it computes in float32."
            )

    def stored(self, role: str, tensor: Tensor, power: int = 1) -> Tensor:
        """Sixteen bits would round the product, so it is kept in float32 unless it is exact."""
        if factor := self.factors.get(role):
            is_exact = math.frexp(factor)[0] == 0.5 and tensor.dtype.name != "float16"
            dtype = tensor.dtype if is_exact or tensor.dtype.itemsize >= 4 else FLOAT32
            tensor = before_rescaling(tensor, factor**power) or affine(
                tensor, role, scale=factor**-power, dtype=dtype
            )
        return rope.reordered(role, tensor, self.structure, self.flags, into_pairs=True)

    def unfolded(self, role: str, tensor: Tensor, usual: DType, power: int = 1) -> Tensor:
        """A matrix takes the `usual` dtype of the model. A norm may yet lose its offset, and so is kept wide."""
        if factor := self.factors.get(role):
            is_wide = self.structure.slots[role].is_norm_scale and usual.itemsize < 4
            tensor = rescaled(tensor, role, factor**power, FLOAT32 if is_wide else usual)
        return rope.reordered(role, tensor, self.structure, self.flags, into_pairs=False)


def usual_dtype(weights: Mapping[str, Tensor]) -> DType:
    """Gives that of a matrix into which nothing is ever folded."""
    return weights["layers.0.attention.output.weight"].dtype
