"""Whole jobs, directly and through a proxy."""

from __future__ import annotations

import json
import multiprocessing
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean, median
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from clients import Target
from rig.proxy import Settings, s3_upstream
from rig.steps import MiB, blob
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import Wire, body_bytes

from .harness import ROUNDS, SCALE, Bench, timed

if TYPE_CHECKING:
    from clients.jobs import Job

T = TypeVar("T")
Work = Callable[[Target], object]
SETTINGS = json.loads(os.environ.get("SETTINGS", "{}"))
RELAXED = {"freshness.max_age": "30s", "freshness.list_max_age": "30s"}
HEADINGS = "{:24} {:>9} {:>7} {:>7} {:>9} {:>8} {:>11}"
GAINS = "{:24} {:>9} {:7.2f} {:7.2f} {:9.2f} {:8.2f} {:11.2f}"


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
    """Query engines on Parquet and table formats, with default settings."""
    from clients.queries import QUERIES, prepare  # the engines take seconds to import

    work = chosen(QUERIES)
    prepare(at(bench, bench.store.port))
    Comparison(bench).run(work)


def many_files(bench: Bench) -> None:
    """A Polars glob over 3,000 small files 150 ms away, in one round: it outlasts range_max_age."""
    from clients.queries import polars_glob, small_file

    def put(number: int) -> None:
        assert bench.store.client.put(f"/{bench.bucket}/small/{number:04}.parquet", small_file(number)).status == 200

    count = int(3000 * SCALE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(put, range(count)))
    Comparison(bench, latency_ms=150, rounds=1).run({f"polars_glob_{count}": polars_glob})


def jobs(bench: Bench) -> None:
    """Training, model loading, arrays, logs and backfills, with default settings."""
    from clients.jobs import JOBS

    Comparison(bench).run(prepared(bench, JOBS))


def relaxed(bench: Bench) -> None:
    """The same jobs, for a user who accepts answers 30 s old."""
    from clients.jobs import JOBS

    Comparison(bench, RELAXED).run(prepared(bench, JOBS))


def replay(bench: Bench) -> None:
    """As relaxed, but each cold proxy is given the trace that another recorded."""
    from clients.jobs import JOBS

    Comparison(bench, RELAXED, is_traced=True).run(prepared(bench, JOBS))


def held_out(bench: Bench) -> None:
    """Jobs that prefetching was not tuned on: with default settings, then as in relaxed."""
    from clients.held_out import JOBS

    work = prepared(bench, JOBS)
    Comparison(bench).run(work)
    Comparison(bench, RELAXED).run(work)


def at(bench: Bench, port: int) -> Target:
    return Target(f"http://127.0.0.1:{port}", ACCESS_KEY, SECRET_KEY, bench.bucket)


def chosen(work: Mapping[str, T]) -> dict[str, T]:
    found = {name: each for name, each in work.items() if re.search(os.environ.get("ONLY", ""), name)}
    if not found:
        raise SystemExit(f"ONLY matches none of {', '.join(work)}")
    return found


def prepared(bench: Bench, work: Mapping[str, Job]) -> dict[str, Work]:
    work = chosen(work)
    for job in work.values():
        job.prepare(at(bench, bench.store.port))
    return {name: job.run for name, job in work.items()}


class Run(NamedTuple):
    seconds: float
    body_bytes: float
    requests: float


@dataclass
class Comparison:
    """Real clients, and a store 50 ms away that gives 80 MB/s on each connection.

    Cold is a new proxy, warm the same work again, nearby the store with no delay. Bytes and requests are the cold
    run's, over what the work needs direct.
    """

    bench: Bench
    settings: Settings = field(default_factory=dict)
    is_traced: bool = False
    latency_ms: float = 50
    rounds: int = ROUNDS

    def __post_init__(self) -> None:
        latency = float(os.environ.get("LATENCY_MS", self.latency_ms)) / 1000
        self.wire = Wire(self.bench.store.port, latency=latency, rate=80e6)
        # The client must not share the wire's GIL.
        self.engine = self.bench.enter_context(multiprocessing.get_context("spawn").Pool(1))
        self.prefetched = {"fetched": 0.0, "used": 0.0}

    def run(self, jobs: Mapping[str, Work]) -> None:
        print(HEADINGS.format("work", "direct s", "cold ×", "warm ×", "nearby ×", "bytes ×", "requests ×"))
        gains = []
        for name, work in jobs.items():
            direct, cold, warm, near = self.measure(work)
            speeds = [direct.seconds / each.seconds for each in (cold, warm, near)]
            gains.append([*speeds, cold.body_bytes / direct.body_bytes, cold.requests / direct.requests])
            print(GAINS.format(name, f"{direct.seconds:.2f}", *gains[-1]), flush=True)
        print(GAINS.format("geometric_mean", "-", *map(geometric_mean, zip(*gains, strict=True))))
        if self.prefetched["fetched"]:
            print(f"prefetched bytes that went unused: {1 - self.prefetched['used'] / self.prefetched['fetched']:.0%}")

    def measure(self, work: Work) -> list[Run]:
        """The medians of direct, cold, warm and nearby."""
        want = self.engine.apply(work, [at(self.bench, self.bench.store.port)])

        def once(port: int) -> Run:
            seconds, got = timed(partial(self.engine.apply, work, [at(self.bench, port)]))
            assert got == want, work.__name__
            exchanges = self.wire.take()
            return Run(seconds, body_bytes(exchanges), len(exchanges))

        trace = {"prefetch.trace": str(self.bench.folder() / "trace")} if self.is_traced else {}
        settings = {**s3_upstream(self.wire.port), **self.settings, **trace, **SETTINGS}
        if self.is_traced:
            recorder = self.bench.proxy(settings)
            once(recorder.port)
            assert recorder.process.stop() == 0
        rounds = []
        for _ in range(self.rounds):
            self.wire.take()
            direct = once(self.wire.port)
            proxy = self.bench.proxy(settings)  # not earlier, since a trace is replayed from the start
            rounds.append([direct, once(proxy.port), once(proxy.port), once(self.bench.store.port)])
            for outcome in self.prefetched:
                self.prefetched[outcome] += proxy.metric("prefetch_bytes_total", outcome=outcome)
            proxy.process.kill()
        return [Run(*map(median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
