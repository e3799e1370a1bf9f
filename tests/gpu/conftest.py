"""These tests need a GPU. `RELOOM_TEST_DEVICE=cpu` rehearses them without one, over gloo."""

import os

import pytest
import torch

from tests.fusion.conftest import offline  # noqa: F401

DEVICE = os.environ.get("RELOOM_TEST_DEVICE", "cuda")
needs_device = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")
