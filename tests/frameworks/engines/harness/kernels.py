"""Stands in for three matrix products that vLLM has only for AVX-512, AMX or a GPU.

vLLM still reads the config, builds the layers, loads them and joins their parts and scales. Each stand-in multiplies
out what vLLM then holds.
"""

import torch
from vllm.model_executor.kernels.linear import (
    CPUFp8BlockScaledMMKernel,
    CPUWNA16LinearKernel,
    MarlinNvFp4LinearKernel,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32


def _stands_in_for(kernel):
    def install(dequantised):
        def prepare(self, layer):
            layer.dense = dequantised(self, layer)

        def multiply(self, layer, x, bias=None):
            return torch.nn.functional.linear(
                x.float(), layer.dense, None if bias is None else bias.float()
            ).to(x.dtype)

        kernel.is_supported = classmethod(lambda *_: (True, None))
        kernel.process_weights_after_loading, kernel.apply_weights = prepare, multiply

    return install


@_stands_in_for(CPUFp8BlockScaledMMKernel)
def _block_fp8(kernel, layer):
    (height, width), (rows, columns) = kernel.weight_group_shape, layer.weight.shape
    scales = layer.weight_scale_inv.repeat_interleave(height, 0).repeat_interleave(width, 1)
    return layer.weight.float() * scales[:rows, :columns]


@_stands_in_for(CPUWNA16LinearKernel)
def _int4(kernel, layer):
    kind = kernel.config.weight_type
    codes = unpack_quantized_values_into_int32(layer.weight_packed.data, kind, 1) - kind.bias
    return codes * layer.weight_scale.float().repeat_interleave(kernel.config.group_size, 1)


@_stands_in_for(MarlinNvFp4LinearKernel)
def _nvfp4(kernel, layer):
    return dequantize_to_dtype(
        layer.weight.data, layer.weight_scale.data, layer.weight_global_scale, torch.float32, swizzle=False
    )
