"""From a run's `args` and its whole tensors, under global names, to a model. Both formats end here."""

from dataclasses import replace
from typing import Any

from reloom.containers.inert import Object
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.family import Family
from reloom.families.placing import take_tensors, with_stored_parts
from reloom.families.settings import Settings
from reloom.layouts.megatron.caveats import caveats
from reloom.layouts.megatron.names import OUTPUT_LAYER, WORD_EMBEDDINGS, schema
from reloom.layouts.megatron.placement import Placement
from reloom.layouts.megatron.settings import has_centred_norms, structure_of
from reloom.layouts.megatron.sharding import Ranks
from reloom.layouts.megatron.spellings import in_usual_spelling
from reloom.model.config import Config, setting
from reloom.model.differences import describe_losses
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.offsets import norm_scales
from reloom.model.roles import TOKEN_TYPES
from reloom.model.structure import Structure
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
    return in_usual_spelling(
        args.fields if isinstance(args, Object) else args if isinstance(args, dict) else {}
    )


def drop_training_state(saved: dict[Any, Any], ledger: Ledger) -> None:
    for key in saved:
        if key not in _BOOKKEEPING and not str(key).startswith("model"):
            ledger.drop(str(key), "training state, not read")


def model_from(args: Config, settings: Settings, ledger: Ledger, ranks: Ranks | None = None) -> Model:
    """`ranks` are those whose shards lie end to end in the ledger's tensors; None for torch_dist."""
    if WORD_EMBEDDINGS not in ledger or len(ledger.tensors[WORD_EMBEDDINGS].shape) != 2:
        raise ReloomError(f"The checkpoint has no {WORD_EMBEDDINGS} matrix, so it is neither GPT nor BERT.")
    structure, family, config = _described(args, settings, ledger) if args else given_model(settings, ledger)
    if structure.tied and OUTPUT_LAYER in ledger:
        ledger.drop_duplicate(OUTPUT_LAYER, WORD_EMBEDDINGS, ledger.tensors[WORD_EMBEDDINGS])
    structure = with_stored_parts(structure.changed(parts=frozenset(["lm_head"])), ledger, schema(structure))
    structure = _with_stored_prediction_layers(structure, ledger)
    types = ledger.tensors.get(_TOKEN_TYPE_EMBEDDINGS)
    structure = structure.changed(token_types=types.size // structure["hidden_size"] if types else 0)
    placement = Placement(structure, ranks or Ranks(1, 1, 1, 1), is_local=True, is_dist=ranks is None)
    model = take_tensors(
        ledger, placement.bindings, structure, padded_vocabulary=True, unpack=placement.unpack
    )
    model = _with_token_types(model, structure, ledger)
    if has_centred_norms(args) if args else family.centred:
        model = replace(model, centred=norm_scales(model))
    if family.centred and not args:
        ledger.warnings.append(
            f"The run does not record its norms' form. As in {family.model_type}, it is zero-centred."
        )
    ledger.warnings += caveats(structure)
    if _drops_tokens(args):
        ledger.warnings.append(
            "The run's experts had a capacity, and dropped tokens past it. The output has none."
        )
    return _in_family(model, family, config)


def _drops_tokens(args: Config) -> bool:
    capacities = (args.get("moe_expert_capacity_factor"), args.get("moe_expert_rank_capacity_factor"))
    return any(isinstance(capacity, int | float) and capacity > 0 for capacity in capacities)


def given_model(settings: Settings, ledger: Ledger) -> tuple[Structure, Family, Config]:
    """What the user's settings describe, for a run that has no `args`."""
    family = FAMILIES.get(str(settings.stated("model_type")))
    if family is None:
        raise ReloomError(
            "The checkpoint has neither args nor run_config.yaml. Name the model's Hugging Face config with --config."
        )
    config = settings.resolve({}, ledger)
    return family.structure(config), family, config


def _described(args: Config, settings: Settings, ledger: Ledger) -> tuple[Structure, Family, Config]:
    is_bert = any(name.startswith("encoder.") for name in ledger.tensors)
    structure = structure_of(args, "encoder" if is_bert else "decoder", _vocab_size(args, settings, ledger))
    if is_bert:
        types = ledger.tensors.get(_TOKEN_TYPE_EMBEDDINGS)
        structure = structure.changed(token_types=types.size // structure["hidden_size"] if types else 2)
    family = _nearest_family(structure, settings)
    # The user's settings are in a family's keys, so they act on `structure` through what they change there.
    recorded = family.config(structure)
    config = settings.resolve(recorded, ledger)
    if not is_bert and not (settings.given or settings.saved):
        # Absent ids would become those of the family's own tokenizer, which this run need not have used.
        config = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | config
    before, after = family.structure(recorded).settings, family.structure(config).settings
    return (
        structure.changed(**{n: value for n, value in after.items() if before.get(n) != value}),
        family,
        config,
    )


def _nearest_family(structure: Structure, settings: Settings) -> Family:
    if asked := replace(settings, saved={}).stated("model_type"):
        if str(asked) not in FAMILIES:
            raise ReloomError(f"reloom has no table for the model type {asked}.")
        return FAMILIES[asked]

    def distance(family: Family) -> tuple[bool, int, bool]:
        losses = family.losses(structure)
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


def _with_stored_prediction_layers(structure: Structure, ledger: Ledger) -> Structure:
    """Fewer than `args` say only where `--drop` took them."""
    layers = range(structure["prediction_layers"])
    return structure.changed(
        prediction_layers=sum(f"mtp.layers.{n}.eh_proj.weight" not in ledger.dropped for n in layers)
    )


def _with_token_types(model: Model, structure: Structure, ledger: Ledger) -> Model:
    if structure.kind != "encoder" or structure["token_types"]:
        return model
    ledger.changes.append("a token-type table of zeros stands in for none, since every other BERT needs one")
    zeros = Zeros((2, structure["hidden_size"]), model.dtype or FLOAT32)
    return replace(
        model,
        structure=structure.changed(token_types=2),
        weights={**model.weights, TOKEN_TYPES: zeros},
        origins={**model.origins, TOKEN_TYPES: ()},
    )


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
