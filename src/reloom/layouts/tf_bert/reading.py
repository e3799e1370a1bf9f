"""Reads a checkpoint of Google's BERT."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from reloom.containers.tf_bundle import read_bundle
from reloom.containers.tf_messages import parse
from reloom.errors import ReloomError, some
from reloom.families.models.bert import BERT
from reloom.families.placing import read_model
from reloom.families.request import Guess, Request
from reloom.layouts.bert_config import implied_sizes, of_family, recorded_config, within_family
from reloom.layouts.tf_bert.folders import prefix_at
from reloom.layouts.tf_bert.names import SCHEMA
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location

MAX_GRAPH_BYTES = 50_000_000

_TRAINING_STATE = re.compile(
    r".*/(adam_[mv]|(Adam|AdamWeightDecayOptimizer)(_1)?)|global_step|beta[12]_power", re.DOTALL
)
_GELU = Guess(
    "gelu_new",
    "No .meta graph tells which GELU was used: Google's code had the exact form (gelu) until February 2019, "
    "and the tanh form (gelu_new) since.",
    harmless=True,  # The two differ by less than bfloat16's rounding.
)


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    prefix = prefix_at(path)
    _add_variables(prefix.parent / f"{prefix.name}.index", ledger)
    ledger.remarks.facts["checkpoint"] = prefix.name
    sizes = implied_sizes(ledger, SCHEMA)
    recorded = sizes | _in_hf_terms(recorded_config(prefix.parent))
    request = within_family(replace(request, given=_in_hf_terms(request.given)), BERT)
    form = _gelu_in_graph(prefix.parent / f"{prefix.name}.meta", sizes["num_hidden_layers"], ledger)
    # A config that transformers' converter wrote says `gelu` whatever the graph has.
    if form and recorded.get("hidden_act", "gelu") == "gelu":
        recorded["hidden_act"] = form
    config = request.resolve(of_family(recorded, BERT), ledger.remarks, {"hidden_act": _GELU})
    return read_model(ledger, SCHEMA, BERT, config | {"tie_word_embeddings": True})


def _add_variables(index: Location, ledger: Ledger) -> None:
    bundle = read_bundle(index)
    if (
        any("/.ATTRIBUTES/" in name for name in bundle.tensors)
        or "_CHECKPOINTABLE_OBJECT_GRAPH" in bundle.others
    ):
        raise ReloomError(
            f"{index} is a TF2 object-graph checkpoint, whose keys are paths through Keras objects. "
            "reloom reads the name-based checkpoints of Google's BERT, as tf.compat.v1.train.Saver writes them."
        )
    if others := list(filter(ledger.admits, bundle.others)):
        raise ReloomError(
            f"{index} has variables that are not plain numbers: {some(others)}. Use --drop GLOB."
        )
    ledger.add(bundle.tensors)
    for name in list(filter(_TRAINING_STATE.fullmatch, ledger.tensors)):
        ledger.drop(name, "training state")
    # TensorFlow refuses a variable whose checksum is wrong, so every conversion does too.
    ledger.checks += [check for name in ledger.tensors for check in bundle.checksums[name]]
    ledger.remarks.facts["data shards"] = bundle.shards


def _in_hf_terms(config: Config) -> dict[str, Any]:
    """Leaves out a `gelu` of Google's, which may mean either form. Hugging Face's config has a model type."""
    result = dict(config)
    if "model_type" not in config and "hidden_act" in config:
        activation = str(result.pop("hidden_act") or "linear").lower()
        if activation != "gelu":
            result["hidden_act"] = activation
    return result


def _gelu_in_graph(meta: Location, layers: int, ledger: Ledger) -> str | None:
    if not meta.is_file():
        return None
    try:
        operations = Counter(parse("MetaGraph", meta.read_all(MAX_GRAPH_BYTES), meta).graph.nodes.operations)
    except ReloomError as refusal:  # the weights can be had without it
        ledger.remarks.note(f"The graph is not read. {str(refusal).replace(str(meta), meta.name)}")
        return None
    if operations[b"Erf"]:
        return "gelu"
    return "gelu_new" if operations[b"Tanh"] > layers else None  # one is the pooler's
