"""`reloom.verify`: runs two checkpoints on the same input, and compares them stage by stage."""

import gc
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from rich.filesize import decimal

from reloom.compare.result import as_json
from reloom.compare.sides import Reading, Side, open_sides
from reloom.compare.values import Tolerance, block_gap
from reloom.errors import ReloomError, require_count, some
from reloom.families.setting_differences import SettingDifference, setting_differences
from reloom.live.load import build, refusing
from reloom.live.memory import available_bytes
from reloom.live.verify_text import Predictions, compare_predictions, token_ids
from reloom.live.verify_trace import Trace, random_inputs, trace
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.targets import target_for
from reloom.steps import prepared
from reloom.tensor.dtypes import DType, parse_float_dtype

USUAL_TOKENS = 128
USUAL_TEXT_TOKENS = 1024
MAX_TOKENS = 1 << 17


@dataclass(frozen=True)
class Stage:
    name: str  # `embeddings`, `layer 3`, `final state`, or an output such as `logits`
    largest_error: float | None  # None if there is nothing to subtract
    diverges: bool
    problem: str = ""  # what is wrong, other than the size of the error


@dataclass(frozen=True, kw_only=True)
class Verification:
    a: Side
    b: Side
    method: str  # a sentence that says what ran
    atol: float
    rtol: float
    stages: list[Stage]
    settings: list[SettingDifference]  # those that change the arithmetic
    warnings: list[str]
    predictions: Predictions | None = None  # of two language models

    @property
    def first_divergence(self) -> str | None:
        return next((stage.name for stage in self.stages if stage.diverges), None)

    @property
    def equal(self) -> bool:
        return self.first_divergence is None

    def __bool__(self) -> bool:
        raise TypeError("A Verification has no truth value; ask for its `equal`.")

    def __repr__(self) -> str:
        return f"<Verification {'equal' if self.equal else f'diverges at {self.first_divergence}'}>"

    def as_dict(self) -> dict[str, Any]:
        return {"equal": self.equal, "first_divergence": self.first_divergence} | as_json(asdict(self))


def verify(
    a: PathLike,
    b: PathLike,
    *,
    atol: float = 1e-5,
    rtol: float = 0.0,
    tokens: int | None = None,
    text: str | None = None,
    dtype: object = "float32",
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    for_a: Reading | None = None,
    for_b: Reading | None = None,
) -> Verification:
    """Runs both checkpoints on `text`, or on random tokens. The result's `equal` says whether every stage agrees.

    Both are read by reloom and run by transformers, one after the other, on the CPU. This catches wrong
    settings and weights, but is no run of the framework that saved either. Other keywords are as for `diff`.
    """
    tolerance, run_dtype = Tolerance(atol, rtol), parse_float_dtype(dtype)
    if tokens is not None:
        require_count("--tokens", tokens, MAX_TOKENS)
    warnings: list[str] = []
    both = Reading(from_=from_, config=config, set=set, drop=drop)
    models = open_sides((a, b), both, (for_a, for_b), warnings)
    length = tokens or min(USUAL_TOKENS if text is None else USUAL_TEXT_TOKENS, *map(_longest_input, models))
    ids = None if text is None else token_ids(text, models, length, warnings)
    length = length if ids is None else ids.shape[1]
    for letter, model in zip("AB", models, strict=True):
        _require_room(letter, model, run_dtype, length)

    vocabularies = [_size(model, "vocab_size", "vocab_size") for model in models]
    if not all(vocabularies):
        raise ReloomError(
            "verify feeds tokens, but no vocab_size is recorded. `reloom diff` compares any model."
        )
    token_types = min(_size(model, "token_types", "type_vocab_size") for model in models)
    inputs = random_inputs(min(vocabularies), token_types, length)
    if ids is not None:
        inputs = {"input_ids": ids, "decoder_input_ids": ids, "attention_mask": torch.ones_like(ids)}
    classes, traces = zip(
        *(_run(letter, s, run_dtype, inputs, warnings) for letter, s in zip("AB", models, strict=True)),
        strict=True,
    )
    is_causal = ids is not None and all(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes)
    predictions = compare_predictions(traces, vocabularies, ids if is_causal else None)
    if vocabularies[0] != vocabularies[1]:
        warnings.append(f"The vocabularies differ; only the first {min(vocabularies):,} tokens are compared.")
        for found, size in zip(traces, vocabularies, strict=True):
            if "logits" in found and found["logits"].shape[-1] == size:
                found["logits"] = found["logits"][..., : min(vocabularies)]

    stages = [
        _stage(name, traces[0].get(name), traces[1].get(name), tolerance) for name in _in_order(*traces)
    ]
    settings = [setting for setting in setting_differences(*models) if setting.arithmetic]
    if settings and not any(stage.diverges for stage in stages):
        warnings.append(
            f"The two differ in {some(setting.name for setting in settings)}, though this input does not show it. "
            "More --tokens or a smaller --atol may."
        )
    method = (
        f"reloom read both, and transformers {transformers.__version__} ran them as "
        f"{' and '.join(dict.fromkeys(classes))} on the CPU, in {run_dtype.name}, on {length:,} "
        f"{'random tokens' if ids is None else 'tokens of the text'}. "
        "No other framework ran."
    )
    sides = Side.of(models[0]), Side.of(models[1])
    return Verification(
        a=sides[0],
        b=sides[1],
        method=method,
        atol=atol,
        rtol=rtol,
        stages=stages,
        settings=settings,
        warnings=warnings,
        predictions=predictions,
    )


def _size(model: Model, field: str, *keys: str) -> int:
    """It comes from the architecture, or else from the first of `keys` that the config has, and is 0 if unknown."""
    if model.architecture:
        return int(getattr(model.architecture, field))
    inner = model.config.get("text_config")
    config = {**model.config, **inner} if isinstance(inner, dict) else model.config
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0)


def _longest_input(model: Model) -> int:
    positions = _size(model, "max_positions", "max_position_embeddings", "n_positions") or USUAL_TOKENS + 2
    return positions if model.architecture else max(1, positions - 2)  # RoBERTa's positions start at two


def _require_room(letter: str, model: Model, dtype: DType, length: int) -> None:
    sizes = [tensor.size for tensor in model.tensors.values()]
    layers = _size(model, "layers", "num_hidden_layers", "n_layer", "num_layers") + 1
    per_token = 4 * layers * _size(model, "hidden_size", "hidden_size", "n_embd", "d_model")
    per_token += 4 * _size(model, "vocab_size", "vocab_size")
    # Beside the weights: the tensors in flight, a layer whose experts are being stacked, and both traces.
    needed = (sum(sizes) + 2 * max(sizes) + sum(sizes) // layers + per_token * length) * dtype.itemsize
    if needed > (available := available_bytes()):
        narrower = ", or try --dtype bf16" if dtype.itemsize > 2 else ""
        raise ReloomError(
            f"{letter} needs about {decimal(needed)} of memory to run in {dtype.name}, and {decimal(available)} "
            f"is available. Use `reloom diff`, which compares every value in constant memory{narrower}."
        )


def _run(
    letter: str, opened: Model, dtype: DType, inputs: Mapping[str, torch.Tensor], warnings: list[str]
) -> tuple[str, Trace]:
    notes: list[str] = []
    try:
        ready = prepared(opened, target_for("hf", dtype))
        notes += [warning for warning in ready.remarks.warnings if warning not in opened.remarks.warnings]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a part that both lack is then initialised alike
            model = build(opened, ready, notes, experts_implementation="eager")
            name = type(model).__name__
            with refusing(f"{name} failed on {inputs['input_ids'].shape[1]:,} tokens"):
                stages = trace(model, inputs)
    except ReloomError as refusal:
        raise ReloomError(f"{letter}: {refusal}") from refusal.__cause__
    warnings += [f"{letter}: {note}" for note in notes]
    del model
    gc.collect()  # hooks tie a model into cycles, and the next one needs its memory
    return name, stages


def _in_order(a: Trace, b: Trace) -> list[str]:
    """Gives A's stages, with each of those that only B has after the one that it follows."""
    names, place = list(a), 0
    for name in b:
        if name not in a:
            names.insert(place, name)
        place = names.index(name) + 1
    return names


def _stage(name: str, a: torch.Tensor | None, b: torch.Tensor | None, tolerance: Tolerance) -> Stage:
    if a is None or b is None:
        return Stage(name, None, True, f"only in {'B' if a is None else 'A'}")
    if a.shape != b.shape:
        return Stage(name, None, True, f"shape {list(a.shape)} against {list(b.shape)}")
    wide = torch.promote_types(a.dtype, torch.float32)
    gap = block_gap(a.to(wide).reshape(-1).numpy(), b.to(wide).reshape(-1).numpy(), tolerance)
    if broken := [letter for letter, values in (("A", a), ("B", b)) if values.isnan().any()]:
        return Stage(name, None, True, f"NaN in {' and '.join(broken)}")  # in both, it still proves nothing
    return Stage(name, gap.largest, bool(gap.count), "infinite values" if any(gap.not_finite) else "")
