"""Settles which model a save holds. It records nothing of that, so the config and the run's flags must agree."""

from dataclasses import dataclass, replace
from typing import Any

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.request import GUESSED_SETTING, Request
from reloom.layouts.maxtext import BLOCKS, rope, settings
from reloom.layouts.maxtext.flags import DEFAULTS, OF_MODEL, OF_TRAINING, Flags, known_flags
from reloom.layouts.maxtext.run_flags import GIVEN, own_record, recorded_flags
from reloom.model.config import Config
from reloom.model.differences import Differences, describe_losses
from reloom.model.family import TEXT_CONFIG, Family
from reloom.model.remarks import Difference, Remarks
from reloom.model.structure import Structure
from reloom.storage.location import Location

MAXTEXT_FLAGS = Difference(
    "maxtext-flags",
    "The config describes another model than MaxText computed, as far as the run's flags or its code tell.",
    "Correct the config with `--set KEY=VALUE`, or leave out `--config` if the run has a log of its flags.",
)

# These are keys of Hugging Face's configs too, and `--set` takes them as such.
_OF_BOTH = {"head_dim", "vocab_size", "attention_bias", "mlp_bias", "max_position_embeddings", "num_experts"}
_OF_BOTH |= {"num_experts_per_tok", "routed_scaling_factor", "q_lora_rank", "kv_lora_rank", "v_head_dim"}
_OF_BOTH |= {"qk_nope_head_dim", "qk_rope_head_dim"}
_LLAMA_70B = (8192, 80)


@dataclass(frozen=True, kw_only=True)
class Run:
    family: Family
    config: Config
    structure: Structure
    flags: (
        Flags  # It has all of them. Those that are not in `stated` are defaults, or follow from the config.
    )
    stated: frozenset[str]
    own: Config  # reloom recorded this, if it wrote the save.


def described(save: Location, request: Request, has_predictions: bool, remarks: Remarks) -> Run:
    stated, where = recorded_flags(save)
    own = {key: value for key, value in request.overrides.items() if key in DEFAULTS and key not in _OF_BOTH}
    if given := request.given.get(GIVEN):
        # A model's file says nothing of training, and a log knows the model's name better than a file's name does.
        named = {"model_name": stated["model_name"]} if stated else {}
        stated, where = OF_MODEL | stated | given | named, "--config"
    stated |= known_flags(own, "--set")
    request = replace(
        request,
        given={} if given else _of_the_text(request.given),
        overrides={key: value for key, value in request.overrides.items() if key not in own},
    )
    recorded = {} if request.given or given else _config_beside(save)
    if where and (given or not (request.given or recorded or request.saved)):
        recorded = _config_of(DEFAULTS | stated)
    if not (recorded.get("model_type") or request.stated("model_type")):
        raise ReloomError(
            f"{save} records neither its family nor its settings, and the run has no log of its flags. "
            "Give --config the model's config.json, or MaxText's own configs/models/NAME.yml."
        )
    config = request.resolve(recorded, remarks)
    settings.block_of(model_type := config.get("model_type"))
    family = FAMILIES[str(model_type)]
    structure = _structure(family, config, has_predictions)
    flags = DEFAULTS | settings.flags_for(structure, model_type) | stated
    if flags["decoder_block"] != BLOCKS[family.model_type] and not _are_alike(flags, family):
        raise ReloomError(
            f"The config is of a {model_type}, but {where} has decoder_block={flags['decoder_block']:.40}."
        )
    losses = _losses(structure, flags)
    if request.overrides and where and losses:  # What the user sets is changed on purpose.
        unset = replace(request, overrides={}).resolve(recorded, Remarks())
        before = _losses(_structure(family, unset, has_predictions), flags)
        losses = {name: pair for name, pair in losses.items() if name in before}
    if losses:
        by = f"with the flags of {where}" if where else "however it is set"
        remarks.differ(MAXTEXT_FLAGS, f"The config is not what MaxText computes {by}:{_listed(losses)}")
    if not where:
        _judge_guesses(structure, flags, stated, remarks)
    known = frozenset(stated) | (OF_TRAINING.keys() if given and "learning_rate" in given else set())
    return Run(
        family=family, config=config, structure=structure, flags=flags, stated=known, own=own_record(save)
    )


def _of_the_text(config: Config) -> Config:
    """Gemma 3 is published with its tower, which MaxText leaves out unless it is asked for."""
    text = config.get(TEXT_CONFIG)
    if config.get("model_type") != "gemma3" or not isinstance(text, dict):
        return config
    tokens = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    return text | tokens | {"model_type": "gemma3_text"}


def _are_alike(flags: Flags, family: Family) -> bool:
    return {flags["decoder_block"], BLOCKS[family.model_type]} == {"llama2", "mistral"}


def _config_beside(save: Location) -> dict[str, Any]:
    files = (folder / "config.json" for folder in (save, save.parent))
    return next((read_json(file) for file in files if file.is_file()), {})


def _config_of(flags: Flags) -> dict[str, Any]:
    family, structure = FAMILIES[settings.model_type_of(flags)], settings.structure_of(flags)
    config = family.config(structure)
    return {key: value for key, value in config.items() if key not in structure.other or key in family.keys}


def _structure(family: Family, config: Config, has_predictions: bool) -> Structure:
    structure = family.structure(config).changed(parts=frozenset({"lm_head"}))
    layers = structure["prediction_layers"] or config.get("num_nextn_predict_layers") or 1
    return structure.changed(prediction_layers=layers if has_predictions else 0)


def _losses(structure: Structure, flags: Flags) -> Differences:
    found = settings.losses(structure, flags)
    if flags["vocab_size"] > structure["vocab_size"]:  # The further rows are padding.
        found.pop("vocab_size")
    return found


def _listed(losses: Differences) -> str:
    return describe_losses(losses).replace("but would become", "but MaxText has")


def _judge_guesses(structure: Structure, flags: Flags, stated: Flags, remarks: Remarks) -> None:
    """A config says what the model computes, and so which flags the run had, but for these."""
    block, kind = flags["decoder_block"], rope.kind_of(flags)
    guesses = []
    is_largest = (structure["hidden_size"], structure["layers"]) == _LLAMA_70B
    if kind == rope.LLAMA3 and is_largest and not stated.keys() & {"rope_type", "model_name"}:
        guesses.append(
            "MaxText's llama3.1-70b interleaves and scales its rope, and its llama3.3-70b does neither. Assuming the "
            "first; --set rope_type=llama3.1, or --set rope_type=default --set rope_scaling=null, settles it."
        )
    if kind == rope.YARN and block not in ("deepseek", "gpt_oss") and "rope_interleave" not in stated:
        guesses.append(
            "The save does not record whether YaRN rotated neighbouring rows together, as it does by default. "
            "Assuming not; --set rope_interleave=true or false settles it."
        )
    if (
        structure.tied
        and block in ("llama2", "mistral", "mixtral")
        and "normalize_embedding_logits" not in stated
    ):
        guesses.append(
            "The save does not record whether the tied logits were divided by the root of the hidden size, as they "
            "are by default. Assuming not; --set normalize_embedding_logits=true or false settles it."
        )
    remarks.differ(GUESSED_SETTING, *guesses)
