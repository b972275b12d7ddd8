"""Whole jobs, directly and through a proxy with default settings."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean, median

from clients import Target
from rig.proxy import s3_upstream
from rig.steps import MiB, blob
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import Wire, body_bytes

from .harness import ROUNDS, SCALE, Bench, timed

GAINS = "{:24} {:>9} {:7.2f} {:7.2f} {:10.2f} {:13.2f}"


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
    """Real engines, and a store 50 ms away that gives 80 MB/s on each connection."""
    from clients.queries import QUERIES, prepare  # the engines take seconds to import

    names = os.environ.get("QUERIES", ",".join(QUERIES)).split(",")
    if not set(names) <= set(QUERIES):
        raise SystemExit(f"QUERIES takes names out of {', '.join(QUERIES)}")
    prepare(at(bench, bench.store.port))
    compare(bench, {name: QUERIES[name] for name in names}, 50, ROUNDS)


def many_files(bench: Bench) -> None:
    """A Polars glob over 3,000 small files 150 ms away, in one round: it outlasts range_max_age."""
    from clients.queries import polars_glob, small_file

    def put(number: int) -> None:
        assert bench.store.client.put(f"/{bench.bucket}/small/{number:04}.parquet", small_file(number)).status == 200

    count = int(3000 * SCALE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(count)))
    compare(bench, {f"polars_glob_{count}": polars_glob}, 150, 1)


def at(bench: Bench, port: int) -> Target:
    return Target(f"http://127.0.0.1:{port}", ACCESS_KEY, SECRET_KEY, bench.bucket)


def compare(bench: Bench, jobs: Mapping[str, Callable[[Target], object]], latency_ms: float, round_count: int) -> None:
    wire = Wire(bench.store.port, latency=float(os.environ.get("LATENCY_MS", latency_ms)) / 1000, rate=80e6)
    print(f"{'query':24} {'direct s':>9} {'cold ×':>7} {'warm ×':>7} {'nearby ×':>10} {'cold bytes ×':>13}")
    engine = bench.enter_context(multiprocessing.get_context("spawn").Pool(1))  # it must not share the wire's GIL
    gains, prefetched = [], {"fetched": 0.0, "used": 0.0}
    for name, query in jobs.items():
        want, rounds = engine.apply(query, [at(bench, bench.store.port)]), []
        for _ in range(round_count):
            proxy, row = bench.proxy(s3_upstream(wire.port)), []
            for port in wire.port, proxy.port, proxy.port, bench.store.port:
                seconds, got = timed(partial(engine.apply, query, [at(bench, port)]))
                assert got == want, name
                row += [seconds, body_bytes(wire.take())]
            for outcome in prefetched:
                prefetched[outcome] += proxy.metric("prefetch_bytes_total", outcome=outcome)
            proxy.process.kill()
            rounds.append(row)
        direct, needed, cold, fetched, warm, _, near, _ = map(median, zip(*rounds, strict=True))
        gains.append((direct / cold, direct / warm, direct / near, fetched / needed))
        print(GAINS.format(name, f"{direct:.2f}", *gains[-1]), flush=True)
    print(GAINS.format("geometric_mean", "-", *map(geometric_mean, zip(*gains, strict=True))))
    if prefetched["fetched"]:
        print(f"prefetched bytes that went unused: {1 - prefetched['used'] / prefetched['fetched']:.0%}")
