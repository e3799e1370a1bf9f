"""The judge's other half, which runs in Megatron-Bridge's own environment."""

import os

from tests.frameworks.megatron.harness import sparse_attention  # noqa: F401

from .absent import import_bridge

# Bridge then applies the index of Qwen4-Exp with a mask of its own, and compiles no kernel.
os.environ["MCORE_QSA_SPARSE_BACKEND"] = "dense_masked"
import_bridge()
