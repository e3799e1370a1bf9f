import pickle
import zipfile

import numpy as np
import pytest

from reloom import ReloomError
from reloom.containers.torch_file import torch_file_parts
from reloom.conversion.destination import draft_for
from reloom.publish.jobs import in_waves, plan_jobs
from reloom.publish.parts import plan_equal_jobs
from reloom.publish.s3 import S3Draft
from reloom.storage.location import Location
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import Zeros, stack
from reloom.tensor.output import OutputFile, Payload
from reloom.tensor.stored import from_array
from tests.files import write_files


def test_a_pickled_job_carries_only_its_own_tiles():
    values = np.random.default_rng(0).normal(size=(1, 60, 7, 11))
    experts = stack([stack([from_array(expert) for expert in values[0]])])
    jobs = plan_jobs([OutputFile("file", [Payload(experts)])], job_bytes=1000)
    sent = [pickle.dumps(job) for job in jobs]
    assert max(map(len, sent)) < len(pickle.dumps(experts)) / 10
    assert (
        b"".join(bytes(block) for job in sent for block in pickle.loads(job).blocks({})) == values.tobytes()
    )


@pytest.mark.parametrize("job_bytes", [37, 1001, 4096, 1 << 20])
def test_equal_jobs_give_the_same_bytes_in_few_waves(job_bytes, tmp_path):
    random = np.random.default_rng(0)
    tensors = {f"t{n}": from_array(random.normal(size=(n % 7 + 9, 23))).transpose() for n in range(40)}
    files = [OutputFile("file", torch_file_parts(tensors)), OutputFile("empty", [b""])]
    write_files(tmp_path, files)
    jobs, finished, written = plan_equal_jobs(files, job_bytes), {}, {}
    for job in (pickle.loads(pickle.dumps(job)) for wave in in_waves(jobs) for job in wave):
        sums = job.sums_for(finished)
        written[job.number] = b"".join(map(bytes, job.blocks(sums)))
        finished[job.number] = job.own_sums(sums)
    assert b"".join(written[job.number] for job in jobs) == (tmp_path / "file").read_bytes()
    assert {len(written[job.number]) for job in jobs[:-2]} <= {job_bytes}
    assert zipfile.ZipFile(tmp_path / "file").testzip() is None
    assert job_bytes != 4096 or len(in_waves(jobs)) < 8 < len(jobs) / 2


def _s3_jobs(sizes):
    parts = [part for size in sizes for part in (b"header", Payload(Zeros((size,), BYTE)))]
    return S3Draft.cut(None, [OutputFile("file", parts)])


@pytest.mark.parametrize(
    "sizes", [[10, 33 << 20, 1, 4 << 20, 31 << 20, 100], [17 << 20] * 11_000, [700 << 30]]
)
def test_parts_keep_to_the_limits_of_s3(sizes):
    jobs = _s3_jobs(sizes)
    assert [job.part for job in jobs] == list(range(1, len(jobs) + 1)) and 1 < len(jobs) <= 10_000
    assert len({job.size for job in jobs[:-1]}) == 1 and jobs[-1].size <= jobs[0].size  # as R2 demands
    assert all(5 << 20 <= job.size <= 5 << 30 for job in jobs[:-1])


def test_an_object_past_the_limit_of_s3():
    with pytest.raises(ReloomError, match="5 TiB"):
        _s3_jobs([5 << 40])


def test_a_mount_point_is_refused_at_once():
    with pytest.raises(ReloomError, match="mount point"):
        draft_for(Location("/"))
