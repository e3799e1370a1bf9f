from ..quantized_tensor import QuantizedTensor  # noqa: F401
