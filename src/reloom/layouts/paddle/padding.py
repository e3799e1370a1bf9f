"""PaddleNLP's ERNIE embeds its padding token as zeros, whatever that token's row holds."""

from dataclasses import replace

from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import WORDS
from reloom.tensor.lazy import Zeros, concat


def with_zero_padding(model: Model, token: object, remarks: Remarks) -> Model:
    structure, words = model.described("paddle"), model.weights[WORDS]
    if type(token) is not int or not -structure["vocab_size"] <= token < structure["vocab_size"]:
        return model
    token %= structure["vocab_size"]
    before, row, after = words.split([token, 1, structure["vocab_size"] - token - 1])
    if not any(block.any() for block in row.blocks()):
        return model
    if structure.tied and "lm_head" in structure.parts:
        remarks.note(
            f"PaddleNLP's ERNIE embeds the padding token, {token}, as zeros, and other frameworks as its row, "
            "which the tied LM head needs. With padding masked, the outputs at all real tokens agree."
        )
        return model
    remarks.change(f"the padding token's row, {token}, is zeroed, as PaddleNLP's ERNIE embeds it")
    zeroed = concat([before, Zeros(row.shape, row.dtype), after])
    return replace(model, weights={**model.weights, WORDS: zeroed})
