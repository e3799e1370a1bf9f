import pytest

from tests.frameworks.maxtext.judge import started


@pytest.fixture(scope="session")
def maxtext():
    with started() as engine:
        yield engine
