"""`reloom.load`: a checkpoint of any layout as a transformers model, with no copy on disk."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from reloom.compare.source_checks import Integrity
from reloom.errors import ReloomError, some
from reloom.families.hf_names import hf_named
from reloom.kernels.arrays import to_torch
from reloom.live.settling import settled
from reloom.model.family import declared_classes
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.checkpoints import Opening
from reloom.opening.targets import target_for
from reloom.steps import prepared
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor
from reloom.tensor.tally import Tally

# Keys by which a config makes transformers choose code, which it may fetch from the Hub.
_CHOOSES_CODE = re.compile(
    r"_.*|.*_implementation|auto_map|custom_pipelines|fusion_config|.*kernels?(_config)?"
)
_OPTIONAL_PART = re.compile(r"(.*\.)?(pooler|seq_relationship)\..*")


def load(
    path: PathLike,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    base: PathLike | None = None,
    pick: str | None = None,
    accept: Iterable[str] = (),
    dtype: object = None,
    **options: Any,
) -> PreTrainedModel:
    """Gives the model that `reloom.convert` and then `from_pretrained` would give, in evaluation mode.

    `dtype` defaults to the checkpoint's. Other keywords, such as `attn_implementation`, go to
    `from_pretrained`. Only classes that ship with transformers are built: a checkpoint's code never runs.
    """
    target = target_for("hf", None if dtype == "auto" else dtype, accept)
    opened = Opening(from_=from_, config=config, set=set, drop=drop, base=base, pick=pick).model(path)
    model, notes = settled(prepared(opened, target), target.accept), list[str]()
    built = build(opened, model, notes, **options)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return built


def build(opened: Model, model: Model, notes: list[str], **options: Any) -> PreTrainedModel:
    """`model` is `opened`, prepared for `hf`. Adds to `notes` whatever of it is not in the result, and the reverse."""
    settings = model.hf_config()
    model_class = _class_of(settings)
    integrity = Integrity(model.source)
    integrity.before()
    if dropped := [name for name in model.remarks.dropped if name not in opened.remarks.dropped]:
        notes.append(f"{model_class.__name__} has no place for {some(dropped)}.")
    if settings.get("auto_map"):
        notes.append(f"The checkpoint's own code is not run; transformers' {model_class.__name__} stands in.")

    failures: list[ReloomError] = []
    state = {
        name: _OnDemand(tensor, failures, integrity.tally) for name, (tensor, _) in hf_named(model).items()
    }
    if model_class.can_generate() and (generation := _generation_config(model, notes)):
        options.setdefault("generation_config", generation)
    try:
        with refusing(f"transformers cannot build {model_class.__name__}"), _quiet():
            built, loading = model_class.from_pretrained(
                None,
                config=_config_for(model_class, settings),
                state_dict=state,
                dtype=getattr(torch, (model.dtype or FLOAT32).name),
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they can be refused by name
                **options,
            )
    finally:
        if failures:  # transformers reports an error of reading as one of its own, or only logs it
            raise failures[0]
    integrity.after(model.tensors.values())
    _account(model, model_class.__name__, loading, notes)
    built.config.name_or_path = built.name_or_path = str(model.source.path)
    return built  # type: ignore[no-any-return]


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """transformers rejects a config or an input with whichever exception its code happens upon."""
    try:
        yield
    except ReloomError:
        raise
    except Exception as error:
        raise ReloomError(f"{what}: {type(error).__name__}: {' '.join(str(error).split())[:500]}") from error


@dataclass(frozen=True)
class _OnDemand:
    """Read when indexed, like the slices of a safetensors file, so no second copy of the model is held."""

    tensor: Tensor
    failures: list[ReloomError]
    tally: Tally

    def __getitem__(self, index: Any) -> torch.Tensor:
        try:
            with self.tally.in_use():
                return to_torch(self.tensor)[index]
        except ReloomError as failure:
            self.failures.append(failure)
            raise


def _class_of(settings: Mapping[str, Any]) -> Any:
    model_type = settings["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise ReloomError(
            f"transformers {transformers.__version__} has no model type {model_type}, "
            "and reloom never runs a checkpoint's own code."
        )
    bare = MODEL_MAPPING_NAMES.get(model_type, "")
    bare = bare if isinstance(bare, str) else bare[0]
    name = (declared_classes(settings) or [bare])[0]
    with refusing(f"transformers cannot import {name}"):
        # Looked up beside the model type's own classes, which may be another's: the checkpoint chooses no import.
        own = getattr(transformers, bare) if bare else transformers.CONFIG_MAPPING[model_type]
        homes = (transformers.CONFIG_MAPPING[model_type].__module__, own.__module__)
        packages = [import_module(home.rpartition(".")[0]) for home in homes]
        found = next((getattr(each, name) for each in packages if name in getattr(each, "__all__", ())), None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise ReloomError(
            f"transformers has no {model_type} class {name}, and reloom never runs a checkpoint's own code. "
            """Name a class with --set 'architectures=["NAME"]'."""
        )
    return found


def _config_for(model_class: Any, settings: Mapping[str, Any]) -> Any:
    """A model type that borrows another's classes still has keys and defaults of its own."""
    own, of_class = transformers.CONFIG_MAPPING[settings["model_type"]], model_class.config_class
    return (of_class if of_class.__module__ == own.__module__ else own).from_dict(_without_code(settings))


def _without_code(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) and not key.startswith("label") else value
        for key, value in settings.items()
        if not _CHOOSES_CODE.fullmatch(str(key))
    }


def _generation_config(model: Model, notes: list[str]) -> GenerationConfig | None:
    file = model.companions.get("generation_config.json")
    if file is None:
        return None
    try:
        with refusing("generation_config.json is ignored"), _quiet():
            return GenerationConfig.from_dict(_without_code(json.loads(file.read().tobytes())))
    except ReloomError as refusal:
        notes.append(str(refusal))
        return None


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences transformers' own report and progress bar, since `_account` says what matters."""
    logging: Any = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _account(model: Model, name: str, loading: Mapping[str, Any], notes: list[str]) -> None:
    """Refuses a model that is not the checkpoint's. A table has settled that already for those that have one."""
    for key, stored, wanted in sorted(loading["mismatched_keys"]):
        raise ReloomError(f"{key} has the shape {list(stored)}, but the settings imply {list(wanted)}.")
    missing, unused = sorted(loading["missing_keys"]), sorted(loading["unexpected_keys"])
    if vital := [key for key in missing if not _OPTIONAL_PART.fullmatch(key)]:
        raise ReloomError(f"The checkpoint lacks tensors that {name} would fill at random: {some(vital)}.")
    if model.structure is None:
        if lost := [key for key in unused if not _OPTIONAL_PART.fullmatch(key)]:
            raise ReloomError(
                f"{name} has no place for {some(lost)}. To load it without them, name them with --drop GLOB."
            )
        if missing:
            notes.append(f"The checkpoint lacks {some(missing)}; transformers initialises them at random.")
    if unused:
        notes.append(f"{name} has no place for {some(unused)}.")
