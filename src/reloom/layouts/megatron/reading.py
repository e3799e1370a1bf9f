"""From a run's `args` and its whole tensors, under global names, to a model. Both formats end here."""

from dataclasses import fields, replace
from typing import Any

from reloom.containers.inert import Object
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.family import Family
from reloom.families.placing import take_tensors, with_stored_parts
from reloom.families.settings import Settings
from reloom.layouts.megatron.args_reading import architecture_of, has_zero_centred_norms
from reloom.layouts.megatron.caveats import caveats
from reloom.layouts.megatron.names import OUTPUT_LAYER, WORD_EMBEDDINGS, Naming, layer_prefix, schema
from reloom.model.architecture import Architecture, describe_losses
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.roles import TOKEN_TYPES, is_norm_weight
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Zeros

_TOKEN_TYPE_EMBEDDINGS = "embedding.tokentype_embeddings.weight"
_BOOKKEEPING = (
    "args",
    "checkpoint_version",
    "iteration",
    "content_metadata",
    "num_floating_point_operations_so_far",
)


def args_in(saved: dict[Any, Any]) -> dict[str, Any]:
    """The `args` of a rank's file or of a common state; empty if it has none."""
    args = saved.get("args")
    return args.fields if isinstance(args, Object) else args if isinstance(args, dict) else {}


def drop_training_state(saved: dict[Any, Any], ledger: Ledger) -> None:
    for key in saved:
        if key not in _BOOKKEEPING and not str(key).startswith("model"):
            ledger.drop(str(key), "training state, not read")


def model_from(args: Config, settings: Settings, ledger: Ledger) -> Model:
    if WORD_EMBEDDINGS not in ledger or len(ledger.tensors[WORD_EMBEDDINGS].shape) != 2:
        raise ReloomError(f"The checkpoint has no {WORD_EMBEDDINGS} matrix, so it is neither GPT nor BERT.")
    arch, family, config = _described(args, settings, ledger) if args else given_model(settings, ledger)
    table = schema(arch.kind, Naming())
    if arch.tied and OUTPUT_LAYER in ledger:
        ledger.drop_duplicate(OUTPUT_LAYER, WORD_EMBEDDINGS, ledger.tensors[WORD_EMBEDDINGS])
    arch = with_stored_parts(replace(arch, parts=frozenset(["lm_head"])), ledger, table)
    arch = _with_stored_prediction_layers(arch, ledger)
    types = ledger.tensors.get(_TOKEN_TYPE_EMBEDDINGS)
    stored = replace(arch, token_types=types.size // arch.hidden_size if types else 0)
    model = take_tensors(
        ledger,
        table.bind(stored, "megatron"),
        stored,
        padded_vocabulary=True,
        names=lambda binding: [layer_prefix(binding, arch) + name for name in binding.spellings],
    )
    model = _with_token_types(model, stored, ledger)
    if has_zero_centred_norms(args):
        model = _with_one_added(model, ledger)
    ledger.warnings += caveats(arch)
    if _drops_tokens(args):
        ledger.warnings.append(
            "The run's experts had a capacity, and dropped tokens past it. The output has none."
        )
    return _in_family(model, family, config)


def _drops_tokens(args: Config) -> bool:
    capacities = (args.get("moe_expert_capacity_factor"), args.get("moe_expert_rank_capacity_factor"))
    return any(isinstance(capacity, int | float) and capacity > 0 for capacity in capacities)


def given_model(settings: Settings, ledger: Ledger) -> tuple[Architecture, Family, Config]:
    """What the user's settings describe, for a run that has no `args`."""
    family = FAMILIES.get(str(settings.stated("model_type")))
    if family is None:
        raise ReloomError(
            "The checkpoint has neither args nor run_config.yaml. Name the model's Hugging Face config with --config."
        )
    config = settings.resolve({}, ledger)
    return family.architecture(config), family, config


def _described(args: Config, settings: Settings, ledger: Ledger) -> tuple[Architecture, Family, Config]:
    is_bert = any(name.startswith("encoder.") for name in ledger.tensors)
    arch = architecture_of(args, is_bert, _vocab_size(args, settings, ledger))
    if is_bert:
        types = ledger.tensors.get(_TOKEN_TYPE_EMBEDDINGS)
        arch = replace(arch, token_types=types.size // arch.hidden_size if types else 2)
    family = _nearest_family(arch, settings)
    # The user's settings are in a family's keys, so they act on `arch` through what they change there.
    recorded = family.config(arch)
    config = settings.resolve(recorded, ledger)
    if not is_bert and not (settings.given or settings.saved):
        # Absent ids would become those of the family's own tokenizer, which this run need not have used.
        config = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | config
    before, after = family.architecture(recorded), family.architecture(config)
    names = [
        entry.name for entry in fields(arch) if getattr(before, entry.name) != getattr(after, entry.name)
    ]
    return replace(arch, **{name: getattr(after, name) for name in names}), family, config


def _nearest_family(arch: Architecture, settings: Settings) -> Family:
    if asked := replace(settings, saved={}).stated("model_type"):
        if str(asked) not in FAMILIES:
            raise ReloomError(f"reloom has no table for the model type {asked}.")
        return FAMILIES[asked]

    def distance(family: Family) -> tuple[bool, int, bool]:
        losses = family.losses(arch)
        return (
            "the architecture" in losses,
            len(losses),
            family.model_type != settings.saved.get("model_type"),
        )

    return min(FAMILIES.values(), key=distance)


def _vocab_size(args: Config, settings: Settings, ledger: Ledger) -> int:
    rows = ledger.tensors[WORD_EMBEDDINGS].shape[0]
    tokenizer = setting(args, "tokenizer_type", str, "")
    # A tokenizer that is read from a file ignores --vocab-size.
    recorded = (
        setting(args, "vocab_size", int, 0)
        if tokenizer.startswith(("Null", "TikToken")) or not tokenizer
        else 0
    )
    if settings.stated("vocab_size") is not None:
        return recorded or setting({"vocab_size": settings.stated("vocab_size")}, "vocab_size", int)
    if not recorded:
        ledger.warnings.append(
            f"The run does not record its vocabulary's size, so all {rows:,} rows are kept, padding included. "
            "--set vocab_size=N settles it."
        )
    elif tokenizer == "NullTokenizer" and recorded < rows:
        ledger.warnings.append(
            f"Up to Megatron 0.16, NullTokenizer adds an end-of-document token to its {recorded:,}. "
            f"If the run used it, keep its row with --set vocab_size={recorded + 1}."
        )
    return recorded or rows


def _with_stored_prediction_layers(arch: Architecture, ledger: Ledger) -> Architecture:
    """Fewer than `args` say only where `--drop` took them."""
    kept = sum(
        f"mtp.layers.{layer}.eh_proj.weight" not in ledger.dropped for layer in range(arch.prediction_layers)
    )
    return replace(arch, prediction_layers=kept)


def _with_token_types(model: Model, arch: Architecture, ledger: Ledger) -> Model:
    if arch.kind != "encoder" or arch.token_types:
        return model
    ledger.changes.append("a token-type table of zeros stands in for none, since every other BERT needs one")
    zeros = Zeros((2, arch.hidden_size), model.dtype or FLOAT32)
    return replace(
        model,
        architecture=replace(arch, token_types=2),
        tensors={**model.tensors, TOKEN_TYPES: zeros},
        origins={**model.origins, TOKEN_TYPES: ()},
    )


def _with_one_added(model: Model, ledger: Ledger) -> Model:
    # In float32: next to one, 16 bits would round most of a small weight away.
    norms = {
        role: affine(tensor, model.origins[role][0], shift=1.0, dtype=FLOAT32)
        for role, tensor in model.tensors.items()
        if is_norm_weight(role)
    }
    ledger.changes.append(f"one added to {len(norms):,} zero-centred norm weights, in float32")
    return replace(model, tensors={**model.tensors, **norms}, zero_centred_norms=True)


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
