"""Reads DeepSpeed's BERT, whose checkpoints record no setting at all."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.hf_names import tidy_names
from reloom.families.models.roberta_prelayernorm import BERT_POSITIONS
from reloom.families.placing import read_model
from reloom.families.request import GUESSED_SETTING, Guess, Request
from reloom.layouts.bert_config import implied_sizes, of_family, recorded_config, within_family
from reloom.layouts.deepspeed.arithmetic import (
    FAMILY_BY_NORM_PLACE,
    PADDED_KEY,
    VOCAB_MULTIPLE,
    compare_heads,
)
from reloom.layouts.deepspeed.names import FINAL_NORM, Layers, norm_place_in, schema
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location

_UNRECORDED_VOCABULARY = "No config or vocab.txt tells how many of the embedding's last rows are padding."


def read_bert(layers: Layers, folders: list[Location], request: Request, ledger: Ledger) -> Model:
    tidy_names(ledger)
    place = norm_place_in(ledger.tensors)
    family, names = FAMILY_BY_NORM_PLACE[place], schema(layers, place)
    for glob in family.stale:
        ledger.drop_matching(glob, "stale: transformers ignores it")
    ledger.remarks.facts |= {"layers": layers, "norms": f"{place}-LN"}
    sizes = implied_sizes(ledger, names)
    rows = sizes.pop("vocab_size")
    recorded = sizes | _model_config(recorded_config(*folders))
    given = _model_config(request.given)
    stated = recorded | given
    if setting(stated, "pre_layer_norm", bool, place == "pre") != (place == "pre"):
        raise ReloomError(
            f"The config's pre_layer_norm contradicts the tensors: a pre-LN BERT, and no other, has {FINAL_NORM}."
        )

    # These follow from DeepSpeed's code, whatever a config says.
    fixed: dict[str, Any] = {"hidden_act": "gelu_new"} if layers == "kernel" else {}
    if place == "pre":
        fixed |= BERT_POSITIONS
        if request.overrides.get("pad_token_id", -1) != -1:
            raise ReloomError(
                "pad_token_id must stay -1: transformers' pre-LN class counts positions from it."
            )
    if "vocab_size" not in recorded and (words := _words_in_vocabulary(folders, rows)):
        recorded["vocab_size"] = words
    own_keys = (PADDED_KEY, "pre_layer_norm", *fixed)
    recorded, given = ({k: v for k, v in c.items() if k not in own_keys} for c in (recorded, given))
    config = within_family(replace(request, given=given), family).resolve(
        of_family(recorded | fixed, family),
        ledger.remarks,
        {"vocab_size": Guess(rows, _UNRECORDED_VOCABULARY, harmless=True)},
    )
    if "vocab_size" not in request.overrides:
        _require_only_padding(setting(config, "vocab_size", int), rows, stated)

    model = read_model(ledger, names, family, config, padded_vocabulary=True)
    structure = model.described("deepspeed")
    head_activation = (
        setting(stated, "hidden_act", str, "gelu") if layers == "kernel" else structure["activation"]
    )
    compare_heads(structure, head_activation, ledger.remarks)
    if "sequence_head" in structure.parts and not family.declared_class(config):
        sequences, tokens = (family.nearest_class([part], {}) for part in ("sequence_head", "token_head"))
        ledger.remarks.differ(
            GUESSED_SETTING,
            "A token classifier has the same names as a classifier of sequences. Assuming the latter; "
            f"""--set 'architectures=["{sequences}"]' or 'architectures=["{tokens}"]' settles it.""",
        )
    return model


def _model_config(config: Config) -> dict[str, Any]:
    """Reads a config, or a job file of bing_bert, whose vocabulary size the tokenizer's overrides."""
    inner = config.get("bert_model_config")
    config = inner if isinstance(inner, dict) else config
    return {key: value for key, value in config.items() if key != "vocab_size_or_config_json_file"}


def _words_in_vocabulary(folders: list[Location], rows: int) -> int | None:
    files = [folder / "vocab.txt" for folder in folders]
    words = next((len(file.read_all().splitlines()) for file in files if file.is_file()), 0)
    return words if 0 <= rows - words < VOCAB_MULTIPLE else None


def _require_only_padding(words: int, rows: int, stated: Config) -> None:
    """The examples take the size from the tokenizer, so a config's may be that of another vocabulary."""
    if rows - words >= VOCAB_MULTIPLE and stated.get(PADDED_KEY) != rows:
        raise ReloomError(
            f"The embedding has {rows:,} rows, more than padding a vocabulary of {words:,} to a multiple of "
            f"{VOCAB_MULTIPLE} gives. Say how many are words with --set vocab_size=N."
        )
