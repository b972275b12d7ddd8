"""What the release 1b16253 has stored, and the steps that made it do so.

To write the archive again: PROXY_BINARY=THAT_RELEASE tests/interop/run exec python -m rig.release
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .proxy import Proxy, run
from .s3 import Client
from .steps import KiB, MiB, put_in_parts

ARCHIVE = Path(__file__).parents[1] / "fixtures/1b16253.tar.xz"
CONFIG = ARCHIVE.with_name("1b16253.toml")
STORE_PORT = 19253  # fixed, since the endpoint is part of each block's address on disk
RANGE = range(MiB + 100, MiB + 40 * KiB)
HEADERS = {"content-type": "text/csv", "cache-control": "max-age=60", "x-amz-meta-owner": "etl"}


def content(size: int) -> bytes:
    """It packs well, and no two of its pages are alike."""
    return b"".join((b"%7d " % page) * 512 for page in range(size // 4096 + 1))[:size]


OBJECTS = {
    "/lake/small.json": content(700),
    "/lake/medium.jpg": content(100 * KiB),
    "/lake/large.bin": content(3 * MiB + 5),
    "/lake/partly-read.bin": content(8 * MiB),
    "/lake/purged/small.json": content(900),
}
FILES = {"/files/a/cities.csv": content(300), "/files/a/parts.bin": content(5 * MiB + 9), "/files/empty/": b""}


class FixedStore(ThreadingHTTPServer):
    """Serves OBJECTS with the same heads at every run, and counts the bytes of their bodies."""

    sent = 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: FixedStore

    def do_GET(self) -> None:
        data, status = OBJECTS[self.path], 200
        headers = {"etag": f'"{hashlib.md5(data).hexdigest()}"', "last-modified": "Mon, 05 Jan 2026 10:00:00 GMT"}
        if self.headers["if-none-match"] == headers["etag"]:
            data, status = b"", 304
        elif wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or ""):
            first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            headers["content-range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        self.send_response(status)
        for name, value in (headers | {"content-length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(data)
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextlib.contextmanager
def serving(home: Path) -> Iterator[tuple[Proxy, Client, FixedStore]]:
    """A proxy with the release's config file, whose directories are under `home`."""
    proxy = Proxy(home, {})
    proxy.config.write_text(CONFIG.read_text().replace("/srv/nearside", os.fspath(home)))
    with FixedStore(("127.0.0.1", STORE_PORT), Handler) as store:
        threading.Thread(target=store.serve_forever, daemon=True).start()
        try:
            proxy.start("--listen", f"127.0.0.1:{proxy.port}", "--admin-listen", f"127.0.0.1:{proxy.admin.port}")
            yield proxy, Client(proxy.port, "12345", "1_0.50e3"), store
        finally:
            proxy.process.stop()
            store.shutdown()


def write_archive(home: Path) -> None:
    assert "1b16253" in run("--version")[1]
    (home / "files").mkdir()
    with serving(home) as (proxy, client, _):
        for path, data in OBJECTS.items():
            if "partly" in path:
                assert client.get(path, f"{RANGE.start}-{RANGE.stop - 1}").status == 206
            else:
                assert client.get(path).body == data
        token = {"NEARSIDE_AUTH__ADMIN_TOKEN": "open-sesame"}
        assert run("purge", "s3://lake/purged/", "--admin", proxy.admin.url, env=token)[0] == 0

        tagged = HEADERS | {"x-amz-tagging": "team=geo"}
        assert client.put("/files/a/cities.csv", FILES["/files/a/cities.csv"], tagged).status == 200
        assert put_in_parts(client, "/files/a/parts.bin", FILES["/files/a/parts.bin"]).status == 200
        assert client.put("/files/empty/").status == 200
        upload = client.send("POST", "/files/unfinished.csv?uploads", tagged).field("UploadId")
        assert client.put(f"/files/unfinished.csv?partNumber=1&uploadId={upload}", content(50)).status == 200
    # A record names its file's modification time to the nanosecond, which only this format keeps.
    owner = "--owner=0", "--group=0", "--numeric-owner"
    subprocess.run(["tar", "--format=posix", *owner, "-cJf", ARCHIVE, "-C", home, "cache", "files"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        write_archive(Path(directory))
