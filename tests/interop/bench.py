"""Ratios measured side by side in one run: `tests/interop/run bench hot|disk|relay|queries`."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Self, TypeVar

from rig.peers import Nginx
from rig.proxy import Proxy, Settings, s3_upstream
from rig.s3 import Client
from rig.steps import KiB, MiB, blob
from rig.store import ACCESS_KEY, SECRET_KEY, Store
from rig.wire import Wire, body_bytes

T = TypeVar("T")
ROUNDS = int(os.environ.get("ROUNDS", "3"))
SERVER_CORE, CLIENT_CORE = (["taskset", "-c", str(core)] for core in sorted(os.sched_getaffinity(0))[:2])
OBJECTS, OBJECT_SIZE = 8, 64 * MiB
GAINS = "{:24} {:>9} {:7.2f} {:7.2f} {:10.2f} {:13.2f}"
RANDOM_RANGES = f"""
local requests, turn = {{}}, 0
function init(args)
  local size = tonumber(args[2])
  for n = 1, 8192 do
    local at, path = math.random(0, {OBJECT_SIZE} - size), args[1] .. math.random(0, {OBJECTS - 1})
    requests[n] = wrk.format("GET", path, {{Range = "bytes=" .. at .. "-" .. (at + size - 1)}})
  end
end
function request() turn = turn % #requests + 1 return requests[turn] end
"""


class Bench(contextlib.ExitStack):
    def __enter__(self) -> Self:
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.store = Store(self.home / "store")
        self.callback(self.store.process.kill)
        self.bucket = self.store.new_bucket(public=True)
        return self

    def proxy(self, settings: Settings, prefix: list[str] | None = None) -> Proxy:
        proxy = Proxy(Path(tempfile.mkdtemp(dir=self.home)), settings, prefix or ()).start()
        self.callback(proxy.process.kill)
        return proxy

    def nginx(self, sendfile: bool) -> Nginx:
        nginx = Nginx(self.home / f"nginx-{sendfile}", self.store.port, SERVER_CORE, sendfile)
        self.callback(nginx.process.stop)
        return nginx

    def against_nginx(self, settings: Settings, sizes: list[int]) -> None:
        """Warm random ranges, 32 connections, the server on one core and wrk on another."""
        ours = self.proxy(s3_upstream(self.store.port) | dict(settings), SERVER_CORE)
        servers: list[Proxy | Nginx] = [ours, self.nginx(True), self.nginx(False)]
        for number in range(OBJECTS):
            path, data = f"/{self.bucket}/obj{number}", blob(OBJECT_SIZE, number)
            assert self.store.client.put(path, data).status == 200
            assert all(Client(server.port).get(path).body == data for server in servers * 2)
        os.sync()
        print(f"{'range':>9} {'nearside/s':>11} {'nginx/s':>9} {'ratio':>6} {'CPU a request, of nginx':>24}")
        for size in sizes:
            rounds = [[self.load(server, size) for server in servers] for _ in range(ROUNDS)]
            rate, *rates = (median(each[n][0] for each in rounds) for n in range(len(servers)))
            cpu, *cpus = (median(each[n][1] for each in rounds) for n in range(len(servers)))
            print(
                f"{size // KiB:5} KiB {rate:11.0f} {max(rates):9.0f} {rate / max(rates):6.2f} {cpu / min(cpus):24.2f}"
            )
        print(f"fetched {ours.metric('upstream_bytes_total') / (OBJECTS * OBJECT_SIZE):.2f} times the data")

    def load(self, server: Proxy | Nginx, size: int) -> tuple[float, float]:
        """Requests a second, and the server's CPU seconds for each."""
        script = self.home / "ranges.lua"
        script.write_text(RANDOM_RANGES)
        wrk = ["wrk", "-t1", "-c32", "-d2s", "-s", str(script), f"http://127.0.0.1:{server.port}"]
        before = server.process.cpu_seconds()
        report = subprocess.check_output([*CLIENT_CORE, *wrk, "--", f"/{self.bucket}/obj", str(size)], text=True)
        assert "Non-2xx" not in report and "Socket errors" not in report, report
        count, rate = re.findall(r"(\d+) requests in.*Requests/sec:\s+(\S+)", report, re.DOTALL)[0]
        return float(rate), (server.process.cpu_seconds() - before) / int(count)


def hot(bench: Bench) -> None:
    bench.against_nginx({"cache.memory": "1GiB"}, [4 * KiB, 64 * KiB, MiB, 8 * MiB])


def disk(bench: Bench) -> None:
    """nginx reads the page cache here, so this compares software, not drives."""
    settings = {"cache.memory": "32MiB", "cache.disk": "2GiB", "cache.disk_path": str(bench.home / "disk")}
    bench.against_nginx(settings, [64 * KiB, MiB, 8 * MiB])


def relay(bench: Bench) -> None:
    """What passing through costs when the store is next door and nothing is cached."""
    data, proxy = blob(256 * MiB), bench.proxy({"cache.memory": "256MiB"} | s3_upstream(bench.store.port))
    times: dict[str, list[float]] = {}
    for number in range(ROUNDS):
        for name, client in ("direct", bench.store.client), ("nearside", proxy.client):
            path = f"/{bench.bucket}/{name}{number}"
            put = partial(client.send_raw, "PUT", path, client.sign("PUT", path, {}), data)
            seconds, reply = timed(put)
            assert reply.status == 200
            times.setdefault(f"PUT {name}", []).append(seconds)
            assert bench.store.client.put(f"{path}.cold", data).status == 200
            seconds, reply = timed(partial(client.get, f"{path}.cold"))
            assert reply.body == data
            times.setdefault(f"GET {name}", []).append(seconds)
    for method in "PUT", "GET":
        print(
            f"{method} speed, of direct: {median(times[f'{method} direct']) / median(times[f'{method} nearside']):.2f}"
        )


def queries(bench: Bench) -> None:
    """Real engines, default settings, a store 50 ms away that gives 80 MB/s on each connection."""
    from clients import Target
    from clients.queries import QUERIES, prepare

    def at(port: int) -> Target:
        return Target(f"http://127.0.0.1:{port}", ACCESS_KEY, SECRET_KEY, bench.bucket)

    prepare(at(bench.store.port))
    wire = Wire(bench.store.port, latency=0.05, rate=80e6)
    print(f"{'query':24} {'direct s':>9} {'cold ×':>7} {'warm ×':>7} {'nearby ×':>10} {'cold bytes ×':>13}")
    engine = bench.enter_context(multiprocessing.get_context("spawn").Pool(1))  # it must not share the wire's GIL
    gains = []
    for name, query in QUERIES.items():
        want, rounds = engine.apply(query, [at(bench.store.port)]), []
        for _ in range(ROUNDS):
            proxy, row = bench.proxy(s3_upstream(wire.port)), []
            for port in wire.port, proxy.port, proxy.port, bench.store.port:
                seconds, got = timed(partial(engine.apply, query, [at(port)]))
                assert got == want, name
                row += [seconds, body_bytes(wire.take())]
            proxy.process.kill()
            rounds.append(row)
        direct, needed, cold, fetched, warm, _, near, _ = map(median, zip(*rounds, strict=True))
        gains.append((direct / cold, direct / warm, direct / near, fetched / needed))
        print(GAINS.format(name, f"{direct:.2f}", *gains[-1]))
    print(GAINS.format("geometric_mean", "-", *map(geometric_mean, zip(*gains, strict=True))))


def timed(job: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = job()
    return time.perf_counter() - began, result


if __name__ == "__main__":
    for wanted in sys.argv[1:] or ["hot", "disk", "relay", "queries"]:
        with Bench() as opened:
            {each.__name__: each for each in (hot, disk, relay, queries)}[wanted](opened)
