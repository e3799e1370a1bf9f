"""The judge's other half, which runs in megatron-core's own environment."""

from .cpu import run_megatron_on_cpu

run_megatron_on_cpu()
