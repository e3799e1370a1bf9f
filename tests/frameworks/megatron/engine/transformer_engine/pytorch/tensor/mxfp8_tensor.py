"""Megatron needs these names on import."""


class MXFP8Tensor:
    pass


class MXFP8Quantizer:
    pass
