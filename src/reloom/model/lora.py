"""adapter_config.json: which arithmetic an adapter stands for."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.config import Config, setting
from reloom.model.patterns import Patterns
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

_READ = """peft_type r lora_alpha rank_pattern alpha_pattern use_rslora use_dora fan_in_fan_out modules_to_save
    target_parameters task_type base_model_name_or_path revision peft_version init_lora_weights
    trainable_token_indices"""
# These steer training, or choose the modules that the tensors' names show anyway.
_IDLE = """auto_mapping inference_mode target_modules exclude_modules layers_to_transform layers_pattern bias lora_bias
    lora_dropout megatron_core qalora_group_size eva_config corda_config astra_config loftq_config runtime_config
    ensure_weight_tying modules_to_tie target_modules_to_tie lora_dtype lorap_lr_ratio lorap_emb_lr merge_weights
    unsloth_fixed unsloth_training_method"""
_KNOWN = {*_READ.split(), *_IDLE.split()}
# The others, such as PiSSA, subtract their first value from the base.
_LEAVE_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class AdapterConfig:
    keys: Config
    _patterns: dict[str, Patterns] = field(default_factory=dict, compare=False, repr=False)
    _endings: dict[str, set[str]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def stating(cls, **keys: Any) -> "AdapterConfig":
        """This is for an adapter that came without a config. vLLM asks for these keys."""
        usual = {"peft_type": "LORA", "base_model_name_or_path": None, "task_type": None, "bias": "none"}
        return cls(usual | {"inference_mode": True} | keys)

    @classmethod
    def checked(cls, keys: Config, folder: Location) -> "AdapterConfig":
        what = f"{folder} is a PEFT adapter"
        if (method := keys.get("peft_type")) != "LORA":
            raise ReloomError(
                f"{what} of the type {method!s:.40}. "
                "reloom merges LoRA, rsLoRA and DoRA only; use peft for this one."
            )
        if (start := keys.get("init_lora_weights")) not in _LEAVE_THE_BASE:
            raise ReloomError(
                f"{what} that was initialised with {start!s:.40}, which changes the base model too. Save it as a plain "
                "LoRA (peft's `path_initial_model_for_weight_conversion`). If --base is the changed model, set "
                "init_lora_weights to true in adapter_config.json."
            )
        if unknown := [key for key, value in keys.items() if value and key not in _KNOWN]:
            raise ReloomError(f"{what} with {some(unknown)}, which reloom cannot merge. Merge it with peft.")
        return cls(keys)

    @property
    def method(self) -> str:
        return "DoRA" if self.has("use_dora") else "rsLoRA" if self.has("use_rslora") else "LoRA"

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"[0-9]{1,6}", str(self.keys.get("peft_version")))[:2]))

    def has(self, key: str) -> bool:
        return setting(self.keys, key, bool, False)

    def lists(self, key: str, name: str) -> bool:
        """Tells whether `name` ends with one of the names under `key`."""
        if key not in self._endings:
            if not isinstance(listed := self.keys.get(key) or [], list):
                raise ReloomError(f"The adapter's {key} must be a list of names.")
            self._endings[key] = {f"{'.' if key == 'target_parameters' else ''}{ending}" for ending in listed}
        return any(f".{name}"[start:] in self._endings[key] for start in range(len(name) + 1))

    def rank(self, name: str) -> int:
        return setting({"r": self._patterned("rank_pattern", "r", name)}, "r", int)

    def scale(self, name: str) -> float:
        stated = {"lora_alpha": self._patterned("alpha_pattern", "lora_alpha", name)}
        alpha, rank = setting(stated, "lora_alpha", float, 8.0), self.rank(name)
        return alpha / (math.sqrt(rank) if self.has("use_rslora") else rank)

    def _patterned(self, key: str, usual: str, name: str) -> Any:
        if key not in self._patterns:
            if not isinstance(patterns := self.keys.get(key) or {}, dict):
                raise ReloomError(f"The adapter's {key} must map patterns to numbers.")
            self._patterns[key] = Patterns(key, patterns)
        return self._patterns[key].first_for(name, self.keys.get(usual, 8))

    def token_rows(self, module: str) -> list[int] | None:
        """Gives the rows of this embedding or head that `trainable_token_indices` replaces."""
        rows = self.keys.get("trainable_token_indices")
        if isinstance(rows, dict):
            rows = next((rows[ending] for ending in rows if module.endswith(ending)), None)
        if rows is not None and not (isinstance(rows, list) and all(type(n) is int and n >= 0 for n in rows)):
            raise ReloomError("The adapter's trainable_token_indices must list the ids of tokens.")
        return rows


Whole = dict[str, tuple[str, Tensor]]  # the model's name, to the stored name and what takes its place


@dataclass
class Update:
    """The factors of one matrix, or of one stack of experts."""

    module: str
    depth: int  # of peft's wrappers, one for each adapted parameter of the module
    parts: dict[str, Tensor] = field(default_factory=dict)  # A, B, B.bias, embedding_A, ..., magnitude_vector
    names: dict[str, str] = field(default_factory=dict)  # of each part, as stored
    origins: tuple[str, ...] = ()  # all stored names, where the parts were made from several


@dataclass(frozen=True)
class Lora:
    config: AdapterConfig
    updates: list[Update]
    whole: Whole
