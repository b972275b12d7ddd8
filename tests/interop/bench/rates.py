"""Warm random ranges on 32 connections, the server on one core and wrk on another."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence
from statistics import mean, median

from rig.proxy import Proxy, Settings, s3_upstream
from rig.s3 import Client
from rig.steps import KiB, MiB, blob, span, together

from .harness import CORES, ROUNDS, SERVER_CORE, Bench, pinned
from .wrk import Load, Server, load, ranges, verbatim

OBJECTS, OBJECT_SIZE = 8, 64 * MiB
SIZES = [4 * KiB, 64 * KiB, MiB, 8 * MiB]
IN_MEMORY = {"cache.memory": "1GiB"}
KEY, SECRET = "bench-key", "bench-secret"


def hot(bench: Bench) -> None:
    """Hits in memory, against nginx; then 4 KiB hits with and without a listing before them, as engines send.

    Two thirds of a small hit is the kernel's work. That limits the gain: a bare epoll loop that sends the same bytes
    under a fixed head reaches about 2.2 times nginx's rate.
    """
    against_nginx(bench, IN_MEMORY, SIZES)
    # Both are new, since warming writes the objects again, and a proxy that sees them change asks the store more often.
    proxy, listed = (nearside(bench, IN_MEMORY) for _ in range(2))
    warm(bench, [proxy, listed])
    rounds = []
    for _ in range(ROUNDS):
        assert len(listed.client.get(f"/{bench.bucket}?list-type=2").fields("Key")) == OBJECTS
        # They share the core at the same time, because the machine's speed changes by more than the difference.
        rounds.append(together(lambda server: load(bench.home, server, script(bench, 4 * KiB)), [proxy, listed]))
    plain, after = (Load.median(loads) for loads in zip(*rounds, strict=True))
    print(f"CPU a hit after a listing, of one without: {after.cpu / plain.cpu:.2f}")


def disk(bench: Bench) -> None:
    """Hits on disk, against nginx. It reads the page cache here, so this compares software, not drives."""
    settings = {"cache.memory": "32MiB", "cache.disk": "2GiB", "cache.disk_path": str(bench.home / "disk")}
    against_nginx(bench, settings, SIZES[1:])


def percentiles(bench: Bench) -> None:
    """Rates and latency percentiles beside nginx and Varnish."""
    servers: dict[str, Server] = {
        "nearside": nearside(bench, IN_MEMORY),
        "nginx, sendfile": bench.nginx(True),
        "nginx, copying": bench.nginx(False),
        "varnish": bench.varnish(),
    }
    warm(bench, list(servers.values()))
    print(f"{'range':>9} {'server':16} {'requests/s':>10} {'CPU µs':>8} {'p50 ms':>8} {'p99 ms':>8} {'p99.9 ms':>9}")
    for size in SIZES:
        for name, each in zip(servers, in_turns(bench, list(servers.values()), script(bench, size)), strict=True):
            latencies = f"{each.p50:8.2f} {each.p99:8.2f} {each.p999:9.2f}"
            print(f"{size // KiB:5} KiB {name:16} {each.rate:10.0f} {each.cpu * 1e6:8.1f} {latencies}")


def signed(bench: Bench) -> None:
    """What verifying a signature adds to a 4 KiB hit. Both proxies get the same signed requests.

    They share the core at the same time, because the machine's speed changes by more than the difference.
    """
    key = {"access_key_id": KEY, "secret_access_key": SECRET, "access": "read"}
    keys = {f"auth.keys.bench.{field}": value for field, value in key.items()}
    servers = [nearside(bench, IN_MEMORY), nearside(bench, IN_MEMORY | keys)]
    warm(bench, servers, Client(0, KEY, SECRET))
    signer, source = Client(servers[1].port, KEY, SECRET), random.Random(0)

    def request() -> str:
        path = f"/{bench.bucket}/obj{source.randrange(OBJECTS)}"
        headers = signer.sign("GET", path, {"range": f"bytes={span(source.randrange(OBJECT_SIZE - 4096), 4096)}"})
        return "\r\n".join([f"GET {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""])

    hits = verbatim(request() for _ in range(8192))
    rounds = [together(lambda server: load(bench.home, server, hits), servers) for _ in range(ROUNDS)]
    plain, verified = (Load.median(loads) for loads in zip(*rounds, strict=True))
    print(f"{'signature':10} {'requests/s':>10} {'CPU µs':>8}")
    for name, each in ("ignored", plain), ("verified", verified):
        print(f"{name:10} {each.rate:10.0f} {each.cpu * 1e6:8.1f}")
    print(f"CPU a signed hit, of unsigned: {verified.cpu / plain.cpu:.2f}")


def cores(bench: Bench) -> None:
    """CPU for each 4 KiB hit on two cores against one.

    With fewer than four cores, wrk has to share the server's two, which costs CPU by itself. Two proxies of one core
    each bear that cost and share no lock, so they show what is due to it.
    """
    first, second = (nearside(bench, IN_MEMORY, pinned(core)) for core in CORES[:2])
    both = nearside(bench, IN_MEMORY, pinned(*CORES[:2]))
    warm(bench, [first, second, both])
    spare, hits = CORES[2:4] if len(CORES) >= 4 else CORES[1::-1], script(bench, 4 * KiB)

    def two_loads(servers: list[Proxy]) -> list[Load]:
        pairs = zip(servers, spare, strict=True)
        return together(lambda pair: load(bench.folder(), pair[0], hits, prefix=pinned(pair[1])), pairs)

    rounds = []
    for _ in range(ROUNDS):
        one, apart, shared = load(bench.home, first, hits), two_loads([first, second]), two_loads([both, both])
        rate_apart, rate_shared = (sum(each.rate for each in loads) for loads in (apart, shared))
        # Each of the two loads on one proxy has seen the CPU of both.
        cpu_shared = mean(each.cpu * each.rate for each in shared) / rate_shared
        cpu_apart = sum(each.cpu * each.rate for each in apart) / rate_apart
        rounds.append([(one.rate, one.cpu), (rate_apart, cpu_apart), (rate_shared, cpu_shared)])
    rows = [tuple(map(median, zip(*row, strict=True))) for row in zip(*rounds, strict=True)]
    print(f"{'':28} {'requests/s':>10} {'CPU µs':>8} {'of one core':>12}")
    for name, (rate, cpu) in zip(["one core", "two proxies, one core each", "two cores"], rows, strict=True):
        print(f"{name:28} {rate:10.0f} {cpu * 1e6:8.1f} {cpu / rows[0][1]:12.2f}")


def against_nginx(bench: Bench, settings: Settings, sizes: list[int]) -> None:
    """nginx counts with the better of its two modes."""
    proxy = nearside(bench, settings)
    servers: list[Server] = [proxy, bench.nginx(True), bench.nginx(False)]
    warm(bench, servers)
    print(f"{'range':>9} {'nearside/s':>11} {'nginx/s':>9} {'ratio':>6} {'CPU a request, of nginx':>24}")
    for size in sizes:
        ours, *theirs = in_turns(bench, servers, script(bench, size))
        rate, cpu = max(each.rate for each in theirs), min(each.cpu for each in theirs)
        print(f"{size // KiB:5} KiB {ours.rate:11.0f} {rate:9.0f} {ours.rate / rate:6.2f} {ours.cpu / cpu:24.2f}")
    print(f"fetched {proxy.metric('upstream_bytes_total') / (OBJECTS * OBJECT_SIZE):.2f} times the data")


def nearside(bench: Bench, settings: Settings, prefix: Sequence[str] = SERVER_CORE) -> Proxy:
    return bench.proxy(s3_upstream(bench.store.port) | dict(settings), prefix)


def warm(bench: Bench, servers: Sequence[Server], signer: Client | None = None) -> None:
    clients = [(signer or Client(0)).but(port=server.port) for server in servers]
    for number in range(OBJECTS):
        path, data = f"/{bench.bucket}/obj{number}", blob(OBJECT_SIZE, number)
        assert bench.store.client.put(path, data).status == 200
        assert all(client.get(path).body == data for client in clients * 2)
    os.sync()


def script(bench: Bench, size: int) -> str:
    return ranges(f"/{bench.bucket}/obj", OBJECTS, OBJECT_SIZE, size)


def in_turns(bench: Bench, servers: Sequence[Server], script: str) -> list[Load]:
    rounds = [[load(bench.home, server, script) for server in servers] for _ in range(ROUNDS)]
    return [Load.median(loads) for loads in zip(*rounds, strict=True)]
