"""Megatron asks whether a tensor is one of these. None is."""


class QuantizedTensor:
    pass
