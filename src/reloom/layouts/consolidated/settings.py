"""Makes one config of what params.json states, what the tensors show, and what else is known of the model."""

from dataclasses import replace
from typing import Any

from reloom.containers.text import read_json
from reloom.families.request import GUESSED_SETTING, Guess, Request
from reloom.layouts.consolidated import meta_params, mistral_params
from reloom.layouts.consolidated.folders import published_config
from reloom.model.config import Config
from reloom.model.family import TEXT_CONFIG
from reloom.model.remarks import Remarks
from reloom.model.rope import with_flat_rope
from reloom.model.tokens import mapping
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def is_mistrals(params: Config) -> bool:
    return bool(params.keys() & set(mistral_params.MARKS)) and params.keys().isdisjoint(meta_params.MARKS)


def stated_config(params: Config) -> dict[str, Any]:
    return mistral_params.config_of(params) if is_mistrals(params) else meta_params.config_of(params)


def _of_text(config: Config) -> dict[str, Any]:
    inner = mapping(config.get(TEXT_CONFIG))
    return with_flat_rope(
        {**inner, **{key: value for key, value in config.items() if value is not None or key not in inner}}
    )


def known_beside(text: Config, folder: Location, request: Request) -> dict[str, Any]:
    """Gives the config of reloom.json, or the one that was published with the files, if it has these sizes."""
    file = None if request.saved else published_config(folder)
    known = _of_text(read_json(file) if file else request.saved)
    return known if all(known.get(key) == text[key] for key in _SIZES) else {}


def resolved(
    params: Config,
    text: dict[str, Any],
    known: Config,
    frequencies: Tensor | None,
    request: Request,
    remarks: Remarks,
) -> dict[str, Any]:
    """`text` is what the checkpoint records of the language model, and `known` gives what that leaves open."""
    unstated = (
        mistral_params.unstated(text) if is_mistrals(params) else meta_params.unstated(text, frequencies)
    )
    given = _of_text(request.given) | _of_text(request.overrides)
    text = {key: known.get(key) for key in _IDS} | text
    for key in (key for key in unstated if key not in text and key not in given):
        if key in known and (key != "rope_scaling" or mapping(known[key]).get("rope_type") == "llama3"):
            text[key] = known[key]
        elif isinstance(guess := unstated[key], Guess):
            text[key] = guess.value
            remark = f"{guess.why} Assuming {guess.value}; --set {key}=VALUE settles it."
            if guess.harmless:
                remarks.note(remark)
            else:
                remarks.differ(GUESSED_SETTING, remark)
        else:
            text[key] = guess
    if "rope_scaling" not in text and not given["rope_scaling"] and "rope_scaling" not in request.overrides:
        remarks.note("--config has no rope_scaling and is followed; params.json says use_scaled_rope.")
    config = mistral_params.with_tower(text, params) | {key: text[key] for key in _IDS}
    return replace(request, saved={}).resolve(config, remarks)
