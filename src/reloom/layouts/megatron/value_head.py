"""A critic or reward model, whose `output_layer` gives a few values in place of the logits."""

from dataclasses import replace

from reloom.layouts.megatron.placement.names import OUTPUT_LAYER, WORD_EMBEDDINGS
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.structure import Structure
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor

_ROLE = "sequence_head.weight"


def take_value_head(ledger: Ledger, structure: Structure, shards: int) -> Tensor | None:
    head, words = ledger.tensors.get(OUTPUT_LAYER), ledger.tensors[WORD_EMBEDDINGS]
    if structure.kind != "decoder" or head is None or head.shape[1:] != words.shape[1:]:
        return None
    if not 0 < head.shape[0] < min(structure["vocab_size"], words.shape[0]) // 2:
        return None
    first, *others = ledger.take(OUTPUT_LAYER).chunk(shards)
    # verl, slime and ms-swift keep all of it on every rank.
    return first if all(same_bits(first, other) for other in others) else head


def with_value_head(model: Model, head: Tensor, ledger: Ledger) -> Model:
    ledger.remarks.note(
        f"{OUTPUT_LAYER} has the shape {list(head.shape)}, so the model becomes a sequence classifier, whose `score` "
        "gives the value of the last token."
    )
    structure = model.described("megatron").changed(parts=frozenset(["sequence_head"]), labels=head.shape[0])
    return replace(
        model,
        structure=structure,
        weights={**model.weights, _ROLE: head},
        origins={**model.origins, _ROLE: (OUTPUT_LAYER,)},
    )
