"""Tells, by their names alone, tensors that are no whole model's."""

import re
from collections.abc import Iterable

from reloom.errors import ReloomError, some
from reloom.model.ledger import Ledger

_OF_AN_ADAPTER = re.compile(r"\.(?:lora_|base_layer\.|modules_to_save\.|ia3_l\.)")
REFERENCE_FORMAT = (
    "Meta's or Mistral's own format, whose queries and keys are in another order. reloom reads that as "
    "consolidated.NN.pth or consolidated.safetensors beside a params.json. "
    "For one file of another name, give --from consolidated."
)


def require_values(ledger: Ledger) -> None:
    if empty := [
        name for name, t in ledger.tensors.items() if t.shape == (0,) and name.endswith(("weight", "bias"))
    ]:
        raise ReloomError(
            f"{len(empty):,} tensors are empty: {some(empty, 3)}. That is what a state dict holds if it was saved "
            "under ZeRO 3 or FSDP without gathering. Convert the run's own sharded checkpoint, which has the values.",
            code="damaged",
        )


def adapter_names(names: Iterable[str]) -> list[str]:
    return list(filter(_OF_AN_ADAPTER.search, names))


def refuse_adapters(ledger: Ledger) -> None:
    if marked := adapter_names(ledger.tensors):
        raise ReloomError(
            f"The checkpoint holds an unmerged PEFT adapter: {some(marked, 2)}. Merge it first."
        )


def has_reference_names(ledger: Ledger) -> bool:
    return "tok_embeddings.weight" in ledger and "layers.0.attention.wq.weight" in ledger


def reference_refusal() -> ReloomError:
    return ReloomError(f"The tensors have the names of {REFERENCE_FORMAT}", code="not_a_checkpoint")
