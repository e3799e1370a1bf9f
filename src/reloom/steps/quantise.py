"""`--quantize` and `--like`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import mod

import numpy as np

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.hf_names import hf_named, read_hf_names
from reloom.families.own_names import placement_of
from reloom.families.plugins import family_named
from reloom.layouts.hf.reading import stored_tensors
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.tokens import mapping
from reloom.quant import RECIPES, SCHEME, dequantise, format_of
from reloom.quant.base import Encoded, Form, Quantised, Recipe, Tensors
from reloom.quant.block_fp8 import BlockFp8
from reloom.quant.projections import usual_projections
from reloom.quant.scaling import measured_error
from reloom.steps.base import Target
from reloom.storage.location import Location
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOATS
from reloom.tensor.lazy import Tensor

MISREAD = Difference(
    "misread-form",
    "Some loader misreads the quantised form: a short last block, NVFP4 experts, FP8 experts in a stack, "
    "or a matrix that transformers splits or joins.",
    "Give `--quantize fp8` or `int4` instead, or accept it if your engine reads the form.",
)

_MAY_BE_SHARED = re.compile(r"(lm_head|.*\.[0-9]+\.(embed_tokens|shared_head\.head))\.weight")
_REPACKED = "is split or joined as transformers loads it, which loses its scales. --quantize spares it."
_SAMPLED_TENSORS = 512
_SAMPLE = (128, 256)


def quantise(model: Model, target: Target) -> Model:
    method, like = target.options.quantize, target.options.like
    if not (method or like):
        return model
    if model.training:
        raise ReloomError("--optimizer keeps the master weights, so they cannot be quantised.", code="usage")
    plain, config = {name: tensor for name, (tensor, _) in hf_named(model).items()}, model.hf_config()
    repacked = _repacked(model)
    recipe = (
        _recipe_like(like, method, plain)
        if like
        else _usual_recipe(str(method), plain, config, repacked, model.remarks)
    )
    if not recipe.forms:
        raise ReloomError("None of the model's tensors is one that this scheme quantises.")
    encoded = {}
    among = cache(lambda form: form.among(plain))  # Peers get one form, and so find their common scale once.
    for name, form in recipe.forms.items():
        if (
            (tensor := plain[name]).dtype not in FLOATS
            or not tensor.size
            or len(tensor.shape) not in form.axes
        ):
            raise ReloomError(
                f"{name} is {tensor.dtype.name} {list(tensor.shape)}, which this scheme has no form for."
            )
        encoded[name] = among(form).encode(name, tensor)
    for name, form in recipe.forms.items():
        if misreading := _REPACKED if name in repacked else form.misreading(name, plain[name].shape):
            model.remarks.differ(MISREAD, f"{name} {misreading}")
            break
    stored = [name for name in repacked if name in plain]
    if len(stored) > len(repacked) - len(stored) and "pack" in str(recipe.scheme.get("format")):
        model.remarks.differ(
            MISREAD,
            f"transformers 5.27 fails to join {stored[0]} in a model of 4 bits. It reads --quantize fp8.",
        )
    if target.may_read:
        _record_error(recipe, plain, encoded, model.remarks)
    ledger = Ledger()
    ledger.add(plain | {name: each.values for name, each in encoded.items()})
    weights = read_hf_names(ledger, config, by_name=model.structure is None).weights
    if lost := [role for role in model.weights if role not in weights]:
        raise ReloomError(f"Quantised, the model would not read back with {some(lost)}.")
    quantised = Quantised(recipe, plain, {name: each.stored for name, each in encoded.items()})
    return replace(model, weights={role: weights[role] for role in model.weights}, quantised=quantised)


def _repacked(model: Model) -> list[str]:
    """Names the matrices that transformers splits or joins as it loads them, before and after. Experts are not
    among them, since it knows how to stack their scales."""
    if model.structure and model.family:
        if all(rule.stacked for rule in model.family.live_rules):
            return []
        stored, live = (
            {roles: name for name, (_, roles) in hf_named(model, each).items()} for each in (False, True)
        )
        names = [(stored | live)[roles] for roles in stored.keys() ^ live.keys()]
    else:
        groups = placement.groups.values() if (placement := placement_of(model)) else ()
        names = [name for group in groups for name in (*group.stored, *group.shapes)]
    return sorted(name for name in names if name.endswith(".weight") and ".experts." not in name)


def _usual_recipe(
    method: str, tensors: Tensors, config: Config, repacked: Sequence[str], remarks: Remarks
) -> Recipe:
    if family := family_named(model_type := config.get("model_type")):
        usual = family.quantised
    else:  # Without a table, a tower cannot be told from the language model.
        usual = {} if {"vision_config", "audio_config"} & config.keys() else {"fp8": ()}
    if (kind := "mxfp4" if method == "mxfp4" else "fp8") not in usual:  # The others spare what FP8 does.
        raise ReloomError(
            f"reloom knows no form in which a {model_type} is loaded as {method}. "
            f"Use {' or '.join([*(f'--quantize {name}' for name in usual), '--like MODEL'])}."
        )
    if left := [name for name in usual_projections(tensors, usual[kind])[0] if name in repacked]:
        remarks.note(f"transformers would lose the scales of {some(left, 1)}, so those are not quantised.")
    spared = [*usual[kind], *(f"{name.removesuffix('.weight')}*" for name in repacked if left)]
    recipe = RECIPES[method](tensors, spared)
    # Engines join query, key and value, and gate and up, and then lay one grid of blocks over the whole.
    for name, form in recipe.forms.items():
        if isinstance(form, BlockFp8) and any(map(mod, tensors[name].shape[-2:], form.block)):
            remarks.note(
                f"{name} is {list(tensors[name].shape)}, which blocks of {form.block[0]} do not fill. So that every "
                "engine reads the model rightly, it gets a scale for each row, as with --quantize fp8-row."
            )
            return RECIPES["fp8-row"](tensors, spared)
    return recipe


def _recipe_like(folder: Location, method: str | None, tensors: Tensors) -> Recipe:
    """None of the weights in `folder` is read."""
    if not (folder / "config.json").is_file():
        raise ReloomError(
            f"--like {folder} is no Hugging Face folder: it has no config.json.", code="not_found"
        )
    config = read_json(folder / "config.json")
    if not isinstance(scheme := config.get(SCHEME) or mapping(config.get("text_config")).get(SCHEME), dict):
        raise ReloomError(f"--like {folder} is not quantised.")
    if method not in (None, theirs := scheme.get("quant_method")):
        raise ReloomError(f"--quantize is {method}, but --like names a model in {theirs}.", code="usage")
    stored, decoded = stored_tensors(folder), Ledger()
    decoded.add(stored)
    try:
        dequantise(decoded, {SCHEME: scheme})
        if dropped := decoded.remarks.dropped:
            raise ReloomError(f"It has {some(dropped, 1)}, which need calibration data.")
        forms = {
            name: format_of(scheme).form_of(name, decoded.tensors[name], stored, scheme)
            for name in tensors
            if name in decoded and decoded.tensors[name] is not stored.get(name)
        }
    except ReloomError as refusal:
        raise ReloomError(
            f"--like {folder} is in a form that reloom does not write. {refusal}", code=refusal.code
        ) from None
    for name in forms:  # bitsandbytes turns GPT-2's matrices as it quantises them.
        if decoded.tensors[name].shape[::-1] == tensors[name].shape != decoded.tensors[name].shape:
            raise ReloomError(f"--like {folder} holds {name} transposed, which reloom does not write.")
    matrices = (name for name, tensor in tensors.items() if len(tensor.shape) > 1)
    # The head may be tied there, and a prediction layer may lack its copies of the embedding and the head.
    if undecided := [name for name in matrices if name not in decoded and not _MAY_BE_SHARED.fullmatch(name)]:
        raise ReloomError(f"--like {folder} is another kind of model: it has no {some(undecided)}.")
    return Recipe(forms, scheme, {key: config[key] for key in format_of(scheme).config_keys if key in config})


def _record_error(recipe: Recipe, plain: Tensors, encoded: Mapping[str, Encoded], remarks: Remarks) -> None:
    sampled = list(encoded)[:: len(encoded) // (_SAMPLED_TENSORS + 1) + 1]
    error, worst = max(
        (_error(*_sample(recipe.forms[name], name, plain[name], encoded[name])), name) for name in sampled
    )
    labels = " and ".join(dict.fromkeys(form.label for form in recipe.forms.values()))
    done = f"{len(encoded):,} tensors quantised to {labels}, with a worst"

    def over_all_values() -> str | None:
        errors = [(measured_error(each.measured), name) for name, each in encoded.items()]
        known = [(error, name) for error, name in errors if error is not None]
        return (
            "{} relative error of {:.1%}, in {}".format(done, *max(known))
            if len(known) == len(errors)
            else None
        )

    remarks.change(f"{done} sampled relative error of {error:.1%}, in {worst}", over_all_values)


def _sample(form: Form, name: str, source: Tensor, encoded: Encoded) -> tuple[Tensor, Tensor]:
    """A scale for a whole matrix would take a pass over it, so there the first rows get one of their own."""
    if len(source.shape) != 2 or not any(t.size == 1 and t.inputs() for t in encoded.stored.values()):
        return source, encoded.values
    rows = source.narrow(0, 0, min(source.shape[0], _SAMPLE[0]))
    return rows, form.encode(name, rows).values


def _error(source: Tensor, result: Tensor) -> float:
    """Gives the length of the difference over that of the source, in the first corner of the first matrix."""
    sizes = (1,) * (len(source.shape) - 2) + tuple(map(min, source.shape[-2:], _SAMPLE))
    after, before = (
        cast(t.window((0,) * len(sizes), sizes), FLOAT32, "").read().astype(float) for t in (result, source)
    )
    return float(np.linalg.norm(after - before) / (np.linalg.norm(before) or 1))
