"""RoBERTa with its norms before each block: the one class in transformers that is DeepSpeed's pre-LN BERT."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.models.bert import bert_family
from reloom.model.config import Config, Derived, Fields
from reloom.model.family import Family
from reloom.model.packing import Rule
from reloom.model.schema import Schema
from reloom.model.structure import Structure

# RoBERTa counts positions from the padding token's id plus one. With -1 it counts as BERT does.
BERT_POSITIONS = {"pad_token_id": -1}
FIRST_POSITION = "first_position"


def _read_first_position(config: Config, fields: Fields) -> Fields:
    pad = config.get("pad_token_id", 1)
    if type(pad) is not int:
        raise ReloomError(
            "The setting pad_token_id must be a whole number: RoBERTa counts positions from it."
        )
    return {} if pad == -1 else {"other": fields.get("other", {}) | {FIRST_POSITION: pad + 1}}


def _write_first_position(structure: Structure) -> dict[str, Any]:
    return {"pad_token_id": structure.other.get(FIRST_POSITION, 0) - 1}


FIRST_POSITION_KEY = Derived(("pad_token_id",), _read_first_position, _write_first_position)


def with_robertas_heads(family: Family) -> Family:
    return replace(
        family,
        classes={name: parts for name, parts in family.classes.items() if "next_sentence" not in parts},
        schema=Schema(
            *(rule for rule in family.schema.rules if not rule.name.startswith("cls.")),
            Rule("lm_head.dense", "lm_head.transform"),
            Rule("lm_head.layer_norm", "lm_head.norm"),
            Rule("lm_head.decoder.weight", "lm_head.output.weight"),
            Rule("lm_head.bias", "lm_head.output.bias", also=("lm_head.decoder.bias",)),
            # The sequence classifier holds the pooler: a dense layer and tanh on the first token.
            Rule("classifier.dense", "pooler", also=(f"{family.prefix}pooler.dense",)),
            Rule("classifier.out_proj", "sequence_head"),
        ),
        bare_rules=[Rule("pooler.dense", "pooler")],
    )


ROBERTA_PRELAYERNORM = with_robertas_heads(
    bert_family(
        "roberta-prelayernorm",
        "RobertaPreLayerNorm",
        "roberta_prelayernorm.",
        settings=[FIRST_POSITION_KEY],
        base=[
            Rule("encoder.layer.{}.attention.LayerNorm", "layers.{}.attention.norm"),
            Rule("encoder.layer.{}.intermediate.LayerNorm", "layers.{}.mlp.norm"),
            Rule("LayerNorm", "final_norm"),
        ],
        embedding_norm=True,
    )
)
