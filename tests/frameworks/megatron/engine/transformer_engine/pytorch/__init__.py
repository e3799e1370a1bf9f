from . import distributed, fp8, ops  # noqa: F401
from .attention import DotProductAttention  # noqa: F401
from .linear import GroupedLinear, LayerNormLinear, Linear  # noqa: F401
from .norms import LayerNorm, RMSNorm  # noqa: F401
