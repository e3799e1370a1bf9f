import itertools

import pytest

from benchmarks.s3_server import BUCKET, s3_server
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.publish import lease, remote
from tests.models import saved

_numbers = itertools.count()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")):
        import s3fs

        yield s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def prefix(s3, monkeypatch):
    """An empty folder's URL. Each job is recorded at once, and a dead run's lease soon ends."""
    monkeypatch.setattr(remote.RemoteDraft, "journal_seconds", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: None)
    return f"s3://{BUCKET}/test-{next(_numbers)}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tiny"), "qwen3", num_hidden_layers=1)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """190 MB: several parts to a file, and tensors that span parts."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 24_000}
    config |= {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 4}
    return write_hf(tmp_path_factory.mktemp("large") / "model", config, hf_shapes(config))
