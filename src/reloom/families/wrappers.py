"""Training modules and reward models, which hold a model under an attribute and may add a head of their own."""

import re

from reloom.families.live_names import unwrapped
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.roles import OUTPUT, WORDS

# As TRL, DeepSpeed-Chat and OpenRLHF name it.
_VALUE_HEAD = re.compile(r"(v_head|v_head\.summary|value_head|reward_head|score)\.(weight|bias)")


def unwrap(ledger: Ledger, family: Family) -> None:
    """Removes the attribute, such as Lightning's `model.`, unless the holder has other weights than a value head."""
    attribute = _attribute(ledger, family, WORDS)
    # A tied matrix may be stored only as the head.
    if not (attribute := _attribute(ledger, family, OUTPUT) if attribute is None else attribute):
        return
    inner = [name for name in ledger.tensors if name.startswith(attribute)]
    if all(name.startswith(attribute) or _VALUE_HEAD.fullmatch(name) for name in ledger.tensors):
        for name in sorted(inner, key=len):
            ledger.replace([name], {name.removeprefix(attribute): ledger.tensors[name]})


def _attribute(ledger: Ledger, family: Family, role: str) -> str | None:
    """Gives what stands before the name of this matrix, in whichever spelling leaves the least."""
    names = [*family.schema.spellings(role), *family.live_schema.spellings(role)]
    names += [name.removeprefix(family.prefix) for name in names]
    endings = tuple(names)
    matches = [held for held in ledger.tensors if held.endswith(endings)]
    found = (held.removesuffix(name) for held in matches for name in names if held.endswith(name))
    return min((start for start in found if not start or start.endswith(".")), key=len, default=None)


def remove_attribute(ledger: Ledger) -> None:
    """For a model with code of its own, it goes only where the names leave no doubt."""
    attribute = next(iter(ledger.tensors), "").partition(".")[0] + "."
    inner = {name: name.removeprefix(attribute) for name in ledger.tensors}
    has_base = any(name.startswith(("model.", "transformer.")) for name in inner.values())
    is_twice = all(name.startswith("model.model.") for name in inner)
    if (
        has_base
        and all(n.startswith(attribute) for n in inner)
        and ("lm_head.weight" in inner.values() or is_twice)
    ):
        for name in sorted(inner, key=len):
            ledger.replace([name], {inner[name]: ledger.tensors[name]})


def take_picked(ledger: Ledger) -> None:
    """Of several sets of weights in one state dict, such as `model` and `ema`, it leaves the one of `--pick`."""
    if ledger.pick is None:
        return
    name = ledger.picked({name.partition(".")[0] for name in ledger.tensors}, "sets of weights")
    chosen = sorted((stored for stored in ledger.tensors if stored.startswith(f"{name}.")), key=len)
    for stored in ledger.tensors.keys() - chosen:
        ledger.drop(stored, f"not of --pick {name}")
    for stored in chosen:
        ledger.replace(
            [stored], {unwrapped(stored.removeprefix(f"{name}."), outermost=True): ledger.tensors[stored]}
        )


def value_head_as_classifier(ledger: Ledger, family: Family) -> None:
    """A value head fits only if it has no bias, and cannot stand beside an LM head."""
    found = [name for name in ledger.tensors if _VALUE_HEAD.fullmatch(name)]
    has_output = any(name in ledger for name in family.schema.spellings(OUTPUT))
    if family.schema.spellings("sequence_head.weight") != ["score.weight"] or has_output or len(found) != 1:
        return
    if found[0].endswith("weight") and found[0] != "score.weight":
        ledger.replace(found, {"score.weight": ledger.tensors[found[0]]})
        ledger.remarks.note(
            f"{found[0]} becomes the `score` of a sequence classifier, which gives the value of the last token."
        )
