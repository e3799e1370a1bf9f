import os
import socket

import pytest
import ray
from ray.cluster_utils import Cluster

import reloom
from reloom import ReloomError
from reloom.model.tokens import NO_TOKENIZER
from reloom.storage.local import LocalFiles
from reloom.storage.remote import RemoteFiles
from reloom.workers.ray_cluster import LOCAL_NODE, on_loopback
from tests.files import command, editing_tensors
from tests.frameworks.cluster.objects import objects, same
from tests.maxtext.saves import MOE
from tests.resilience.helpers import Stop, contents
from tests.state.cases import RELAYS, RESUMING, assert_has_the_state_of, checkpoint, unrecorded

LEGACY = {"to": "megatron-legacy", "tp": 2, "pp": 2}


@pytest.fixture(scope="module")
def cluster(s3):
    """A head that runs no tasks, and two workers, which inherit the S3 server's address."""
    with on_loopback():
        quick_to_mourn = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": quick_to_mourn}
        nodes = Cluster(initialize_head=True, head_node_args=LOCAL_NODE | head)
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, **LOCAL_NODE)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture(scope="module")
def wanted(large, tmp_path_factory):
    out = tmp_path_factory.mktemp("wanted") / "out"
    reloom.convert(large, out, **LEGACY)
    return contents(out)


def test_maxtexts_plain_chunks_are_spread_and_compressed_ones_refused(cluster, tmp_path):
    save, options = MOE / "checkpoint", {"config": MOE / "config.json"}
    reloom.convert(save, tmp_path / "plain", "maxtext", **options)
    reloom.convert(tmp_path / "plain", tmp_path / "out", ray=cluster.address, check=True)
    assert reloom.diff(save, tmp_path / "out", for_a=options).equal
    with pytest.raises(ReloomError, match="Leave out --ray"):
        reloom.convert(save, tmp_path / "never", ray=cluster.address, **options)


def test_a_cluster_of_its_own(tiny, tmp_path):
    done = command("convert", tiny, tmp_path / "out", "--ray", "local", "--workers", 1)
    command("convert", tiny, tmp_path / "wanted")
    assert (done.returncode, done.stderr) == (0, f"Warning: {NO_TOKENIZER}\n") and contents(
        tmp_path / "out"
    ) == contents(tmp_path / "wanted")


def test_an_address_where_nothing_listens(tiny, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ReloomError, match="cannot be used: Connection refused"):
            reloom.convert(tiny, tmp_path / "out", ray=f"127.0.0.1:{unused.getsockname()[1]}")
    assert not os.listdir(tmp_path)


def test_weights_never_pass_through_the_driver(cluster, s3, prefix, large, wanted, monkeypatch):
    sizes = []
    for files in (LocalFiles, RemoteFiles):

        def counting(self, path, ranges, read=files.read_ranges):
            ranges = list(ranges)
            sizes.extend(len(buffer) for _, buffer in ranges)
            read(self, path, ranges)

        monkeypatch.setattr(files, "read_ranges", counting)
    steps = []
    reloom.convert(
        large, prefix, **LEGACY, check=True, ray=cluster.address, progress=lambda *a: steps.append(a)
    )
    assert sum(sizes) < 2_000_000 and not ray.is_initialized()
    assert [step for step, done, total in steps if done == total] == ["Writing", "Reading back"]
    assert same(objects(s3, prefix), wanted)


def test_threads_finish_what_ray_began(cluster, large, wanted, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(large, tmp_path / "out", **LEGACY, ray=cluster.address, progress=Stop())
    reloom.convert(large, tmp_path / "out", **LEGACY, resume=True)
    assert same(contents(tmp_path / "out"), wanted)


@pytest.mark.parametrize(("name", "layout"), RELAYS)
def test_the_optimizers_state_from_bucket_to_bucket(name, layout, cluster, s3, prefix):
    s3.put(f"{checkpoint(name)}/", f"{prefix}/in", recursive=True)
    options = {**RESUMING, "check": True, **unrecorded(name)}
    reloom.convert(f"{prefix}/in", f"{prefix}/out", layout, **options, ray=cluster.address)
    assert_has_the_state_of(name, f"{prefix}/out")


def test_a_workers_refusal_is_plain(cluster, hf_folder, tmp_path):
    with editing_tensors(source := hf_folder("qwen3")) as tensors:
        tensors["model.norm.weight"][0] = 1e6
    with pytest.raises(ReloomError, match=r"^model.norm.weight holds 1e\+06"):
        reloom.convert(source, tmp_path / "out", dtype="fp16", ray=cluster.address)
    assert os.listdir(tmp_path) == ["qwen3"]


def test_a_node_is_killed_midway(cluster, s3, prefix, large, wanted):
    s3.put(f"{large}/", f"{prefix}/in", recursive=True)
    victims, busy_when_killed = [next(iter(cluster.worker_nodes))], []

    def kill(step, done, total):
        if victims and done > total / 8:
            busy_when_killed.append(done < total / 2)
            victims.pop().kill_all_processes(check_alive=False, allow_graceful=False)

    reloom.convert(f"{prefix}/in", f"{prefix}/out", **LEGACY, ray=cluster.address, progress=kill)
    found = objects(s3, f"{prefix}/out")
    assert busy_when_killed == [True] and same(found | {"reloom.json": b""}, wanted | {"reloom.json": b""})


def test_a_ray_without_the_patched_names_is_not_started(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(reloom.ReloomError, match="cannot keep Ray") as refusal:
        reloom.convert(tiny, tmp_path / "out", ray="local")
    assert refusal.value.code == "dependency"
