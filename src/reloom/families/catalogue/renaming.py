"""How `from_pretrained` turns a stored name into the one that the model has in memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_LAYER_PAIRS = re.compile(r"layers\.(\d{1,9})\.(mixer|attn_alpha|mlp_alpha)(?=\.|$)")


@dataclass(frozen=True, eq=False)
class Renaming:
    kind: str  # the name of transformers' class
    pattern: str  # It has a group, from `g0` on, for each stored name.
    targets: Sequence[str]
    offset: int
    operations: Sequence[Any]  # With any, the values are rearranged too.
    starts: Sequence[str]  # It applies to what follows the first of these that the name begins with.

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern)

    def applied(self, name: str, active: set["Renaming"]) -> tuple[str, int] | None:
        """Gives the new name, and which pattern matched. `active` has the groups whose first name was met."""
        if self.kind == "LayerPairCollapse":
            return _LAYER_PAIRS.sub(_collapsed, name, 1), 0
        start = next((start for start in self.starts if name.startswith(start)), None)
        if start is None or not (match := self._compiled.search(rest := name[len(start) :])):
            return None
        group = next(group for group, text in match.groupdict().items() if text is not None)
        source, first, target = int(group[1:]), self._compiled.groupindex[group], self.targets[0]
        if self.kind == "GroupWeightRename":
            if source and self not in active:
                return None
            active.add(self)
            target = self.targets[source]

        def captured(reference: re.Match[str]) -> str:
            text = match[first + int(reference[1])] or ""
            return str(int(text) + self.offset) if self.offset else text

        return start + rest.replace(match[0], re.sub(r"\\(\d)", captured, target), 1), source


def _collapsed(match: re.Match[str]) -> str:
    layer, half = divmod(int(match[1]), 2)
    names = {"attn_alpha": "lambda_1", "mlp_alpha": "lambda_2", "mixer": ("self_attn", "mlp")[half]}
    return f"layers.{layer}.{names[match[2]]}"
