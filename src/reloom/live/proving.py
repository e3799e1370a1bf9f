"""`reloom.extend.prove`: holds a family's table to the model's own code, and to a framework that never saw it."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from reloom.conversion.convert import Conversion
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.plugins import GROUP, family_named
from reloom.layouts.optimizers.order import in_stated_order
from reloom.model.family import Family
from reloom.model.model import Model
from reloom.opening.checkpoints import Opening

TOLERANCE = 5e-5
Judge = Callable[[Path, list[str], dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


def prove(
    model: transformers.PreTrainedModel, *, megatron: Judge | None = None, tp: int = 2
) -> dict[str, float]:
    """Raises AssertionError unless the table of a tiny causal language model is right. Returns each judge's error.

    The weights are replaced by random ones, in a copy. The model goes through Megatron's files at TP `tp`, and is then
    judged by transformers' own class of another family, if one computes the same. `megatron` is a further judge: given
    those files, their flags and the inputs, it returns the `logits` of the real Megatron.
    """
    family = family_named(model.config.model_type)
    _require(
        family, f"No installed package declares {model.config.model_type} under the entry point {GROUP}."
    )
    assert family
    model, errors = _randomised(model), {}
    tokens = torch.randint(model.config.vocab_size, (2, 12), generator=torch.Generator().manual_seed(1))
    wanted = _logits(model, tokens)
    with tempfile.TemporaryDirectory() as scratch:
        stored, ranks, back, twin = (Path(scratch, name) for name in ("stored", "ranks", "back", "twin"))
        model.save_pretrained(stored)
        try:
            opened = Opening().model(stored)
        except ReloomError as refusal:
            raise AssertionError(f"The model does not fit its table: {refusal}") from None
        _require(opened.structure, f"The model does not fit its table: {opened.obstacle}")
        flags = Conversion.of("megatron-legacy", tp=tp).run(stored, ranks).load_flags
        Conversion.of("hf").run(ranks, back)
        errors["its own code"] = _error(_logits(type(model).from_pretrained(back), tokens), wanted)
        if other := _twin_of(opened):
            Conversion.of("hf", set={"model_type": other.model_type}).run(ranks, twin)
            judge = transformers.AutoModelForCausalLM.from_pretrained(twin)
            errors[f"transformers' {type(judge).__name__}"] = _error(_logits(judge, tokens), wanted)
        if megatron:
            logits = megatron(ranks, flags, {"input_ids": tokens})["logits"]
            errors["Megatron"] = _error(logits[..., : wanted.shape[-1]], wanted)
    _require(
        len(errors) > 1,
        "No family of transformers computes the same, so only megatron= can judge this table.",
    )
    for name, error in errors.items():
        _require(error < TOLERANCE, f"By way of the table, the logits of {name} are off by {error:.2g}.")
    for key in _overlooked(model, family, tokens, wanted):
        _require(
            False,
            f"The config's {key} changes the logits, but not what the table reads. Give it a Key or a Usually.",
        )
    if family.parameter_order:
        names = [name for name, _ in model.named_parameters()]
        _require(
            in_stated_order(sorted(names), family.parameter_order) == names,
            "parameter_order is not that of named_parameters.",
        )
    return errors


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _randomised(model: Any) -> Any:
    """New norms and biases are all alike, and would hide a mistake."""
    model, generator = copy.deepcopy(model).float().eval(), torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_scale = tensor.ndim == 1 and name.endswith("weight")
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.2 + is_scale)
    return model


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model.eval()(tokens).logits
    return logits


def _error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found - wanted).abs().max())


def _twin_of(model: Model) -> Family | None:
    known = (family for name, family in FAMILIES.items() if name in transformers.CONFIG_MAPPING)
    return next((family for family in known if not family.losses(model.described("megatron"))), None)


def _overlooked(model: Any, family: Family, tokens: torch.Tensor, wanted: torch.Tensor) -> Iterator[str]:
    """Gives the numbers and switches that change the logits without changing the structure that the table reads."""
    config = model.config.to_dict()
    for key, value in config.items():
        if type(value) not in (bool, int, float) or key.endswith("_token_id"):
            continue
        changed = config | {key: {bool: not value, int: value * 2 + 1, float: value / 2 or 0.5}[type(value)]}
        with suppress(Exception):  # a refusal, by the table or by the model's own code
            if family.structure(changed) != family.structure(config):
                continue
            other = type(model)(type(model.config).from_dict(copy.deepcopy(changed)))
            other.load_state_dict(model.state_dict())  # other tensors are refused when they are read
            if _error(_logits(other, tokens), wanted) > TOLERANCE:
                yield key
