"""Holds the catalogue to the models that transformers builds, for usual configs and for ones changed at random."""

import json
import random
import re
from collections import Counter

import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from reloom.families.catalogue.blueprint import blueprint
from reloom.families.catalogue.entries import classes_of
from reloom.families.catalogue.placement import Placement
from reloom.layouts.optimizers.order import is_spared
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Zeros
from tests.sweep.tiny import config_of, for_class, usual, without_values


def changed(config, chance):
    def change(key, value):
        if isinstance(value, dict) and "model_type" in value:
            return changed(value, chance)
        if key.startswith(("output_", "return_", "_", "is_encoder_decoder")) or "token_i" in key:
            return value
        if type(value) is bool:
            return value != (chance.random() < 0.35)
        return value * 2 if type(value) is int and value > 4 and chance.random() < 0.25 else value

    kept = (key for key in config if key == "model_type" or "layer" in key or chance.random() < 0.95)
    return {key: change(key, config[key]) for key in kept}


def faults(model_type, name, stated, counts):
    """Gives what the catalogue says wrongly of one model. What it leaves open is only counted."""
    try:
        kind = getattr(transformers, name)
        with without_values():
            model = kind(for_class(kind, config_of(model_type, stated)))
    except Exception:
        counts["not built"] += 1
        return []
    made, state = blueprint(classes_of(model_type)[name], json.loads(json.dumps(stated))), model.state_dict()
    found = []
    for live, tensor in state.items():
        sides = made.shapes.get(live)
        is_vague = sides is None or None in sides or live in made.optional
        counts["tensors left open" if is_vague else "tensors"] += 1
        if live not in made.shapes and not made.knows_nothing_of(live):
            found.append(f"lacks {live}")
        elif sides is not None and [s or own for s, own in zip(sides, tensor.shape, strict=False)] != [
            *tensor.shape
        ]:
            found.append(f"{live} is {list(tensor.shape)}, not {sides}")
    idle = made.optional | {live for live in made.shapes if re.search("|".join(made.may_lack), live)}
    found += [f"invents {live}" for live in made.shapes if live not in state and live not in idle]
    found += _order_faults(model, made, counts)
    counts["models"] += 1
    counts["models with a part left open"] += any(live not in made.shapes for live in state)
    own = {
        live: tensor
        for live, tensor in state.items()
        if live not in getattr(model, "all_tied_weights_keys", ())
    }
    try:
        saved = revert_weight_conversion(model, own) if not found else {}
    except Exception:
        return found
    placement = Placement(made, {key: Zeros(tuple(tensor.shape), FLOAT32) for key, tensor in saved.items()})
    if saved and not placement.is_whole and _finds_all(model, saved, state):
        found.append(f"refuses what transformers saves: {[*placement.missing, *placement.misshapen][0]}")
    return found


def _order_faults(model, made, counts):
    """Trainer's optimizer.pt numbers the parameters in this order, in two groups."""
    built = dict(model.named_parameters(remove_duplicate=False))
    listed = [name for name in made.parameters() if name in built]
    known = set(listed)
    counts["models whose order is left open"] += any(
        p.requires_grad and n not in known for n, p in built.items()
    )
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))
    wanted = [name for name in built if name in known]
    return [
        *(
            f"lists {ours} in the place of {own}"
            for ours, own in zip(listed, wanted, strict=True)
            if ours != own
        ),
        *(f"takes {n} for untrained" for n, p in built.items() if p.requires_grad and n in made.untrained),
        *(
            f"is wrong on the decay of {n}"
            for n in wanted
            if is_spared(n, made.layer_norms) == (n in decayed)
        ),
    ]


def _finds_all(model, saved, state):
    mapping = get_model_conversion_mapping(model)
    kinds = [
        [each for each in mapping if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)
    ]
    return all(
        key in state or rename_source_key(key, *kinds, model.base_model_prefix, state)[0] in state
        for key in saved
    )


def check(model_type, seed, variants, counts: Counter):
    """Yields the faults of every class of the type, and of some variants."""
    chance, names = random.Random(f"{model_type} {seed}"), list(classes_of(model_type))
    try:
        stated = usual(model_type)
    except Exception:
        counts["types without a usual config"] += 1
        return
    cases = [(name, stated) for name in names]
    cases += [(chance.choice(names), changed(stated, chance)) for _ in range(variants if names else 0)]
    for name, config in cases:
        if found := faults(model_type, name, config, counts):
            yield f"{model_type} {name}{' changed' * (config is not stated)}: {len(found)}, as {found[0]}"
