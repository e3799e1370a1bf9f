import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import reloom
from reloom import ReloomError
from reloom.conversion.planning import plan_conversion
from reloom.opening.targets import target_for
from reloom.storage.local import LocalFiles
from reloom.storage.location import noting_files
from reloom.storage.urls import without_credentials
from reloom.tensor.output import Payload
from tests.files import GOLDEN, command
from tests.models import saved
from tests.resilience.helpers import Stop, Store, contents, weights

# One for each container.
CASES = [
    "megatron-llama-dist-tp2-pp2",
    "megatron-gpt2-legacy-tp2-pp2",
    "libai-t5",
    "libai-t5-named",
    "paddle-bert",
    "tf-bert-partitioned",
    "deepspeed-zero3-gpt2",
]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """45 MB, so that a request for each block or tile would show."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 16, "head_dim": 32}
    sizes |= {"num_key_value_heads": 8, "vocab_size": 2048}
    return saved(tmp_path_factory.mktemp("large"), "qwen3", **sizes)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("case", CASES)
def test_any_layout_converts_from_a_url(case, tmp_path):
    reloom.convert(GOLDEN / case / "checkpoint", tmp_path / "local")
    reloom.convert(f"store://{GOLDEN / case}/checkpoint/", f"store://{tmp_path}/remote", check=True)
    assert weights(tmp_path / "remote") == weights(tmp_path / "local")


@pytest.mark.parametrize("case", CASES)
def test_every_file_that_jobs_read_is_watched_for_changes(case, monkeypatch):
    with noting_files() as noted:
        plan = plan_conversion(reloom.open(GOLDEN / case / "checkpoint"), target_for("hf"))
    paths, read = set(), LocalFiles.read_ranges
    monkeypatch.setattr(LocalFiles, "read_ranges", lambda *a: (paths.add(a[1]), read(*a)))
    for part in (part for file in plan.files for part in file.parts if isinstance(part, Payload)):
        part.tensor.read()
    assert paths and paths <= {file.path for file, read_later in noted.items() if read_later}


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"to": "megatron"}])
def test_reads_are_few_and_little_is_wasted(options, large, tmp_path):
    reloom.convert(large, tmp_path / "local", **options)
    reloom.convert(f"store://{large}", f"store://{tmp_path}/out", **options)
    assert weights(tmp_path / "out") == weights(tmp_path / "local")
    assert (
        len([size for size in Store.reads if size > 1000]) < size_of(large) / 2e6
    )  # 2 MB to a request, or more
    assert sum(Store.reads) < 1.02 * size_of(large)


def test_opening_reads_headers_only(large):
    assert reloom.open(f"store://{large}").tensors.keys() == reloom.open(large).tensors.keys()
    assert sum(Store.reads) < 400_000


def test_whole_tensors_and_distant_rows(large):
    remote, local = (
        max(reloom.open(p).tensors.values(), key=lambda t: t.size) for p in (f"store://{large}", large)
    )
    for cut in (
        lambda t: t,
        lambda t: t.transpose(),
        lambda t: t.reshape((16, -(-t.size // 16))).narrow(1, 5, 99),
    ):
        assert (cut(remote).read() == cut(local).read()).all()


def test_passing_errors_are_retried_with_a_bound(large, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.publish.local.plan_jobs", reloom.publish.jobs.plan_jobs)
    convert = partial(reloom.convert, f"store://{large}", workers=1)
    Store.faults += [ConnectionResetError("reset")] * 3
    convert(tmp_path / "a")
    assert not Store.faults and reloom.diff(large, tmp_path / "a").equal
    Store.faults += [TimeoutError("timed out")] * 100
    with pytest.raises(ReloomError, match="safetensors cannot be read: timed out"):
        convert(tmp_path / "b")
    assert len(Store.faults) > 80
    Store.faults[:] = [PermissionError("denied")]
    with pytest.raises(ReloomError, match="denied"):
        convert(tmp_path / "c")


def test_an_archive_is_a_chained_url(source, tmp_path):
    archive = shutil.make_archive(tmp_path / "model", "zip", tmp_path, "source")
    report = reloom.convert(f"zip://source::file://{archive}", f"file://{tmp_path}/out")
    assert report.source == f"zip://source::file://{archive}" and reloom.diff(source, tmp_path / "out").equal


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("nosuch://bucket/model", "Protocol not known"),
        ("s3://KEY:SEC/RET@bucket/model", "^s3://bucket/model was given with credentials"),
        ("store://user:SECRET@/nowhere", "^store:///nowhere does not exist"),
    ],
)
def test_bad_urls(url, cause):
    with pytest.raises(ReloomError, match=cause):
        reloom.open(url)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("sftp://me:p@ss@host:22/run@2", "sftp://host:22/run@2"),
        ("https://TOKEN@host/a?sig=x&y=z failed", "https://host/a failed"),
        ("zip://a::ftp://me:pass@host/a.zip", "zip://a::ftp://host/a.zip"),
        ("http://host:8000/run@2", "http://host:8000/run@2"),
        ("hf://owner/name@main", "hf://owner/name@main"),
        ("what?/me:x@y", "what?/me:x@y"),
    ],
)
def test_credentials_are_left_out(given, shown):
    assert without_credentials(given) == shown


def test_credentials_reach_no_file_or_message(source, tmp_path):
    urls = f"store://me:SECRET@{source}", f"store://me:SECRET@{tmp_path}/out"
    with pytest.raises(ReloomError) as failure:
        reloom.convert(*urls, progress=Stop(OSError("gone")))
    written = [file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert any(b'"identity"' in data for data in written) and not any(b"SECRET" in data for data in written)
    assert "--resume" in str(failure.value) and "SECRET" not in str(failure.value)
    reloom.convert(*urls, resume=True)
    assert json.loads(contents(tmp_path / "out")["reloom.json"])["source"] == f"store://{source}"


class Web(SimpleHTTPRequestHandler):
    """Serves ranges if its server says so, and only to those who bring the key."""

    def log_message(self, *_):
        pass

    def parse_request(self):
        is_valid = super().parse_request()
        if is_valid and not self.path.endswith("?key=SECRET"):
            self.send_error(401)
            return False
        return is_valid

    def do_GET(self):
        if not (self.server.offers_ranges and (wanted := self.headers["Range"])):
            return super().do_GET()
        start, last = map(int, wanted.removeprefix("bytes=").split("-"))
        data = Path(self.translate_path(self.path)).read_bytes()[start : last + 1]
        self.server.sent += len(data)
        self.send_response(206)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return self.wfile.write(data)


@pytest.fixture
def web(large):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Web, directory=large.parent)) as server:
        server.offers_ranges, server.sent, server.handle_error = True, 0, lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/{large.name}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("file", ["", "/model.safetensors"])
def test_a_web_server(file, web, large, tmp_path):
    url = web.url.replace("://", "://me:SECRET@") + file + "?key=SECRET"
    reloom.open(url)
    assert web.sent < 400_000
    assert reloom.convert(url, f"store://{tmp_path}/out").source == web.url + file
    assert reloom.diff(large, tmp_path / "out").equal


def test_what_a_web_server_cannot_do(web, large, tmp_path):
    with pytest.raises(ReloomError, match="401") as refusal:
        reloom.open(web.url + "?key=WRONG")
    assert "WRONG" not in str(refusal.value)
    with pytest.raises(ReloomError, match="does not write"):
        reloom.convert(large, web.url)
    web.offers_ranges = False
    with pytest.raises(ReloomError, match="does not offer ranges"):
        reloom.convert(web.url + "?key=SECRET", f"store://{tmp_path}/out")


@pytest.mark.hub
def test_the_hub_is_inspected_in_place_and_downloaded_quietly(tmp_path, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    assert "22,713,216 parameters" in command("inspect", name).stdout
    assert size_of(tmp_path) < 100_000
    done = command("convert", name, tmp_path / "out")
    assert (done.returncode, done.stderr) == (0, "") and size_of(tmp_path / "cache") > 90e6
