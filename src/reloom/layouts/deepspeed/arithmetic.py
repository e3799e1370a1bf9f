"""What DeepSpeed's BERT computes, and where that is not quite what transformers does."""

from dataclasses import replace

from reloom.errors import ReloomError
from reloom.families.models.bert import BERT
from reloom.families.models.roberta_prelayernorm import ROBERTA_PRELAYERNORM
from reloom.layouts.bert_config import GELUS, as_family
from reloom.layouts.deepspeed.names import Layers
from reloom.layouts.plain_bert import as_plain_bert, counting_positions_from_zero
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.structure import Structure

FAMILY_BY_NORM_PLACE = {"post": BERT, "pre": ROBERTA_PRELAYERNORM}
VOCAB_MULTIPLE = 8
PADDED_KEY = "padded_vocab_size"

_ACTIVATIONS: dict[Layers, tuple[str, ...]] = {"kernel": ("gelu_new",), "torch": ("gelu", "relu", "silu")}


def as_deepspeed_bert(model: Model, layers: Layers, remarks: Remarks) -> Model:
    """Gives `model` as DeepSpeed's BERT would compute it, or a refusal."""
    layout, possible = f"deepspeed-{layers}", _ACTIVATIONS[layers]
    model = counting_positions_from_zero(as_plain_bert(model, layout, remarks), layout, remarks)
    source = model.described(layout)
    own = source["activation"]
    activation = own if own in possible else possible[0]
    structure = source.changed(activation=activation) if own in GELUS else source
    model = as_family(
        replace(model, structure=structure), FAMILY_BY_NORM_PLACE[structure["norm_place"]], activation, layout
    )
    if activation != own:
        remarks.note(
            f"The model has the {GELUS[own]} GELU, but DeepSpeed's {layers} layers compute the "
            f"{GELUS[activation]} form, which is within bfloat16's rounding of it."
        )
    compare_heads(source, "gelu" if layers == "kernel" else activation, remarks)
    return model


def compare_heads(structure: Structure, deepspeeds: str, remarks: Remarks) -> None:
    """DeepSpeed's LM head follows the config even where its layers do not; RoBERTa's never does."""
    transformers = "gelu" if structure["norm_place"] == "pre" else structure["activation"]
    if "lm_head" not in structure.parts or deepspeeds == transformers:
        return
    contrast = f"The LM head's activation is {deepspeeds} in DeepSpeed, but {transformers} in transformers"
    if deepspeeds not in GELUS or transformers not in GELUS:
        raise ReloomError(f"{contrast}. To convert the rest, name the head's tensors with --drop GLOB.")
    remarks.note(f"{contrast}, and the two are within bfloat16's rounding.")
