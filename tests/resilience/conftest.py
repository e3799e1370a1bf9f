import shutil
from functools import partial

import pytest

from reloom.publish import lease, local, remote
from reloom.publish.jobs import Task, plan_jobs
from reloom.storage import remote as remote_files
from tests.models import saved
from tests.resilience.helpers import Store


@pytest.fixture(autouse=True)
def _small_and_quick(monkeypatch):
    """Tiny models are cut into many jobs, each is recorded at once, and nothing waits."""
    monkeypatch.setattr(local, "plan_jobs", partial(plan_jobs, job_bytes=24_000))
    monkeypatch.setattr(local.LocalDraft, "journal_seconds", 0)
    monkeypatch.setattr(remote.RemoteDraft, "journal_seconds", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.002)
    monkeypatch.setattr(lease.Lease, "_beat", lambda self: None)
    monkeypatch.setattr(remote_files, "RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setattr(Store, "reads", [])
    monkeypatch.setattr(Store, "faults", [])


@pytest.fixture(scope="session")
def _one_layer(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("one-layer"), "qwen3", num_hidden_layers=1)


@pytest.fixture
def source(_one_layer, tmp_path):
    return shutil.copytree(_one_layer, tmp_path / "source")


@pytest.fixture(params=["", "store://"], ids=["local", "remote"])
def at(request):
    """Gives a folder's name as a path or as a URL."""
    return lambda folder: f"{request.param}{folder}"


@pytest.fixture
def jobs_run(monkeypatch):
    jobs, run = [], Task.run
    monkeypatch.setattr(Task, "run", lambda task: (jobs.append(task.job.number), run(task))[1])
    return jobs
