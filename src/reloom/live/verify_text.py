"""`verify` on the user's text: its tokens, and how far two language models' predictions lie apart."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from reloom.containers.text import json_bytes
from reloom.errors import ReloomError
from reloom.live.load import refusing
from reloom.live.verify_trace import Trace
from reloom.model.model import Model
from reloom.model.tokens import TOKENIZER_FILES

_LETTERS_PER_TOKEN = 32  # So much of a long text is enough to fill the input.
_POSITIONS_AT_ONCE = 64


@dataclass(frozen=True)
class Predictions:
    positions: int
    kl_divergence: float  # of B from A in nats, as the mean over the positions
    largest_kl_divergence: float
    top_token_agreement: float
    losses: tuple[float, float] | None  # A's and B's on the text, if they predict its next token


def token_ids(text: str, models: Sequence[Model], length: int, warnings: list[str]) -> torch.Tensor:
    start = text[: length * _LETTERS_PER_TOKEN]
    found = [_encoded(start, model) for model in models if model.tokens.has_vocabulary]
    if not found:
        raise ReloomError(
            "--text needs a tokenizer, and neither checkpoint has one. --config brings one along."
        )
    if found[0][:length] != found[-1][:length]:
        raise ReloomError(
            "A and B split this text into different tokens, so their outputs cannot be compared."
        )
    if len(found[0]) < 2:
        raise ReloomError("--text must be at least two tokens long.", code="usage")
    if len(found[0]) > length or start != text:
        warnings.append(
            f"Only the text's first {min(length, len(found[0])):,} tokens are used. --tokens takes more."
        )
    return torch.tensor([found[0][:length]])


def _encoded(text: str, model: Model) -> list[int]:
    with tempfile.TemporaryDirectory() as folder, refusing("Its tokenizer cannot be used"):
        for name in TOKENIZER_FILES.intersection(model.companions):
            Path(folder, name).write_bytes(model.companions[name].read().tobytes())
        Path(folder, "config.json").write_bytes(json_bytes(model.hf_config()))
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return list(tokenizer(text, verbose=False)["input_ids"])


def compare_predictions(
    traces: Sequence[Trace], sizes: Sequence[int], ids: torch.Tensor | None
) -> Predictions | None:
    """The divergence is over the tokens that both have. Each loss is over that model's whole vocabulary."""
    logits = [trace["logits"][0] for trace in traces if "logits" in trace]
    if [each.shape[1:] for each in logits] != [(size,) for size in sizes] or len(logits[0]) != len(logits[1]):
        return None
    divergences, same = [], 0
    for pair in zip(
        *(torch.split(each[:, : min(sizes)], _POSITIONS_AT_ONCE) for each in logits), strict=True
    ):
        a, b = (part.double().log_softmax(-1) for part in pair)
        divergences.append(torch.where(a.isneginf(), 0, a.exp() * (a - b)).sum(-1).clamp(min=0))
        same += int((a.argmax(-1) == b.argmax(-1)).sum())
    divergence, losses = torch.cat(divergences), None
    if ids is not None:
        first, second = (
            float(torch.nn.functional.cross_entropy(each[:-1].float(), ids[0, 1:])) for each in logits
        )
        losses = first, second
    count = len(divergence)
    return Predictions(count, float(divergence.mean()), float(divergence.max()), same / count, losses)
