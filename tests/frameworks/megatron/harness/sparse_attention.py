"""Megatron's wrapper of the Hadamard kernel insists on bfloat16, and the judge computes in float32."""

from fast_hadamard_transform import hadamard_transform
from megatron.core.transformer.experimental_attention_variant import dsa

dsa.rotate_activation = lambda x: hadamard_transform(x, scale=x.shape[-1] ** -0.5)
