"""From a run's `args` and its whole tensors, under global names, to a model. Both formats end here."""

from dataclasses import replace
from itertools import count
from typing import Any

from reloom.containers.inert import Object
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.placing import with_stored_parts
from reloom.families.plugins import all_families, family_named
from reloom.families.request import GUESSED_SETTING, Request
from reloom.families.vocabulary import held_to_tokens
from reloom.layouts.megatron.placement.names import OUTPUT_LAYER, WORD_EMBEDDINGS, schema
from reloom.layouts.megatron.placement.parameters import take_run
from reloom.layouts.megatron.placement.sharding import Ranks
from reloom.layouts.megatron.providers import namer_of, plain_args, provider_of
from reloom.layouts.megatron.settings.args import CENTRED, has_centred_norms, structure_of
from reloom.layouts.megatron.settings.caveats import judge_run
from reloom.layouts.megatron.settings.forks import hugging_face_keys, judge_fork_settings
from reloom.layouts.megatron.settings.plain_form import in_plain_form
from reloom.layouts.megatron.settings.spellings import in_usual_spelling
from reloom.layouts.megatron.settings.training import training_keys
from reloom.layouts.megatron.settings.vocabulary import held_to_the_run, recorded_size
from reloom.layouts.megatron.tables.model import REPEATED, distinct_predictions
from reloom.layouts.megatron.value_head import take_value_head, with_value_head
from reloom.layouts.plain_bert import with_token_types
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, setting
from reloom.model.differences import describe_losses
from reloom.model.family import TEXT_CONFIG, Family
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.offsets import norm_scales
from reloom.model.remarks import Remarks
from reloom.model.structure import Structure
from reloom.model.training import TRAINING_SETTING
from reloom.model.vision import VISION

_TOKEN_TYPE_EMBEDDINGS = "embedding.tokentype_embeddings.weight"
_TOWERS = ("visual.", "vision_", "vision.")
_BOOKKEEPING = (
    "args",
    "checkpoint_version",
    "iteration",
    "content_metadata",
    "num_floating_point_operations_so_far",
)


def args_in(saved: dict[Any, Any]) -> dict[str, Any]:
    args = saved.get("args")
    return in_usual_spelling(
        args.fields if isinstance(args, Object) else args if isinstance(args, dict) else {}
    )


def drop_training_state(saved: dict[Any, Any], ledger: Ledger) -> None:
    for key in saved:
        if key not in _BOOKKEEPING and not str(key).startswith("model"):
            ledger.drop(str(key), "training state, not read")


def model_from(args: Config, request: Request, ledger: Ledger, ranks: Ranks | None = None) -> Model:
    """`ranks` are those whose shards lie end to end in the ledger's tensors; None for torch_dist."""
    args = in_plain_form(args, request.optimizer)
    if WORD_EMBEDDINGS not in ledger or len(ledger.tensors[WORD_EMBEDDINGS].shape) != 2:
        raise ReloomError(f"The checkpoint has no {WORD_EMBEDDINGS} matrix, so it is neither GPT nor BERT.")
    if not describes_model(args):
        args = {}
    structure, family, config = _described(args, request, ledger) if args else given_model(request, ledger)
    if family.text and request.base:  # the run's args may know nothing of a tower
        stated = family.structure(config).settings
        structure = structure.changed(**{name: stated[name] for name in stated if name.startswith("vision")})
    tower = _lent_tower(family, structure, request.base, ledger)
    rows = ledger.tensors[WORD_EMBEDDINGS].shape[0]
    size = held_to_the_run(structure["vocab_size"], args, rows, request, ledger)
    size = held_to_tokens(size, ledger.tensors[WORD_EMBEDDINGS], config, request, ledger.remarks)
    for names in namer_of(structure).renaming.second_names.items():
        first, second = (f"{module}.weight" for module in names)
        if first in ledger and second in ledger:
            ledger.drop_duplicate(second, first, ledger.tensors[first])
    head = take_value_head(ledger, structure, ranks.tp if ranks else 1)
    if structure.tied and OUTPUT_LAYER in ledger:
        ledger.drop_duplicate(OUTPUT_LAYER, WORD_EMBEDDINGS, ledger.tensors[WORD_EMBEDDINGS])
    is_headless = head or (
        not structure.tied and ledger.remarks.dropped.get(OUTPUT_LAYER, "").startswith("--drop")
    )
    structure = structure.changed(vocab_size=size, parts=frozenset([] if is_headless else ["lm_head"]))
    structure = with_stored_parts(structure, ledger, schema(structure))
    structure = _with_stored_prediction_layers(structure, args, request, ledger)
    types = ledger.tensors.get(_TOKEN_TYPE_EMBEDDINGS)
    structure = structure.changed(token_types=types.size // structure["hidden_size"] if types else 0)
    model = take_run(ledger, structure, ranks, lambda binding: binding.roles[0] not in tower.weights)
    model = replace(
        model, weights={**model.weights, **tower.weights}, origins={**model.origins, **tower.origins}
    )
    model = with_token_types(model, ledger.remarks)
    model = with_value_head(model, head, ledger) if head else model
    if has_centred_norms(args) if args else _is_said_to_be_centred(family, request, ledger.remarks):
        model = replace(model, centred=norm_scales(model))
    judge_run(structure, args, request, ledger.remarks)
    return _in_family(model, family, config)


def _is_said_to_be_centred(family: Family, request: Request, remarks: Remarks) -> bool:
    """Megatron's tools disagree on how to store the norms of a family that has some zero-centred."""
    if family.centred and CENTRED not in request.overrides:
        remarks.differ(
            GUESSED_SETTING,
            f"The run does not record whether it stores its norms less one. Assuming so, as {family.model_type} "
            f"does; --set {CENTRED}=true or false settles it.",
        )
    return setting(request.overrides, CENTRED, bool, bool(family.centred))


def _lent_tower(family: Family, structure: Structure, base: Model | None, ledger: Ledger) -> Model:
    """Gives the base's vision tower, for a run that trained the language model alone. Otherwise a model of no
    tensors."""
    has_own = structure["vision"] and any(name.startswith(_TOWERS) for name in ledger.tensors)
    if not family.text or has_own:
        return Model(structure=None, weights={}, config={})
    if base is None:
        alone = family.text.model_type
        raise ReloomError(
            f"A {family.model_type} model has a vision tower, but the run holds a language model alone. "
            "Name the model that has the tower with --base."
            + (
                f" To export the language model, give the config of a {alone} model."
                if alone in FAMILIES
                else ""
            )
        )
    wanted = {role: slot.shape for role, slot in structure.slots.items() if role.startswith(VISION)}
    for role, shape in wanted.items():
        if role not in base.weights or base.weights[role].shape != shape:
            found = list(base.weights[role].shape) if role in base.weights else "none"
            raise ReloomError(
                f"The base's tower does not fit the run: {role} should be {list(shape)}, but it has {found}."
            )
    if (own := base.described("megatron")["hidden_size"]) != structure["hidden_size"]:
        raise ReloomError(
            f"The base's tower feeds a hidden size of {own}, but the run has {structure['hidden_size']}."
        )
    return Model(
        structure=None,
        weights={role: base.weights[role] for role in wanted},
        origins={role: base.origins[role] for role in wanted},
        config={},
    )


def describes_model(args: Config) -> bool:
    """Those of ms-swift 4 hold training options only."""
    return any(args.get(name) is not None for name in ("num_layers", "hidden_size", "num_attention_heads"))


def given_model(request: Request, ledger: Ledger) -> tuple[Structure, Family, Config]:
    """Gives what the user's settings describe, for a run that has no `args`."""
    family = family_named(request.stated("model_type"))
    if family is None:
        raise ReloomError(
            "Neither args nor a run_config.yaml describe the model. Name its Hugging Face config with --config."
        )
    overrides = {key: value for key, value in request.overrides.items() if key != CENTRED}
    config = replace(request, overrides=overrides).resolve({}, ledger.remarks)
    return family.structure(config), family, config


def _described(args: Config, request: Request, ledger: Ledger) -> tuple[Structure, Family, Config]:
    is_bert = "kind" not in provider_of(args).fixed and any(
        name.startswith("encoder.") for name in ledger.tensors
    )
    size = recorded_size(args, ledger.tensors[WORD_EMBEDDINGS].shape[0], request, ledger)
    judge_fork_settings(plain_args(args), ledger.remarks)
    structure = structure_of(args, "encoder" if is_bert else "decoder", size)
    if is_bert:
        types = ledger.tensors.get(_TOKEN_TYPE_EMBEDDINGS)
        structure = structure.changed(token_types=types.size // structure["hidden_size"] if types else 2)
    family = _nearest_family(structure, request)
    # The user's settings are in a family's keys, so they act on `structure` through what they change there.
    recorded = family.config(structure)
    more = training_keys(args, family.model_type, structure.has(Experts)) | hugging_face_keys(
        plain_args(args), request
    )
    whole = recorded | more if family.text is None else recorded | {TEXT_CONFIG: recorded[TEXT_CONFIG] | more}
    config = request.resolve(whole, ledger.remarks)
    if not is_bert and not (request.given or request.saved):
        # Absent ids would become those of the family's own tokenizer, which this run need not have used.
        config = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | config
        if family.text:  # transformers needs a row for this one, which it takes from the section.
            config[TEXT_CONFIG] = {"pad_token_id": None} | config[TEXT_CONFIG]
    before, after = family.structure(recorded).settings, family.structure(config).settings
    return (
        structure.changed(**{n: value for n, value in after.items() if before.get(n) != value}),
        family,
        config,
    )


def _nearest_family(structure: Structure, request: Request) -> Family:
    if asked := replace(request, saved={}).stated("model_type"):
        if not (family := family_named(asked)):
            raise ReloomError(f"reloom has no table for the model type {asked}.")
        return family

    def distance(family: Family) -> tuple[bool, int, bool]:
        losses = family.losses(structure)
        return (
            "the architecture" in losses,
            len(losses),
            family.model_type != request.saved.get("model_type"),
        )

    saved = str(request.saved.get("model_type", "llama"))
    if saved in FAMILIES:  # stops at the first that fits, as trying all takes a tenth of a second
        for family in (FAMILIES[saved], *FAMILIES.values()):
            if not family.losses(structure):
                return family
    return min(all_families(), key=distance)


def _with_stored_prediction_layers(
    structure: Structure, args: Config, request: Request, ledger: Ledger
) -> Structure:
    """There may be fewer than the run's own `args` say only where `--drop` took them. A published config may say
    any number."""

    def mark(depth: int) -> str:
        return f"mtp.layers.{depth}.enorm.weight"

    stored = next(depth for depth in count() if mark(depth) not in ledger)
    depths = setting(args, "mtp_num_layers", int, 0)
    kept = sum(
        mark(depth) not in ledger.remarks.dropped for depth in range(distinct_predictions(args, depths))
    )
    if kept and distinct_predictions(args, depths) < depths:
        text = (
            f"The run used its one prediction layer at {depths} depths. The output has that layer, and to train it so "
            f"again, Megatron needs mtp_num_layers={depths} and {REPEATED}."
        )
        ledger.remarks.differ(TRAINING_SETTING, text) if request.optimizer else ledger.remarks.note(text)
    if structure["prediction_layers"] > max(stored, kept) and mark(stored) not in ledger.remarks.dropped:
        ledger.remarks.note(
            f"The config has {structure['prediction_layers']} prediction layers (num_nextn_predict_layers), "
            f"but the run has {stored}, and so has the output."
        )
    return structure.changed(prediction_layers=max(stored, kept))


def _in_family(model: Model, family: Family, config: Config) -> Model:
    losses = family.losses(model.described("megatron"))
    if not losses:
        return replace(model, family=family, config=config)
    general = {
        key: value
        for key, value in config.items()
        if key not in family.keys | {"model_type", "architectures"}
    }
    obstacle = (
        f"No Hugging Face family that reloom knows computes this model. In the nearest, {family.model_type}:"
    )
    return replace(model, config=general, obstacle=obstacle + describe_losses(losses))
