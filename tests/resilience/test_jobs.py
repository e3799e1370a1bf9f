import pickle

import numpy as np
import pytest

from reloom import ReloomError
from reloom.pipeline.destination import draft_for
from reloom.publish.jobs import plan_jobs
from reloom.publish.s3 import S3Draft
from reloom.storage.location import Location
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import Zeros, stack
from reloom.tensor.output import OutputFile, Payload
from reloom.tensor.stored import from_array


def test_a_pickled_job_carries_only_its_own_tiles():
    values = np.random.default_rng(0).normal(size=(1, 60, 7, 11))
    experts = stack([stack([from_array(expert) for expert in values[0]])])
    jobs = plan_jobs([OutputFile("file", [Payload(experts)])], job_bytes=1000)
    sent = [pickle.dumps(job) for job in jobs]
    assert max(map(len, sent)) < len(pickle.dumps(experts)) / 10
    assert (
        b"".join(bytes(block) for job in sent for block in pickle.loads(job).blocks({})) == values.tobytes()
    )


def _s3_jobs(sizes):
    parts = [part for size in sizes for part in (b"header", Payload(Zeros((size,), BYTE)))]
    return S3Draft.cut(None, [OutputFile("file", parts)])


@pytest.mark.parametrize(
    "sizes", [[10, 33 << 20, 1, 4 << 20, 31 << 20, 100], [17 << 20] * 11_000, [700 << 30]]
)
def test_parts_keep_to_the_limits_of_s3(sizes):
    jobs = _s3_jobs(sizes)
    assert [job.part for job in jobs] == list(range(1, len(jobs) + 1)) and 1 < len(jobs) <= 10_000
    assert all(5 << 20 <= job.size <= 5 << 30 for job in jobs[:-1])


def test_an_object_past_the_limit_of_s3():
    with pytest.raises(ReloomError, match="5 TiB"):
        _s3_jobs([5 << 40])


def test_a_mount_point_is_refused_at_once():
    with pytest.raises(ReloomError, match="mount point"):
        draft_for(Location("/"))
