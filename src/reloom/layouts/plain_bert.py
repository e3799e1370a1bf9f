"""Makes a BERT of a RoBERTa or a DistilBERT, for the layouts that hold only that."""

from dataclasses import replace

from reloom.errors import ReloomError
from reloom.families.hf_names import read_by_role
from reloom.families.models.bert import BERT
from reloom.families.models.bert_kin import BERT_KIN
from reloom.families.models.roberta_prelayernorm import FIRST_POSITION
from reloom.layouts.bert_config import POSITIONS, of_family
from reloom.model.family import declared_classes
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import TOKEN_TYPES
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Zeros

_DROPOUTS = {"dropout": "hidden_dropout_prob", "attention_dropout": "attention_probs_dropout_prob"}


def as_plain_bert(model: Model, layout: str, remarks: Remarks) -> Model:
    """Any other model is returned as it is."""
    family = BERT_KIN.get(str(model.config.get("model_type")))
    if family is None or model.structure:
        return model
    if declared_classes(model.config) and not family.declared_class(model.config):
        raise ReloomError(
            f"No BERT computes the head of a {declared_classes(model.config)[0]}. To convert the rest, name the head's "
            "tensors with --drop GLOB, and give --set 'architectures=[]'."
        )
    ledger = Ledger()
    ledger.add(model.weights)
    read = read_by_role(ledger, family, model.config)
    ledger.require_empty()
    for check in ledger.checks:  # of the copies of a bias
        check.run()
    remarks.include(ledger.remarks)
    structure = read.described(layout)
    if family.prefix == "roberta." and "lm_head" in structure.parts and structure["activation"] != "gelu":
        raise ReloomError(f"RoBERTa's LM head has GELU, but a BERT's would have {structure['activation']}.")
    origins = {
        role: tuple(s for name in names for s in model.origins[name]) for role, names in read.origins.items()
    }
    foreign = family.keys - BERT.keys - {"pad_token_id"}
    config = {_DROPOUTS.get(key, key): value for key, value in model.config.items() if key not in foreign}
    if family.prefix == "roberta.":
        config.setdefault("pad_token_id", 1)
    read = replace(
        read, family=BERT, config=of_family(config, BERT), origins=origins, companions=model.companions
    )
    return with_token_types(counting_positions_from_zero(read, layout, remarks), remarks)


def counting_positions_from_zero(model: Model, layout: str, remarks: Remarks) -> Model:
    structure = model.described(layout)
    first = structure.other.get(FIRST_POSITION, 0)
    if not 0 < first < structure["max_positions"]:
        return model
    remarks.dropped[f"{model.origins[POSITIONS][0]}[0:{first}]"] = "rows before RoBERTa's first position"
    remarks.note(
        f"RoBERTa counts positions from {first} and skips padding tokens; the BERT of {layout} counts every token from "
        "0. The table is shifted to match, so the two agree on the real tokens of input that is padded on the right."
    )
    other = {key: value for key, value in structure.other.items() if key != FIRST_POSITION}
    positions = model.weights[POSITIONS].narrow(0, first, structure["max_positions"])
    return replace(
        model,
        structure=structure.changed(max_positions=structure["max_positions"] - first, other=other),
        weights={**model.weights, POSITIONS: positions},
    )


def with_token_types(model: Model, remarks: Remarks) -> Model:
    structure = model.structure
    if structure is None or structure.kind != "encoder" or structure["token_types"]:
        return model
    remarks.change("a token-type table of zeros stands in for none, since every other BERT needs one")
    zeros = Zeros((2, structure["hidden_size"]), model.dtype or FLOAT32)
    return replace(
        model,
        structure=structure.changed(token_types=2),
        weights={**model.weights, TOKEN_TYPES: zeros},
        origins={**model.origins, TOKEN_TYPES: ()},
    )
