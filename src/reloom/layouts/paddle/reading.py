"""Reads a PaddleNLP checkpoint, with its config or without."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from reloom.containers.pdparams import UINT16, read_pdparams
from reloom.containers.safetensors import is_safetensors, read_safetensors
from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families import FAMILIES
from reloom.families.placing import read_model, stored_name
from reloom.families.request import GUESSED_SETTING, Guess, Request
from reloom.layouts.paddle.config import flattened, in_hf_keys, is_own, require_neutral, without_own_keys
from reloom.layouts.paddle.folders import config_file, weights_at, weights_in
from reloom.layouts.paddle.names import CLASSES, FUSED_MLP, FUSED_QKV, encoder_schema, llama_schema
from reloom.layouts.paddle.padding import with_zero_padding
from reloom.layouts.shards import read_shards
from reloom.model.config import Config, setting
from reloom.model.family import declared_classes
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.roles import OUTPUT, TOKEN_TYPES, WORDS
from reloom.model.schema import Schema
from reloom.storage.location import Location
from reloom.tensor.dtypes import BFLOAT16
from reloom.tensor.lazy import Tensor, Zeros

_FIRST_NORM = re.compile(
    r"(?P<base>(?P<heads>(?:\w+\.){0,8}?)(?:(?P<type>bert|ernie|llama)\.)?)"
    r"(?:embeddings\.layer_norm|(?P<llama>layers\.0\.input_layernorm))\.weight"
)
_TRAINING_FILE = re.compile(r".*\.pdopt|(optimizer|master_weights)[.-].*")
_SIZES = {  # each key, and the stored tensor and axis that tell it
    "vocab_size": (WORDS, 0),
    "hidden_size": (WORDS, 1),
    "intermediate_size": ("layers.0.mlp.down.weight", 0),
    "max_position_embeddings": ("embedding.positions.weight", 0),
    "type_vocab_size": (TOKEN_TYPES, 0),
    "task_type_vocab_size": ("embedding.tasks.weight", 0),
}
_UNRECORDED: dict[str, dict[str, Any]] = {
    "bert": {"hidden_act": "gelu", "layer_norm_eps": 1e-12},
    "ernie": {"hidden_act": "gelu"},
    "llama": {"rms_norm_eps": 1e-6, "rope_theta": 10000.0},
}


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    weights = weights_at(path)
    _add_tensors(weights, ledger)
    file = config_file(weights.parent)
    stored = flattened(read_json(file)) if file else {}
    # A config is complete in itself: a key that its owner removed must not come back from reloom.json.
    request = replace(request, given=flattened(request.given), saved={} if stored else request.saved)
    stated = {**request.saved, **stored, **request.given, **request.overrides}
    naming = next(filter(None, map(_FIRST_NORM.fullmatch, ledger.tensors)), None)
    model_type = _model_type(weights, stated, naming)
    if naming is None or (model_type == "llama") != bool(naming["llama"]):
        raise ReloomError(
            f"{weights} does not hold PaddleNLP's {model_type}. It holds: {some(ledger.tensors) or 'nothing'}."
        )
    schema = _schema(naming, stated, ledger)

    if is_own(request.given):
        request = replace(request, given=in_hf_keys(request.given, model_type, ledger.remarks))
    recorded = _implied_by_tensors(ledger, schema, naming["base"]) | stored | {"model_type": model_type}
    guesses = {
        key: Guess(value, f"No config records {key}.") for key, value in _UNRECORDED[model_type].items()
    }
    if stored:  # --set may correct these two, though they are translated before it applies
        recorded |= {
            key: stated[key] for key in ("rope_scaling_type", "rope_scaling_factor") if key in stated
        }
        recorded = in_hf_keys(recorded, model_type, ledger.remarks)
    config = request.resolve(recorded, ledger.remarks, {} if stored or request.given else guesses)
    require_neutral(config, model_type)
    if model_type == "llama":
        return _read_llama(ledger, schema, config)
    return _read_encoder(ledger, schema, config, model_type)


def _add_tensors(weights: Location, ledger: Ledger) -> None:
    read_file = partial(_read_file, ledger=ledger)
    ledger.add(read_shards(weights, read_file) if weights.name.endswith(".json") else read_file(weights))
    ledger.drop_matching("optimizer.*", "training state")
    ledger.remarks.facts["weights"] = weights.name
    if others := [name for name in weights_in(weights.parent) if name != weights.name]:
        ledger.remarks.facts["not read"] = others
    ledger.remarks.dropped |= dict.fromkeys(
        filter(_TRAINING_FILE.fullmatch, weights.parent.names()), "training state"
    )


def _read_file(file: Location, ledger: Ledger) -> dict[str, Tensor]:
    if not file.name.endswith(".safetensors") and not is_safetensors(file):
        return read_pdparams(file, lambda name: ledger.drop(name, "training state"))
    tensors = read_safetensors(file).tensors
    return {name: replace(t, dtype=BFLOAT16) if t.dtype == UINT16 else t for name, t in tensors.items()}


def _model_type(weights: Location, stated: Config, naming: re.Match[str] | None) -> str:
    name = next(iter(declared_classes(stated)), None)
    by_class = next((kind for kind in CLASSES if name in FAMILIES[kind].classes), None)
    by_tensors = naming and (naming["type"] or (naming["llama"] and "llama"))
    model_type = setting(stated, "model_type", str, "") or by_class or (None if name else by_tensors)
    if not model_type and naming and not name:
        raise ReloomError(
            f"Nothing says which model {weights} holds. Give --set model_type=bert or ernie, or --config."
        )
    if model_type not in CLASSES:
        raise ReloomError(
            f"reloom reads PaddleNLP's BERT, ERNIE and Llama, but {weights} holds "
            f"{(model_type or name or 'another model')[:80]}."
        )
    if name and by_class != model_type:
        raise ReloomError(
            f"reloom has no table for PaddleNLP's class {name[:80]}. For its base model, give "
            f"--set 'architectures=[\"{model_type.capitalize()}Model\"]' and --drop the other tensors."
        )
    return model_type


def _schema(naming: re.Match[str], stated: Config, ledger: Ledger) -> Schema:
    base, heads = naming["base"], naming["heads"]
    if naming["llama"]:
        fused = [rule for rule in (FUSED_QKV, FUSED_MLP) if f"{base}layers.0.{rule.name}.weight" in ledger]
        return llama_schema(base, heads, *fused)
    name = next(iter(declared_classes(stated)), "")
    if f"{heads}classifier.weight" in ledger and not name.endswith(("Classification", "QuestionAnswering")):
        ledger.remarks.differ(
            GUESSED_SETTING,
            "No config says whether the classifier is for sequences, tokens or answers. It is taken for "
            "sequences if there is a pooler; --set 'architectures=[\"CLASS\"]' settles it.",
        )
    return encoder_schema(base, heads, name.endswith("QuestionAnswering"))


def _implied_by_tensors(ledger: Ledger, schema: Schema, base: str) -> dict[str, Any]:
    implied: dict[str, Any] = {}
    for key, (role, axis) in _SIZES.items():
        name = stored_name(ledger, schema, role)
        if name and len(ledger.tensors[name].shape) == 2:
            implied[key] = ledger.tensors[name].shape[axis]
    if "task_type_vocab_size" in implied:
        implied["use_task_id"] = True
    layer = re.compile(re.escape(base) + r"(?:encoder\.)?layers\.([0-9]{1,9})\.")
    numbers = [int(found[1]) for found in map(layer.match, ledger.tensors) if found]
    return implied | {"num_hidden_layers": 1 + max(numbers, default=0)}


def _read_llama(ledger: Ledger, schema: Schema, config: dict[str, Any]) -> Model:
    ledger.drop_matching("*rotary_emb.inv_freq", "stale: it follows from the settings")
    words, head = (stored_name(ledger, schema, role) for role in (WORDS, OUTPUT))
    if words and head and ledger.tensors[words].shape != ledger.tensors[head].shape:
        config["tie_word_embeddings"] = (
            False  # PaddleNLP 2 ignores the key, and 3 stores a tied head as it is
        )
    if not head and not declared_classes(config):
        config["architectures"] = ["LlamaForCausalLM" if config.get("tie_word_embeddings") else "LlamaModel"]
    return read_model(ledger, schema, FAMILIES["llama"], without_own_keys(config))


def _read_encoder(ledger: Ledger, schema: Schema, config: dict[str, Any], model_type: str) -> Model:
    family, words = FAMILIES[model_type], stored_name(ledger, schema, WORDS)
    if words and config.get("type_vocab_size") == 0 and not stored_name(ledger, schema, TOKEN_TYPES):
        config["type_vocab_size"] = 2
        zeros = Zeros((2, *ledger.tensors[words].shape[1:]), ledger.tensors[words].dtype)
        ledger.replace([], {schema.spellings(TOKEN_TYPES)[0]: zeros})
        ledger.remarks.change("a token type embedding of zeros is added, since other frameworks need one")
    model = read_model(ledger, schema, family, without_own_keys(config))
    if model_type == "ernie":
        return with_zero_padding(model, config.get("pad_token_id", 0), ledger.remarks)
    parts = model.described("paddle").parts
    if "pooler" in parts and setting(config, "pool_act", str, "tanh") != "tanh":
        raise ReloomError(
            "The setting pool_act is not tanh, so the pooler has no activation, and elsewhere it always has.\n"
            "If the pooler's output is not used, leave it out with --drop '*pooler.*'."
        )
    return model
