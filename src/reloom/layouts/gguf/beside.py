"""Between keys and the small files beside a model's weights: sampling, pooling and an image's colours."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from reloom.containers.gguf import Gguf, as_read
from reloom.containers.text import json_bytes
from reloom.errors import ReloomError, some
from reloom.families.hf_names import LOST_HEAD
from reloom.layouts.gguf.differences import IGNORED_SETTING
from reloom.layouts.gguf.settings import ARCHITECTURE, OF_TOWER, Keys
from reloom.layouts.gguf.tables.projectors import Projector
from reloom.model.config import setting
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.tokens import GENERATION_CONFIG, listed, mapping, parsed
from reloom.tensor.dtypes import BYTE, FLOAT32
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_POOLING = {"mean": (1, "mean_tokens"), "cls": (2, "cls_token"), "lasttoken": (3, "lasttoken")}
_MODULES, _POOLING_FOLDER, _PROCESSOR = "modules.json", "1_Pooling", "preprocessor_config.json"
_COLOURS = ("image_mean", "image_std")
_LICENCE = re.compile(r"(?i)(licen[cs]e|notice|copying|use_policy)[^/]*")


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def keys_from(model: Model, architecture: str, remarks: Remarks) -> dict[str, Any]:
    generation, keys = model.tokens.content(GENERATION_CONFIG), dict[str, Any]()
    for name, key in _SAMPLING.items():
        if isinstance(value := generation.get(name), int | float) and abs(value) < 1 << 31:
            keys[f"general.sampling.{key}"] = np.int32(value) if name == "top_k" else float(value)
    if pooling := _pooling(model, remarks):
        keys[f"{architecture}.pooling_type"] = pooling
    return keys


def _pooling(model: Model, remarks: Remarks) -> int | None:
    """Gives llama.cpp's number for sentence-transformers' pooling."""
    modules = map(mapping, listed(parsed(model.companions[_MODULES]))) if _MODULES in model.companions else ()
    paths = {str(each.get("type")).rpartition(".")[2]: each.get("path") for each in modules}
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        remarks.differ(
            LOST_HEAD, f"reloom writes no {some(sorted(others))} module of sentence-transformers to GGUF."
        )
    if "Pooling" not in paths:
        return None
    config = model.tokens.content(f"{paths['Pooling']}/config.json")
    flags = [
        key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]
    ]
    modes = listed(config.get("pooling_mode")) or flags
    for name, (number, flag) in _POOLING.items():
        if modes in ([name], [flag]) and config.get("include_prompt", True):
            return number
    remarks.differ(
        IGNORED_SETTING,
        "llama.cpp pools a whole text by its mean, its first token or its last, and no other way.",
    )
    return None


def colour_keys(model: Model, projector: Projector, remarks: Remarks) -> dict[str, Any]:
    nested = mapping(model.tokens.content("processor_config.json").get("image_processor"))
    if not (stated := nested or model.tokens.content(_PROCESSOR)):
        remarks.note(
            f"The source has no {_PROCESSOR}, so the projector has its family's usual mean and deviation."
        )
    own, keys = projector.processor(model.described("gguf")["vision_config"]) | stated, {}
    for name, neutral in zip(_COLOURS, (0.0, 1.0), strict=True):
        values = listed(own[name]) if own.get("do_normalize", True) else [neutral]
        if len(values) not in (1, 3):
            raise ReloomError(f"The {name} of {_PROCESSOR} must be one number or three.")
        keys[OF_TOWER + name] = np.resize([setting({name: value}, name, float, 0.0) for value in values], 3)
    return {key: values.astype(FLOAT32) for key, values in keys.items()}


def companions(
    files: Mapping[str, Any], content: Gguf, tower: Gguf | None, model: Model
) -> dict[str, Tensor]:
    """Adds what the keys say to the tokenizer's `files`, which are texts or JSON values."""
    files, keys, structure = dict(files), content.keys, model.described("gguf")
    stated = {name: keys.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    if sampling := {name: value for name, value in stated.items() if type(value) in (int, float)}:
        ids = {key: value for key, value in model.config.items() if key.endswith("_token_id")}
        files[GENERATION_CONFIG] = {**ids, "do_sample": True, **sampling}
    pooling = keys.get(f"{keys[ARCHITECTURE]}.pooling_type")
    for number, flag in _POOLING.values():
        if type(pooling) is int and pooling == number:
            flags = {f"pooling_mode_{each}": each == flag for _, each in _POOLING.values()}
            files[f"{_POOLING_FOLDER}/config.json"] = {
                "word_embedding_dimension": structure["hidden_size"],
                **flags,
            }
            files[_MODULES] = [
                {
                    "idx": place,
                    "name": str(place),
                    "path": path,
                    "type": f"sentence_transformers.models.{kind}",
                }
                for place, (kind, path) in enumerate((("Transformer", ""), ("Pooling", _POOLING_FOLDER)))
            ]
    if tower:
        files[_PROCESSOR] = Keys(keys, tower.keys).projector.processor(structure["vision_config"]) | {
            name: [*map(as_read, values[:3])]
            for name in _COLOURS
            if isinstance(values := tower.keys.get(OF_TOWER + name), np.ndarray)
        }
    return {
        name: from_array(np.frombuffer(value.encode() if isinstance(value, str) else json_bytes(value), BYTE))
        for name, value in files.items()
    }
