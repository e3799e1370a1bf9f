"""torch's commonest layers. Following their own code gives the same shapes, in far longer formulas."""

from functools import partial

from torch import nn

from tracing.values import Array, branch, formula, put


def _fill(module, shape, bias, bias_shape, **more):
    made = {"weight": Array(shape, True), "bias": branch(bias, lambda: Array(bias_shape, True), lambda: None)}
    for name, value in (made | more).items():
        put(module.attributes, name, value, module.born)


def _linear(module, in_features, out_features, bias=True, *_, **__):
    sizes = {"in_features": in_features, "out_features": out_features}
    _fill(module, (out_features, in_features), bias, (out_features,), **sizes)


def _embedding(module, num_embeddings, embedding_dim, padding_idx=None, *_, **__):
    sizes = {"num_embeddings": num_embeddings, "embedding_dim": embedding_dim, "padding_idx": padding_idx}
    _fill(module, (num_embeddings, embedding_dim), False, (), **sizes)


def _layer_norm(module, normalized_shape, eps=0, elementwise_affine=True, bias=True, *_, **__):
    shape = formula("sides", normalized_shape, 1)
    branch(elementwise_affine, partial(_fill, module, shape, bias, shape), lambda: None)


def _convolution(axes, module, in_channels, out_channels, kernel_size, *rest, groups=1, bias=True, **_):
    groups, bias = (*rest[3:5], *(groups, bias)[len(rest[3:5]) :])
    inputs = in_channels if groups == 1 else formula("floordiv", in_channels, groups)
    shape = formula("add", [out_channels, inputs], kernel := formula("sides", kernel_size, axes))
    sizes = {"in_channels": in_channels, "out_channels": out_channels, "kernel_size": kernel}
    _fill(module, shape, bias, (out_channels,), **sizes)


CONSTRUCTORS = {
    nn.Linear.__init__: _linear,
    nn.Embedding.__init__: _embedding,
    nn.LayerNorm.__init__: _layer_norm,
    nn.Dropout.__init__: lambda *_, **__: None,
    nn.Conv1d.__init__: partial(_convolution, 1),
    nn.Conv2d.__init__: partial(_convolution, 2),
    nn.Conv3d.__init__: partial(_convolution, 3),
}
