"""Makes a family of vision models from that of their language model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reloom.model.config import Config, Derived, Fields, Setting, read_settings, setting, write_settings
from reloom.model.family import TEXT_CONFIG, Family
from reloom.model.packing import Rule
from reloom.model.rope import with_yarn_type
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.vision import TOWERS, VISION
from reloom.model.vision_settings import section, vision_settings
from reloom.model.vision_tensors import AUDIO

# As `stored`, for the families whose checkpoints hold a whole language model with its head.
OLDER_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head": "language_model.lm_head",
    "model.": "",
}
_TIED = "tie_word_embeddings"
_IN_MEMORY = "model.language_model."
_OF_BOTH = ("bos_token_id", "eos_token_id", "pad_token_id", "attention_dropout")


def with_vision(
    text: Family,
    model_type: str,
    class_name: str,
    tower: str,
    rules: Sequence[Rule],
    settings: Sequence[Setting] = (),
    *,
    live: Sequence[Rule] = (),
    stored: Mapping[str, str] = {},
    tied: bool = False,
    text_may_tie: bool = False,
    is_also_flat: bool = False,
) -> Family:
    """`rules` name the tower's tensors within `model.`, and `live` ones override them in memory.
    `settings` are more rows for text_config.

    `stored` maps each beginning of a name in memory to the one that checkpoints have. A config that `is_also_flat`
    repeats text_config at its top, where older readers look. `tied` is the default at the top; transformers obeys
    text_config's too only if `text_may_tie`.
    """
    rows = [*text.settings, *settings]
    text_keys = {key for row in rows for key in row.keys}
    own_keys = (
        TEXT_CONFIG,
        "vision_config",
        _TIED,
        *TOWERS[tower].links,
        *(text_keys if is_also_flat else ()),
    )

    def respelt(config: Config) -> dict[str, Any]:
        if config.get(TEXT_CONFIG):
            return {**config, TEXT_CONFIG: text.respelt(section(config, TEXT_CONFIG))}
        flat = text.respelt(config)
        inner = {key: value for key, value in flat.items() if key in text_keys or key in _OF_BOTH}
        return {key: flat[key] for key in flat if key not in text_keys or key == _TIED} | {TEXT_CONFIG: inner}

    def read(config: Config, fields: Fields) -> Fields:
        inner = section(config, TEXT_CONFIG)
        # No block has these settings. They carry the keys that change no arithmetic.
        carried = {"text_extras": {key: inner[key] for key in inner if key not in text_keys}}
        carried["vision_extras"] = dict(section(config, "vision_config"))
        carried["audio_extras"] = dict(section(config, AUDIO))
        is_tied = setting(config, _TIED, bool, tied) or (text_may_tie and setting(inner, _TIED, bool, False))
        return (
            read_settings(rows, inner, fields) | vision_settings(tower, config) | carried | {"tied": is_tied}
        )

    def write(structure: Structure) -> dict[str, Any]:
        extras, mapped = structure.settings, write_settings(rows, structure)
        if is_also_flat:  # transformers 4.57 then looks here for every key of the top
            mapped["architectures"] = [class_name]
        links = structure["vision_links"] or {}
        named = {"model_type": TOWERS[tower].model_type} if TOWERS[tower].model_type else {}
        return {
            **(mapped if is_also_flat else {}),
            TEXT_CONFIG: {"model_type": text.model_type, **extras.get("text_extras", {}), **mapped},
            "vision_config": {
                **named,
                **extras.get("vision_extras", {}),
                **(structure["vision_config"] or {}),
            },
            **links,
            **({AUDIO: extras.get("audio_extras", {}) | links[AUDIO]} if links.get(AUDIO) else {}),
            _TIED: structure.tied,
        }

    def in_memory(name: str) -> str:
        return re.sub(r"^model\.", _IN_MEMORY, name)

    def in_checkpoint(name: str) -> str:
        return next(
            (new + name.removeprefix(old) for old, new in stored.items() if name.startswith(old)), name
        )

    def whole(schema: Schema) -> Schema:
        return Schema(*schema.renamed(in_memory).rules, *within("model.", VISION, rules))

    def as_stored(rule: Rule) -> Rule:
        """A checkpoint that was saved straight from memory is read too."""
        spellings = dict.fromkeys((rule.name, *map(in_checkpoint, rule.also), *rule.also))
        return replace(rule, name=in_checkpoint(rule.name), also=tuple(spellings))

    towers = {in_checkpoint(f"model.{rule.name.partition('.')[0]}.*") for rule in rules}
    return replace(
        text,
        model_type=model_type,
        classes={class_name: {"lm_head"}},
        settings=[Derived(own_keys, read, write)],
        schema=Schema(*map(as_stored, whole(text.schema).rules)),
        live_rules=[*whole(text.live_schema).rules, *within("model.", VISION, live)],
        copies={in_checkpoint(in_memory(name)): role for name, role in text.copies.items()},
        quantised={name: [*spared, *towers] for name, spared in text.quantised.items()},
        respelt=respelt,
        as_written=lambda config: (
            with_yarn_type(config) | {TEXT_CONFIG: text.as_written(config[TEXT_CONFIG])}
        ),
        text=text,
    )
