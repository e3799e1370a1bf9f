"""GGUF in an object store: written by Ray, taken up after a stop, and read from there."""

import pytest

import reloom
from tests.frameworks.cluster.test_ray import cluster  # noqa: F401
from tests.resilience.helpers import Stop

OPTIONS = {"to": "gguf", "quantize": "q6_k"}


def test_a_stopped_upload_is_finished_by_ray(cluster, s3, prefix, large, tmp_path):  # noqa: F811
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(large, prefix, **OPTIONS, workers=1, progress=Stop(share=0.3))
    reloom.convert(large, prefix, **OPTIONS, resume=True, ray=cluster.address)
    reloom.convert(large, tmp_path / "out", **OPTIONS)
    assert reloom.diff(f"{prefix}/model.gguf", tmp_path / "out").equal
