"""The options of both Megatron layouts."""

import re
from collections.abc import Sequence

from reloom.errors import ReloomError
from reloom.layouts.options import PAD_VOCAB_MULTIPLE, Option, choice, count, switch


def _parse_stage_layers(flag: str, counts: str | Sequence[int]) -> tuple[int, ...]:
    words = counts.replace(",", " ").split() if isinstance(counts, str) else list(map(str, counts))
    if not words or not all(re.fullmatch("[0-9]{1,6}", word) for word in words):
        raise ReloomError(f"{flag} {counts} is not a list of layer counts such as 1,3,2.", code="usage")
    return tuple(map(int, words))


OPTIONS = (
    PAD_VOCAB_MULTIPLE,
    count("tp", "Tensor-parallel size."),
    count("pp", "Pipeline stages."),
    count("vpp", "Virtual stages per rank."),
    count("ep", "Expert-parallel size."),
    count("etp", "Expert tensor-parallel size [TP]."),
    Option("stage_layers", "1,3,2", "Layers in each stage.", _parse_stage_layers),
    choice(
        "impl", ("transformer_engine", "local"), "Use the names of transformer_engine (default) or local."
    ),
    switch("grouped_gemm", "Use the names of grouped experts."),
    choice(
        "for_",
        ("megatron-lm", "bridge", "ms-swift", "slime", "verl"),
        "Who will load it: megatron-lm (default), bridge, ms-swift, slime or verl.",
    ),
)
GLOBAL_BATCH_SIZE = count(
    "global_batch_size", "With --optimizer: the samples in a step, if the source does not record its samples."
)
