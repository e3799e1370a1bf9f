"""Megatron names these in annotations. The fused operations themselves have no stand-in."""


class FusibleOperation:
    pass


class Sequential:
    pass
