"""The judge's other half, which runs in Megatron-Bridge's own environment."""

from tests.frameworks.megatron.harness import sparse_attention  # noqa: F401

from .absent import import_bridge

import_bridge()
