"""Turns a stack's layers into one program for the native kernels.

`describe` reads a layer as it is now. The program depends on such descriptions alone, so it is cached by them.
"""

import functools
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

from torch import nn

from reloom.fusion.fast_operators import rms_settings, weight_and_bias
from reloom.fusion.layer_parts import Block
from reloom.kernels import int8
from reloom.kernels.operands import Linear, Matrix, Norm, Operands, is_plain
from reloom.kernels.program import Features, Program
from reloom.native import abi
from reloom.native.library import Unsupported


class Half(NamedTuple):
    """Holds what surrounds attention, or the feed-forward's activation."""

    norm: Norm | None  # before the half if `norm_first`, or else after its sum
    inputs: tuple[Linear, ...]
    output: Linear
    output_norm: Norm | None
    output_gain: int


class Layer(NamedTuple):
    attention: Half
    feed_forward: Half
    norm_first: bool
    activation: str
    head_size: int
    scale: float
    head_norms: tuple[Norm | None, ...]
    rotation: Literal["halves", "pairs", "pairs, values too"] | None


class Wiring(NamedTuple):
    """Holds the names of the tensors that one layer reads and writes, besides the hidden states."""

    spans: Hashable
    angles: tuple[Hashable, Hashable] | None
    score_terms: tuple[tuple[str, Hashable], ...]
    cache: tuple[Hashable, Hashable] | None


class Embeddings(NamedTuple):
    tables: tuple[tuple[str, Matrix], ...]  # Each has the name of its ids, and their rows are summed.
    norm: Norm | None


def describe(block: Block, operands: Operands) -> Layer:
    shape = block.shape
    if block.is_sensitive and operands.format == abi.INT8:
        operands = operands.unrounded()
    if block.fused_activation is None:
        raise Unsupported(f"they lack the activation {type(block.activation).__name__}")

    outliers = _outliers(block) if operands.format == abi.INT8 else None

    def half(norm: nn.Module, inputs: list[nn.Linear], output: nn.Linear, number: int) -> Half:
        linears = tuple([operands.linear(*weight_and_bias(each), outliers=outliers) for each in inputs])
        if number and shape.joined_gate:
            wide = linears[0].matrix.outputs // 2
            linears = linears[0].rows(0, wide), linears[0].rows(wide, wide)
        last = operands.linear(*weight_and_bias(output))
        after = describe_norm(block.output_norms[number], operands) if shape.output_norms else None
        gain = operands.vector(block.gains[number].lambda1, last.matrix.outputs) if shape.output_gains else 0
        return Half(describe_norm(norm, operands), linears, last, after, gain)

    ups = block.up.modules if block.ungated is None else block.up.modules + block.ungated.modules
    rotation: Any = "halves" if shape.positions == "rope" else None
    if shape.positions == "rotary":
        rotation = "pairs, values too" if block.attention.rotary_value else "pairs"
    return Layer(
        half(block.attention_norm, block.qkv.modules, block.attention_out.modules[0], 0),
        half(block.feed_forward_norm, ups, block.down.modules[0], 1),
        shape.norm_first,
        block.fused_activation,
        block.head_size,
        block.scale,
        tuple([describe_norm(each, operands) for each in block.head_norms]),
        rotation,
    )


def _outliers(block: Block) -> int8.Outliers:
    """Gives the features of the hidden states that int8 spares."""
    norms: list[Any] = [
        each for each in (block.attention_norm, block.feed_forward_norm) if type(each) is not nn.Identity
    ]
    gains = [
        each.weight if type(each) is nn.LayerNorm else each.weight + rms_settings(each)[2]
        for each in norms
        if each.weight is not None
    ]
    if any(not is_plain(each) or each.shape != block.up.modules[0].weight.shape[1:] for each in gains):
        raise Unsupported("a gain is not a plain CPU vector of the hidden size")
    return int8.outliers_by_gain(gains) if gains else ()


def describe_norm(module: Any, operands: Operands) -> Norm | None:
    if type(module) is nn.Identity:
        return None
    if type(module) is nn.LayerNorm:
        if len(module.normalized_shape) != 1:
            raise Unsupported("a norm spans several axes")
        return operands.norm(module.normalized_shape[0], *weight_and_bias(module), module.eps, True, 0.0)
    gain, epsilon, offset = rms_settings(module)
    return operands.norm(gain.numel(), gain, None, epsilon, False, offset)


@functools.lru_cache(maxsize=256)
def program_for(
    width: int, layers: tuple[Layer, ...], wirings: tuple[Wiring, ...], embeddings: Embeddings | None = None
) -> Program:
    """Goes from the tensor "hidden", or from the ids that `embeddings` names, to the tensor "result"."""
    program = Program()
    hidden, spare = program.space("hidden", width), program.space("spare", width)
    if embeddings is None:
        program.load("hidden", width)
    else:
        for number, (ids, table) in enumerate(embeddings.tables):
            program.embed(table, ids, hidden, adds=number > 0)
        if embeddings.norm:
            program.norm(embeddings.norm, hidden, hidden)
    for layer, wiring in zip(layers, wirings, strict=True):
        for half in layer.attention, layer.feed_forward:
            x = program.norm(half.norm, hidden, spare) if layer.norm_first and half.norm else hidden
            x = program.input_for(half.inputs[0], x)
            attends = half is layer.attention
            x = _attention(program, layer, wiring, x) if attends else _widened(program, layer, x)
            x = program.input_for(half.output, x)
            if half.output_norm:
                program.norm(half.output_norm, program.product(half.output, x, spare), spare, plus=hidden)
            else:
                program.product(half.output, x, spare, gain=half.output_gain, plus=hidden)
            hidden, spare = spare, hidden
            if half.norm and not layer.norm_first:
                program.norm(half.norm, hidden, hidden)
    program.store(hidden, "result")
    return program.finished()


def _attention(program: Program, layer: Layer, wiring: Wiring, x: Features) -> Features:
    linears = layer.attention.inputs
    joined, offset = program.space("qkv", sum(each.matrix.outputs for each in linears)), 0
    for linear in linears:
        offset += program.product(linear, x, joined.part(offset, linear.matrix.outputs)).width
    query_width = layer.attention.output.matrix.inputs
    key_width = (joined.width - query_width) // 2
    queries, keys = joined.part(0, query_width), joined.part(query_width, key_width)
    for norm, heads in zip(layer.head_norms, (queries, keys), strict=False):
        if norm:
            program.norm(norm, heads, heads)
    if wiring.angles:
        cosines, sines = (program.load(name, layer.head_size) for name in wiring.angles)
        turned = joined if layer.rotation == "pairs, values too" else joined.part(0, query_width + key_width)
        program.rotate(turned, cosines, sines, adjacent=layer.rotation != "halves")
    if wiring.cache:
        program.store(keys, wiring.cache[0])
        program.store(joined.part(query_width + key_width, key_width), wiring.cache[1])
    mixed = program.space("mixed", query_width)
    return program.attend(
        joined,
        mixed,
        layer.head_size,
        layer.scale,
        linears[0].matrix.format,
        wiring.spans,
        **dict(wiring.score_terms),
    )


def _widened(program: Program, layer: Layer, x: Features) -> Features:
    activated, *ungated = layer.feed_forward.inputs
    wide = activated.matrix.outputs
    times = program.product(ungated[0], x, program.space("ungated", wide)) if ungated else None
    return program.product(activated, x, program.space("wide", wide), layer.activation, times=times)
