"""What a reader is asked for, and which source of a model's settings wins."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from reloom.errors import ReloomError, Unmapped, some
from reloom.families.overrides import mended, require_loadable
from reloom.families.plugins import family_named
from reloom.model.config import Config, Key, Setting
from reloom.model.family import TEXT_CONFIG, Family, declared_classes
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.tokens import Tokens
from reloom.storage.location import Location

GUESSED_SETTING = Difference(
    "guessed-setting",
    "The checkpoint does not record a setting that changes the arithmetic, so reloom could only guess it.",
    "Give the setting with `--set KEY=VALUE`, or the model's config with `--config`.",
)

# Keys that any family's config may have.
_GENERAL_KEYS = {"architectures", "model_type", "id2label", "label2id", "problem_type", "use_cache"}
_GENERAL_KEYS |= {f"{token}_token_id" for token in ("bos", "eos", "pad", "sep", "decoder_start")}
_SECTIONS = (TEXT_CONFIG, "vision_config")  # of a vision model's config
RATES = ("lr", "betas", "eps", "weight_decay")
_OF_OPTIMIZER, _OPTIMIZER_KEYS = "optimizer.", ("frozen", "by_head", *RATES)


@dataclass(frozen=True)
class Guess:
    value: Any
    why: str  # It is a sentence, to which the `--set` that settles it is added.
    harmless: bool = False  # A wrong guess would change no output.


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a reader is asked for, and what is known of the model from outside its checkpoint."""

    overrides: Config = field(default_factory=dict)  # --set
    of_optimizer: Config = field(default_factory=dict)  # --set optimizer.KEY
    given: Config = field(default_factory=dict)  # --config
    saved: Config = field(default_factory=dict)  # reloom.json
    tokens: Tokens = field(default_factory=Tokens)
    folders: Sequence[Location] = ()  # A run's own files are sought in these, the nearest first.
    base: Model | None = None  # It has the vision tower that a run may lack.
    optimizer: bool = False  # The training state is read too.
    by_name: bool = False  # Hugging Face's names are kept even if there is a table.
    unmerged: bool = False  # Of an adapter's save, only the adapter is wanted.

    def __post_init__(self) -> None:
        overrides = mended(self.overrides)
        own = {
            key.removeprefix(_OF_OPTIMIZER): overrides.pop(key)
            for key in list(overrides)
            if key.startswith(_OF_OPTIMIZER)
        }
        for key in own:
            if key not in _OPTIMIZER_KEYS:
                known = ", ".join(_OF_OPTIMIZER + each for each in _OPTIMIZER_KEYS)
                raise ReloomError(
                    f"--set {_OF_OPTIMIZER}{key} is refused: --optimizer takes {known}.", code="usage"
                )
        object.__setattr__(self, "overrides", overrides)
        object.__setattr__(self, "of_optimizer", {**self.of_optimizer, **own})

    def stated(self, key: str) -> Any:
        layers = (self.saved, self.given, self.overrides)
        return _merged(*({**_inner(layer, TEXT_CONFIG), **layer} for layer in layers)).get(key)

    def resolve(
        self, recorded: Config, remarks: Remarks, guesses: Mapping[str, Guess] = {}
    ) -> dict[str, Any]:
        """Gives one config from, in rising order: guesses, reloom.json, what the checkpoint records, --config,
        --set."""
        layers = [self.saved, recorded, self.given, self.overrides]
        model_type = next((layer["model_type"] for layer in reversed(layers) if "model_type" in layer), None)
        family = family_named(model_type)
        if self.saved.get("model_type") != model_type:
            layers[0] = {k: v for k, v in self.saved.items() if k in _GENERAL_KEYS - {"architectures"}}
        if family:
            with suppress(Unmapped):  # Such a model keeps its own names, and so the spelling of its config.
                layers = [_with_usual_keys(family.respelt(layer), family.settings) for layer in layers]
        saved, recorded, given, overrides = layers
        config = _merged(saved, recorded, given)
        if family:
            remarks.notes += _disagreements(family.keys - set(_SECTIONS), recorded, given, overrides)
        for name in _SECTIONS if family and family.text else ():
            inner = [_inner(layer, name) for layer in (recorded, given, overrides)]
            remarks.notes += _disagreements(set(inner[0]), *inner)
        known = _GENERAL_KEYS | config.keys() | guesses.keys() | (family.keys if family else overrides.keys())
        if unknown := overrides.keys() - known:
            raise ReloomError(f"--set {some(sorted(unknown))}: a {model_type} config has no such key.")
        unchecked = {
            k: v
            for k, v in overrides.items()
            if k.endswith("_token_id") or not family or k not in family.keys
        }
        require_loadable(
            unchecked | {k: overrides[k] for k in overrides.keys() & {"vocab_size"}},
            config,
            {**config, **overrides},
        )
        config = _with_loadable_classes(_merged(config, overrides), family, config.get("model_type"))
        for key, guess in guesses.items():
            if key not in config:
                config[key] = guess.value
                text = f"{guess.why} Assuming {guess.value}; --set {key}=VALUE settles it."
                if guess.harmless:
                    remarks.note(text)
                else:
                    remarks.differ(GUESSED_SETTING, text)
        return config


def _with_loadable_classes(
    config: dict[str, Any], family: Family | None, former_type: object
) -> dict[str, Any]:
    """Removes the prefix that FSDP2 gives a class, spells it as its family does, and follows a change of family."""
    own = {name.lower(): name for name in family.classes} if family else {}
    if family and (former := family_named(former_type)) and former is not family:
        same_parts = (
            (old, new)
            for old, parts in former.classes.items()
            for new in family.classes
            if family.classes[new] == parts
        )
        own |= {old.lower(): new for old, new in same_parts}
    names = [re.sub("^FSDP(?=[A-Z])", "", name) for name in declared_classes(config)]
    return config | {"architectures": [own.get(name.lower(), name) for name in names]} if names else config


def _inner(config: Config, name: str) -> Config:
    return inner if isinstance(inner := config.get(name), dict) else {}


def _merged(*layers: Config) -> dict[str, Any]:
    """A later layer wins, key by key within a section too."""
    merged: dict[str, Any] = {}
    for layer in layers:
        sections = [name for name in _SECTIONS if isinstance(layer.get(name), dict)]
        merged |= {**layer, **{name: {**_inner(merged, name), **layer[name]} for name in sections}}
    return merged


def _disagreements(keys: set[str], recorded: Config, given: Config, overrides: Config) -> list[str]:
    return [
        f"--config has {key} = {given[key]!r} and is followed; the checkpoint says {recorded[key]!r}."
        for key in sorted(keys & given.keys() & recorded.keys() - overrides.keys())
        if given[key] != recorded[key] and recorded[key] is not None
    ]


def _with_usual_keys(config: dict[str, Any], settings: Sequence[Setting]) -> dict[str, Any]:
    """Changes a key's second spelling to its first, so that either overrides the other."""
    for setting in settings:
        if isinstance(setting, Key) and setting.keys[0] not in config and setting.keys[-1] in config:
            config[setting.keys[0]] = config.pop(setting.keys[-1])
    return config
