"""Makes the config and the files beside the weights agree. A file that needs no change keeps its bytes."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from reloom.containers.text import json_bytes
from reloom.families.overrides import require_loadable
from reloom.model.family import TEXT_CONFIG
from reloom.model.model import Model
from reloom.model.remarks import Difference
from reloom.model.tokens import (
    GENERATION_CONFIG,
    MORE_TEMPLATES,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    Tokens,
    listed,
    mapping,
    text_of,
)
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array

TOKENS = Difference(
    "tokens",
    "The tokenizer and the model would disagree on a token.",
    "Give `--set` an id that the tokenizer has, or save the adapter with `save_embedding_layers=True`.",
)

_ROLES = ("bos_token", "eos_token", "pad_token")
_WITH_A_TEMPLATE = (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")


def with_own_files(model: Model, inherited: Tokens, own: Tokens) -> Model:
    """A fine-tune's `own` files replace its base's, and what they changed is brought into those that remain."""
    if not (model.source.is_adapter or inherited.has_vocabulary):  # A GGUF file has such files inside it.
        own = Tokens({**model.companions, **own.files})
    has_tokenizer = own.has_vocabulary and TOKENIZER_CONFIG in own.files
    kept = {
        name: file
        for name, file in inherited.files.items()
        if not (has_tokenizer and (name in TOKENIZER_FILES or name.startswith(MORE_TEMPLATES)))
    }
    model = replace(model, companions={**kept, **own.files})
    if not (inherited.files or model.source.is_adapter):
        return model
    if own.chat_template and own.chat_template != inherited.chat_template:
        model = _with_template(model, own.chat_template, [name for name in kept if name not in own.files])
    if not (inherited.has_vocabulary or model.source.is_adapter) or TOKENIZER_CONFIG not in own.files:
        return model
    tokens, size = model.tokens, _vocabulary_size(model)
    # Some published tokenizers have a token that their model has no row for, and that is none of the fine-tune's doing.
    if size and (last := max(tokens.texts, default=-1)) >= size and last > max(inherited.texts, default=last):
        model.remarks.differ(
            TOKENS, f"The tokenizer has gained the token {last:,}, but the model has {size:,} rows."
        )
    return following_tokenizer(model, inherited)


def following_tokenizer(model: Model, former: Tokens) -> Model:
    """Brings the special tokens by which its tokenizer differs from the `former` into the configs."""
    tokens, size = model.tokens, _vocabulary_size(model)
    for role in _ROLES:
        if (new := tokens.special_id(role)) not in (None, former.special_id(role)) and not (
            size and new >= size
        ):
            model = _following(model, f"{role}_id", new)
    return model


def with_special_ids(model: Model, overrides: Mapping[str, Any]) -> Model:
    """Brings the ids that `--set` gives into every file that states one."""
    ids = {key: value for key, value in overrides.items() if key.endswith("_token_id")}
    require_loadable(ids, {}, {"vocab_size": _vocabulary_size(model)})
    for key, value in ids.items():
        model, role = (
            _edited(_configured(model, key, value), GENERATION_CONFIG, {key: value}),
            key.removesuffix("_id"),
        )
        if (
            value is None
            or not model.tokens.special_text(role)
            or model.tokens.special_id(role) in listed(value)
        ):
            continue
        if text := model.tokens.texts.get(number := listed(value)[0]):
            model = _with_special_token(model, role, number, text)
        else:
            model.remarks.differ(
                TOKENS, f"--set {key}={value} names no token that reloom finds in the tokenizer."
            )
    return model


def _following(model: Model, key: str, new: int) -> Model:
    """As in transformers' Trainer, generation goes on stopping at the former end tokens too."""
    generation, stated = model.tokens.content(GENERATION_CONFIG), _stated(model, key)

    def with_new(former: Any) -> Any:
        return (
            former
            if new in listed(former)
            else [new, *listed(former)]
            if key == "eos_token_id" and former is not None
            else new
        )

    if GENERATION_CONFIG not in model.companions:
        return _configured(model, key, with_new(stated))
    model = _edited(model, GENERATION_CONFIG, {key: with_new(generation.get(key))})
    return _configured(model, key, stated if new in listed(stated) else new)


def _with_special_token(model: Model, role: str, number: int, text: str) -> Model:
    former = model.tokens.special_text(role)
    for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS):
        if text_of(token := model.tokens.content(name).get(role)):
            model = _edited(
                model, name, {role: token | {"content": text} if isinstance(token, dict) else text}
            )
    # It still begins or ends a text.
    if [model.tokens.special_text(other) for other in _ROLES[:2]].count(former):
        return model
    processor = deepcopy(model.tokens.content("tokenizer.json").get("post_processor"))
    for each in listed(mapping(processor).get("processors") or processor) if role in _ROLES[:2] else ():
        if added := mapping(mapping(each).get("special_tokens")).get(str(former)):
            added |= {"ids": [number], "tokens": [text]}
    return _edited(model, "tokenizer.json", {"post_processor": processor})


def _with_template(model: Model, template: Any, names: list[str]) -> Model:
    for name in names:
        if name in _WITH_A_TEMPLATE and "chat_template" in model.tokens.content(name):
            model = _edited(model, name, {"chat_template": template})
    # A processor reads no template from the tokenizer's config, so it may have depended on this file.
    needs_file = TEMPLATE in names or any(name.endswith("processor_config.json") for name in names)
    if needs_file and isinstance(template, str) and (TEMPLATE in names or TEMPLATE not in model.companions):
        return with_file(model, TEMPLATE, template.encode(errors="replace"))
    return model


def _stated(model: Model, key: str) -> Any:
    config = model.hf_config()
    return mapping(config.get(TEXT_CONFIG)).get(key) if config.get(key) is None else config[key]


def _vocabulary_size(model: Model) -> int | None:
    return size if type(size := _stated(model, "vocab_size")) is int else None


def _configured(model: Model, key: str, value: Any) -> Model:
    config, structure = {**model.config, key: value}, model.structure
    if key in (text := mapping(config.get(TEXT_CONFIG))):
        config[TEXT_CONFIG] = text | {key: value}
    if structure and key in (extras := structure.settings.get("text_extras", {})):
        structure = structure.changed(text_extras=extras | {key: value})
    return replace(model, config=config, structure=structure)


def _edited(model: Model, name: str, keys: Mapping[str, Any]) -> Model:
    content = model.tokens.content(name)
    if name not in model.companions or all(content.get(key) == value for key, value in keys.items()):
        return model
    return with_json(model, name, {**content, **keys})


def with_json(model: Model, name: str, content: Mapping[str, Any]) -> Model:
    return with_file(model, name, json_bytes(content))


def with_file(model: Model, name: str, content: bytes) -> Model:
    file: Tensor = from_array(np.frombuffer(content, BYTE))
    return replace(model, companions={**model.companions, name: file})
