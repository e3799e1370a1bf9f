"""Training modules and reward models, which hold a model under an attribute and may add a head of their own."""

import re

from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.roles import OUTPUT, WORDS

# As TRL, DeepSpeed-Chat and OpenRLHF name it.
_VALUE_HEAD = re.compile(r"(v_head|v_head\.summary|value_head|reward_head|score)\.(weight|bias)")


def unwrap(ledger: Ledger, family: Family) -> None:
    """Removes the attribute, such as Lightning's `model.`, unless the holder has other weights than a value head."""
    words = family.schema.spellings(WORDS)[0]
    bare = words.removeprefix(family.prefix)
    held = [name for name in ledger.tensors if name.endswith(f".{bare}")]
    if len(held) != 1 or words in ledger or bare in ledger:
        return
    attribute = held[0].removesuffix(words if held[0].endswith(f".{words}") else bare)
    inner = [name for name in ledger.tensors if name.startswith(attribute)]
    if all(name.startswith(attribute) or _VALUE_HEAD.fullmatch(name) for name in ledger.tensors):
        for name in sorted(inner, key=len):
            ledger.replace([name], {name.removeprefix(attribute): ledger.tensors[name]})


def value_head_as_classifier(ledger: Ledger, family: Family) -> None:
    """Where one fits: it has no bias, and cannot stand beside an LM head."""
    found = [name for name in ledger.tensors if _VALUE_HEAD.fullmatch(name)]
    has_output = any(name in ledger for name in family.schema.spellings(OUTPUT))
    if family.schema.spellings("sequence_head.weight") != ["score.weight"] or has_output or len(found) != 1:
        return
    if found[0].endswith("weight") and found[0] != "score.weight":
        ledger.replace(found, {"score.weight": ledger.tensors[found[0]]})
        ledger.remarks.note(
            f"{found[0]} becomes the `score` of a sequence classifier, which gives the value of the last token."
        )
