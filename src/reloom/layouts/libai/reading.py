"""Reads a LiBai checkpoint, with its run's config or without."""

import re
from dataclasses import replace
from typing import Any

from reloom.containers.oneflow import container_kind, read_oneflow
from reloom.containers.torch_file import flatten, is_torch_file, read_torch_file
from reloom.errors import ReloomError, some
from reloom.families.models.t5 import MT5, T5
from reloom.families.placing import read_model
from reloom.families.request import Guess, Request
from reloom.layouts.libai.config import MLPS, RELATIVE_DISTANCE, SCALED, read_run_config, refuse_python
from reloom.layouts.libai.folders import CONFIG, WEIGHTS, run_folder, weights_at
from reloom.layouts.libai.names import T5_PREFIX, schema
from reloom.model.config import setting
from reloom.model.family import Family
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, WORDS
from reloom.storage.location import Location
from reloom.tensor.computed import affine

_EMBEDDING = re.compile(r"((?:\w+\.)*)embedding\.word_embeddings\.weight")
_TRAINING_STATE = ("optimizer", "lr_scheduler", "graph")


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    if path.name.endswith(".py"):
        refuse_python(path)
    weights = weights_at(path)
    _add_tensors(weights, ledger)
    prefix = ledger.remarks.facts["prefix"] = _prefix(weights, ledger)
    config_file = run_folder(weights) / CONFIG
    # --config may be a run's config too, and then stands in for this one.
    recorded = read_run_config(config_file) if config_file.is_file() and SCALED not in request.given else {}
    recorded = _implied_by_tensors(ledger, prefix) | recorded
    family = _family(request, is_gated=recorded["feed_forward_proj"] != "relu")
    if prefix == T5_PREFIX:
        recorded[SCALED] = False
    recorded |= {"model_type": family.model_type, "architectures": [next(iter(family.classes))]}
    config = _with_scale_spelt_out(request, family).resolve(recorded, ledger.remarks, _guesses(recorded))

    scaled = setting(config, SCALED, bool)
    if "lm_head" not in family.structure(config).parts:
        raise ReloomError(
            f"{weights} holds a model with an LM head, but the config names a class without one."
        )
    # Only the gated model has a head of its own, which must then be there.
    config["tie_word_embeddings"] = True
    if family.structure(config)["gated"] and f"{prefix}lm_head.weight" not in ledger:
        raise ReloomError(f"{weights} lacks {prefix}lm_head.weight, which LiBai's mt5 always has.")
    model = read_model(ledger, schema(prefix), family, config)
    return _with_scale_in_head(model, ledger) if scaled and family is MT5 else model


def _add_tensors(weights: Location, ledger: Ledger) -> None:
    if weights.is_file() and is_torch_file(weights):
        saved = read_torch_file(weights)
        ledger.thorough_checks += saved.checksums()
        ledger.add(flatten(saved.content, weights))
        ledger.remarks.facts["container"] = "torch file"
    else:
        ledger.add(read_oneflow(weights))
        ledger.remarks.facts["container"] = container_kind(weights)
    if weights.name == WEIGHTS:
        ledger.remarks.facts["checkpoint"] = weights.parent.name
        ledger.remarks.dropped |= {
            name: "training state" for name in weights.parent.names() if name in _TRAINING_STATE
        }


def _prefix(weights: Location, ledger: Ledger) -> str:
    prefix = next((found[1] for found in map(_EMBEDDING.fullmatch, ledger.tensors) if found), None)
    if prefix is None or schema(prefix).spellings("relative_positions.weight")[0] not in ledger:
        raise ReloomError(
            f"{weights} is not a T5 or mT5 of LiBai's projects/T5 or projects/MT5: it has no word embedding "
            f"with a relative position bias. It holds: {some(ledger.tensors) or 'nothing'}."
        )
    return prefix


def _implied_by_tensors(ledger: Ledger, prefix: str) -> dict[str, Any]:
    first = f"{prefix}encoder.layers.0."

    def matrix(name: str) -> tuple[int, ...]:
        if name not in ledger or len(ledger.tensors[name].shape) != 2 or not ledger.tensors[name].size:
            raise ReloomError(f"The checkpoint lacks the matrix {name}.")
        return ledger.tensors[name].shape

    is_gated = f"{first}mlp.dense_h_to_4h.weight" not in ledger
    vocab_size, hidden_size = matrix(f"{prefix}embedding.word_embeddings.weight")
    buckets, heads = matrix(f"{first}self_attention.relative_attention_bias.weight")
    layer = re.compile(re.escape(prefix) + r"(?:en|de)coder\.layers\.([0-9]{1,9})\.")
    return {
        "vocab_size": vocab_size,
        "d_model": hidden_size,
        "d_kv": matrix(f"{first}self_attention.dense.weight")[1] // heads,
        "d_ff": matrix(f"{first}mlp.{'wi_0' if is_gated else 'dense_h_to_4h'}.weight")[0],
        "num_layers": 1 + max(int(found[1]) for found in map(layer.match, ledger.tensors) if found),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
        "relative_attention_max_distance": RELATIVE_DISTANCE,
        "feed_forward_proj": MLPS["mt5" if is_gated else "t5"],
    }


def _family(request: Request, is_gated: bool) -> Family:
    """LiBai's `mt5` is also Hugging Face's gated T5, such as Flan-T5, which only the settings can tell."""
    stated = {**request.given, **request.overrides}.get("model_type")
    if stated not in (None, "t5", "mt5"):
        raise ReloomError(f"A LiBai checkpoint is of the model type t5 or mt5, not {stated}.")
    return T5 if (request.stated("model_type") or ("mt5" if is_gated else "t5")) == "t5" else MT5


def _with_scale_spelt_out(request: Request, family: Family) -> Request:
    """`tie_word_embeddings` stands for the scale, in LiBai and in a T5 config, but not in an mT5 config."""

    def spelt_out(config: Any) -> Any:
        return (
            {SCALED: config["tie_word_embeddings"], **config} if "tie_word_embeddings" in config else config
        )

    given = spelt_out(request.given) if family is T5 else request.given
    return replace(request, given=given, overrides=spelt_out(request.overrides))


def _guesses(recorded: dict[str, Any]) -> dict[str, Guess]:
    unrecorded = f"No {CONFIG} records"
    return {
        "layer_norm_epsilon": Guess(1e-6, f"{unrecorded} the norms' epsilon."),
        SCALED: Guess(
            recorded["feed_forward_proj"] == "relu",
            f"{unrecorded} whether the logits are scaled, as projects/MT5 does under tie_word_embeddings.",
        ),
        "decoder_start_token_id": Guess(
            0, f"{unrecorded} the token that generation starts from.", harmless=True
        ),
    }


def _with_scale_in_head(model: Model, ledger: Ledger) -> Model:
    """transformers' mT5 never scales its logits."""
    structure = model.described("libai")
    role = WORDS if structure.tied else OUTPUT
    head = affine(model.weights[role], model.origins[role][0], scale=structure["hidden_size"] ** -0.5)
    ledger.remarks.change(
        f"LiBai's logit scale, {structure['hidden_size']} ** -0.5, is multiplied into the LM head"
    )
    return replace(
        model,
        structure=structure.changed(tied=False),
        weights={**model.weights, OUTPUT: head},
        origins={**model.origins, OUTPUT: model.origins[role]},
    )
