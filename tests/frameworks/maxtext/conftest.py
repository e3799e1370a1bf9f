import pytest

from tests.frameworks.engines.judge import Engine

# The code of these tiny models runs for less time than optimising it would take.
_XLA = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
_VARIABLES = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": _XLA}


@pytest.fixture(scope="session")
def maxtext():
    """It runs with no network but loopback."""
    with Engine("maxtext", "maxtext", _VARIABLES) as engine:
        yield engine
