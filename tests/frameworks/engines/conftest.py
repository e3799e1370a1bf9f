import pytest

from tests.frameworks.engines.judge import Engine


@pytest.fixture(scope="session")
def vllm():
    with Engine("vllm") as engine:
        yield engine


@pytest.fixture(scope="session")
def mlx():
    with Engine("mlx") as engine:
        yield engine
