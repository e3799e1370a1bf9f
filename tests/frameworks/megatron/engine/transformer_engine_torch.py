"""Transformer Engine's compiled part, of which Megatron needs one name on import."""

import types

DType = types.SimpleNamespace(kFloat8E4M3=None)
