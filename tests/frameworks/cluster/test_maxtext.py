"""MaxText's saves in buckets, which tensorstore reads by its own clients. Both servers are on loopback."""

import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import reloom
from tests.files import command
from tests.maxtext.saves import MOE

CONFIG = MOE / "config.json"
# It stands in for gcsfs, which only lists the bucket and reads its small files.
FILE_SYSTEM = f"""
import fsspec
from fsspec.implementations.dirfs import DirFileSystem

class Bucket(DirFileSystem):
    protocol = "gs"

    def __init__(self):
        super().__init__({str(MOE.parent)!r}, fsspec.filesystem("file"))

fsspec.register_implementation("gs", Bucket, clobber=True)
"""


class Objects(BaseHTTPRequestHandler):
    """It answers the one request of Cloud Storage's JSON API that reading takes."""

    def do_GET(self):
        bucket, name = re.fullmatch(r"/storage/v1/b/([^/]+)/o/(.+)", urlsplit(self.path).path).groups()
        content = (MOE.parent / bucket / unquote(name)).read_bytes()
        asked = re.fullmatch(r"bytes=([0-9]+)-([0-9]*)", self.headers.get("Range", ""))
        first, last = (int(asked[1]), int(asked[2] or len(content) - 1)) if asked else (0, len(content) - 1)
        self.send_response(206 if asked else 200)
        self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
        self.send_header("Content-Length", str(last + 1 - first))
        self.send_header("x-goog-generation", "1")
        self.end_headers()
        self.wfile.write(content[first : last + 1])

    def log_message(self, *arguments):
        pass


def test_from_cloud_storage(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FILE_SYSTEM)
    with ThreadingHTTPServer(("127.0.0.1", 0), Objects) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        # With this token, tensorstore looks for no credentials.
        own = {"TENSORSTORE_GCS_HTTP_URL": f"http://{address}", "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy"}
        own |= {"GCE_METADATA_ROOT": address, "GCE_METADATA_HOST": address, "NO_PROXY": "127.0.0.1"}
        own |= {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}
        done = command(
            "convert",
            f"gs://{MOE.name}/checkpoint",
            tmp_path / "out",
            "--config",
            CONFIG,
            env=os.environ | own,
        )
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert reloom.diff(MOE / "checkpoint", tmp_path / "out", for_a={"config": CONFIG}).equal


def test_from_s3_to_s3(s3, prefix):
    s3.put(str(MOE / "checkpoint"), f"{prefix}/run", recursive=True)
    reloom.convert(f"{prefix}/run", f"{prefix}/out", "maxtext", config=CONFIG, check=True)
    assert reloom.diff(MOE / "checkpoint", f"{prefix}/out", for_a={"config": CONFIG}).equal
