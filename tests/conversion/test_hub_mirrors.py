"""Hub ids, against a mirror on this machine that serves files and may list nothing."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.files import assert_same_tensors, command, tensors_in
from tests.models import build

COMMIT = "ab" * 20
BESIDE = {
    "vocab.txt": "a\nb\n",
    "LICENSE": "Ours.",
    "1_Pooling/config.json": "{}",
    "ours.py": "from .part import x",
    "part.py": "",
}
BESIDE |= {
    "modules.json": '[{"path": "1_Pooling"}]',
    "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": "ours.Ours"}}',
}


@pytest.fixture
def mirror(tmp_path):
    build("llama").save_pretrained(folder := tmp_path / "served", max_shard_size="40KB")
    (folder / "1_Pooling").mkdir()
    for name, text in (BESIDE | {"README.md": "Not wanted."}).items():
        (folder / name).write_text(text)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            status, body = 404, b""
            if name in server.failing:
                status = 403
            elif name and (folder / name).is_file():
                status, body = 200, (folder / name).read_bytes()
                server.asked.add((revision, name))
            elif server.lists and self.path.startswith("/api/models/") and "/tree/" not in self.path:
                files = [
                    {"rfilename": str(file.relative_to(folder))}
                    for file in folder.rglob("*")
                    if file.is_file()
                ]
                status, body = 200, json.dumps({"id": "we/ours", "sha": COMMIT, "siblings": files}).encode()
            self.send_response(status)
            known = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()} if status == 200 else {}
            for header in (known | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.asked, server.failing, server.lists = set(), [], True
        server.env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
        }
        server.env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        yield server
        server.shutdown()


@pytest.mark.parametrize("lists", [True, False], ids=["without a tree", "without any listing"])
def test_files_are_fetched_by_name_and_of_one_commit(lists, mirror, tmp_path):
    mirror.lists = lists
    done = command("convert", "we/ours", "out", cwd=tmp_path, env=mirror.env)
    assert (done.returncode, done.stderr) == (0, "")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "served"))
    assert {name: (tmp_path / "out" / name).read_text() for name in BESIDE} == BESIDE
    assert {name for revision, name in mirror.asked if revision != COMMIT} == {"config.json"}
    assert (COMMIT, "README.md") not in mirror.asked
    env = mirror.env | {"HF_HUB_OFFLINE": str(int(lists))}
    assert (
        json.loads(command("inspect", "we/ours", "--json", cwd=tmp_path, env=env).stdout)["refusal"] is None
    )


def test_a_file_that_the_mirror_withholds_is_not_taken_for_absent(mirror, tmp_path):
    mirror.lists, mirror.failing = False, ["vocab.txt"]
    done = command("convert", "we/ours", "out", cwd=tmp_path, env=mirror.env)
    assert done.returncode == 2 and "403" in done.stderr and not (tmp_path / "out").exists()
