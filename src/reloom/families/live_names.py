"""How the names of a model in memory differ from those that transformers stores: wrappers, and fused experts.

Checkpoints that are saved straight from memory have these names too.
"""

import re

from reloom.errors import ReloomError
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.packing import Pack, Rule
from reloom.model.structure import Structure

_WRAPPER = r"(?:(?<=\.)|^)(?:_orig_mod|_(?:checkpoint_wrapped|fsdp_wrapped|forward|original)_module)\."
_INNER_WRAPPERS = re.compile(_WRAPPER)
_ALL_WRAPPERS = re.compile(rf"^(?:module\.)+|{_WRAPPER}(?:module\.)*")

FUSED_EXPERTS = [
    Rule(
        "mlp.experts.gate_up_proj",
        Pack("moe.experts.{}.gate.weight", "moe.experts.{}.up.weight"),
        stacked=True,
    ),
    Rule("mlp.experts.down_proj", "moe.experts.{}.down.weight", stacked=True),
]


def unwrapped(name: str, outermost: bool = False) -> str:
    """Removes what wrappers put into a name and, with `outermost`, what data parallelism puts before it."""
    if "_orig_mod." not in name and "module." not in name:
        return name
    return (_ALL_WRAPPERS if outermost else _INNER_WRAPPERS).sub("", name)


def unfuse_experts(ledger: Ledger, family: Family, structure: Structure) -> None:
    """Gives the experts of each layer that has them fused the names that the family stores."""
    endings = tuple(rule.name.rpartition("}")[2] for rule in family.live_rules if rule.stacked)
    if not any(name.endswith(endings) for name in ledger.tensors):
        return
    stored = {binding.roles[0]: binding for binding in family.schema.bind(structure, "hf")}
    for fused in family.live_schema.bind(structure, "hf"):
        if fused.rule.stacked and fused.name in ledger:
            shape, own = ledger.tensors[fused.name].shape, stored[fused.roles[0]]
            if (own.name, own.shape) == (fused.name, shape):  # the family stores them fused too
                continue
            if shape != fused.shape:
                raise ReloomError(
                    f"{fused.name} has the shape {list(shape)}, not one of {structure['experts']} experts: "
                    f"the settings imply {list(fused.shape)}."
                )
            roles = fused.unpack(ledger.tensors[fused.name])
            ledger.replace(
                [fused.name], {stored[r].name: stored[r].pack(roles) for r in roles if r in stored}
            )
