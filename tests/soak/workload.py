"""Readers and writers that check every answer against the ledger."""

from __future__ import annotations

import random
import threading
import time
from collections import Counter
from collections.abc import Callable

from ledger import History, Write, content
from rig.s3 import Client, Headers, Reply
from rig.steps import BROKEN, KiB, crc32, delete_many, put_signed_chunks, span

RANGE_MAX_AGE = 2
VERSION = "x-amz-meta-version"
FINDINGS = ("wrong bytes", "stale reads", "lost writes", "unexpected answers")
SETTLE = 2  # seconds after which a write that has not landed on a local store never will


def attempt(request: Callable[[], Reply]) -> Reply | None:
    """None for a broken connection or a 5xx: with faults about, a request may fail."""
    try:
        reply = request()
    except BROKEN:
        return None
    return reply if reply.status < 500 else None


class Workload:
    def __init__(self, via: Client, direct: Client, bucket: str, names: int) -> None:
        self.via, self.direct, self.bucket = via, direct, bucket
        self.histories = [History(f"/{bucket}/{n:03}.{'parquet' if n % 2 else 'bin'}") for n in range(names)]
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count(self, what: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[what] += amount

    def report(self, finding: str, details: str) -> None:
        self.count(finding)
        print(f"{finding.upper()}: {details}", flush=True)

    def read(self, dice: random.Random) -> None:
        history = dice.choice(self.histories[: dice.choice((8, len(self.histories)))])
        size = len(content(history.path, history.writes[-1].number))
        kind = dice.choices(("range", "suffix", "whole", "head", "scan", "list"), (55, 10, 12, 12, 8, 3))[0]
        if kind == "list":
            self.count("listings" if attempt(lambda: self.via.get(f"/{self.bucket}?list-type=2")) else "failed reads")
        elif kind == "scan":
            for start in range(0, size, 256 * KiB)[:8]:
                self._check_read(history, "GET", span(start, 256 * KiB))
        elif kind == "range":
            self._check_read(history, "GET", span(dice.randrange(size), int(2 ** dice.uniform(0, 20))))
        elif kind == "suffix":
            self._check_read(history, "GET", f"-{dice.randint(1, 64 * KiB)}")
        else:
            self._check_read(history, "HEAD" if kind == "head" else "GET", "")

    def _check_read(self, history: History, method: str, range_: str) -> None:
        asked, max_age = time.monotonic(), RANGE_MAX_AGE if range_ else 0
        reply = attempt(lambda: self.via.send(method, history.path, {"range": f"bytes={range_}"} if range_ else {}))
        if reply is None:
            self.count("failed reads")
            return
        self.count("reads")
        self.count(f"x-cache {reply.headers.get('x-cache', 'none')}")
        details = f"{method} {range_} asked at {asked:.3f} of {history.describe()}: {reply!r}"
        if reply.status == 416:
            allowed = history.writes[history.oldest_allowed(asked, max_age).number :]
            if all(select(content(history.path, write.number), range_) for write in allowed):
                self.report("stale reads", details)
        elif reply.status not in (404, 206 if range_ else 200):
            self.report("unexpected answers", details)
        elif not history.allows(version_of(reply), asked, max_age):
            self.report("stale reads", details)
        elif (number := version_of(reply)) is not None:
            expected = select(content(history.path, number), range_)
            self.count("bytes checked", len(reply.body))
            if reply.headers["content-length"] != str(len(expected)) or (method == "GET" and reply.body != expected):
                self.report("wrong bytes", details)

    def write(self, dice: random.Random, history: History, through_proxy: bool) -> None:
        write = history.begin(dice.random() < 0.05, through_proxy)
        reply = attempt(lambda: self._send(dice, history.path, write))
        if reply is not None and reply.status >= 300:
            self.report("unexpected answers", f"writing {history.describe()}: {reply!r}")
            return
        if reply is None:
            self.count("failed writes")
            time.sleep(SETTLE)
        else:
            write.landed_by = time.monotonic()
            self.count("writes through the proxy" if through_proxy else "writes around it")
            self._check_read(history, "GET", "0-99")
        stored = self.direct.get(history.path)
        if version_of(stored) != (None if write.deletes else write.number):
            if reply is not None:
                self.report("lost writes", f"{history.describe()}: the store has {stored!r}")
            return
        write.landed_by = min(write.landed_by, time.monotonic())
        if not write.deletes and stored.body != content(history.path, write.number):
            self.report("wrong bytes", f"stored for {history.describe()}: {stored!r}")

    def _send(self, dice: random.Random, path: str, write: Write) -> Reply:
        client = self.via if write.through_proxy else self.direct
        if write.deletes:
            return (
                client.delete(path) if dice.random() < 0.5 else delete_many(client, self.bucket, [path.split("/")[2]])
            )
        data, headers = content(path, write.number), {VERSION: str(write.number)}
        return dice.choice((Client.put, put_signed_chunks, put_with_trailer, put_in_one_part))(
            client, path, data, headers
        )


def version_of(reply: Reply) -> int | None:
    return None if reply.status == 404 else int(reply.headers.get(VERSION, -1))


def select(data: bytes, range_: str) -> bytes:
    first, _, last = range_.partition("-")
    return data[int(first) : int(last) + 1] if first else data[-int(last or 0) :]


def put_with_trailer(client: Client, path: str, data: bytes, headers: Headers) -> Reply:
    body = f"{len(data):x}\r\n".encode() + data + f"\r\n0\r\nx-amz-checksum-crc32:{crc32(data)}\r\n\r\n".encode()
    framing = {
        "x-amz-content-sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "x-amz-decoded-content-length": str(len(data)),
        "x-amz-trailer": "x-amz-checksum-crc32",
        "content-encoding": "aws-chunked",
    }
    return client.put(path, body, {**headers, **framing})


def put_in_one_part(client: Client, path: str, data: bytes, headers: Headers) -> Reply:
    """The reply to the completion, or to the step that failed."""
    if (created := client.send("POST", f"{path}?uploads", headers)).status != 200:
        return created
    upload = f"{path}?uploadId={created.field('UploadId')}"
    if (part := client.put(f"{upload}&partNumber=1", data)).status != 200:
        return part
    parts = f"<Part><PartNumber>1</PartNumber><ETag>{part.etag}</ETag></Part>"
    return client.send("POST", upload, body=f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode())
