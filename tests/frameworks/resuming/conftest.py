import pytest

from tests.models import saved


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """No rank count divides its vocabulary."""
    return saved(tmp_path_factory.mktemp("savers") / "start", "llama", num_hidden_layers=2, pad_token_id=None)
