"""Whole jobs, directly and through a proxy."""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.pool import Pool
from statistics import geometric_mean, median
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from clients import Target
from rig.process import Process, free_port, listening
from rig.proxy import BINARY, Proxy, Settings, s3_upstream
from rig.s3 import Client
from rig.steps import MiB, blob, put_in_parts
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import Wire, body_bytes
from rig.zeros import Zeros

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


def stream(bench: Bench) -> None:
    """One cold GET of 1 GiB from a store 100 ms away that gives 10 MB/s on each connection.

    The low end of the range in docs/performance.md is that of a host which is short of CPU.
    """
    path, size, rate = f"/{bench.bucket}/weights", 1024 * MiB, 10e6
    assert put_in_parts(bench.store.client, path, blob(64 * MiB) * 16, 64 * MiB).status == 200
    wire, speeds = Wire(bench.store.port, latency=0.1, rate=rate), []
    for _ in range(ROUNDS):
        proxy = bench.proxy(s3_upstream(wire.port) | {"cache.memory": "2GiB"} | SETTINGS)
        seconds, length = timed(partial(drain, proxy.client, path))
        assert length == size
        speeds.append(size / seconds)
        proxy.process.kill()
    print(f"one reader, of one direct connection: {median(speeds) / rate:.1f}")


def huge(bench: Bench) -> None:
    """An object of 20 GiB, read twice through a cache of 256 MiB: the proxy's peak memory."""
    zeros, size = Zeros(), int(20 * 1024 * SCALE) * MiB
    proxy = bench.proxy(zeros.settings | {"cache.memory": "256MiB"} | SETTINGS)
    for turn in "cold", "warm":
        assert drain(proxy.client, f"/bkt/{size}/weights") == size
        print(f"{turn}: {proxy.process.peak_rss() / MiB:.0f} MiB at most, of a bound of {1.1 * 256 + 256:.0f}")


def drain(client: Client, path: str) -> int:
    return sum(map(len, iter(partial(client.stream(path).read, MiB), b"")))


def explain(bench: Bench) -> None:
    """The jobs, warm, with the settings that explain proposes: of relaxed's gain, and its estimate for that run."""
    from clients.jobs import JOBS

    comparison = Comparison(bench)
    upstream = s3_upstream(comparison.wire.port)

    def seconds(proxy: Proxy, work: Work) -> float:
        # A full collection takes the client 0.2 s, and would land in some runs: more than a short job has to save.
        comparison.engine.apply(gc.collect)
        return comparison.once(work, proxy.port).seconds

    def started(work: Work, settings: Settings) -> Proxy:
        proxy = bench.proxy(upstream | dict(settings))
        comparison.once(work, proxy.port)
        return proxy

    def proposed(proxy: Proxy) -> tuple[Settings, float]:
        """The rules to paste, and the seconds that they would have saved."""
        proposals = json.loads(proxy.admin.get("/api/explain").body)["proposals"]
        rules = tomllib.loads("\n".join(each["settings"] for each in proposals)).get("rules", {})
        pasted = {f"rules.{rule}.{key}": value for rule, table in rules.items() for key, value in table.items()}
        return pasted, sum(each["saves_seconds"] for each in proposals)

    print(f"{'work':24} {'gain, of relaxed':>17} {'estimate s':>11} {'saved s':>8}")
    for name, work in prepared(bench, JOBS).items():
        plain = started(work, {})
        seconds(plain, work)
        pasted, so_far = proposed(plain)
        proxies = [plain, started(work, pasted), started(work, RELAXED)]
        rounds = [[seconds(proxy, work) for proxy in proxies] for _ in range(ROUNDS)]
        before, after, best = map(median, zip(*rounds, strict=True))
        estimate = (proposed(plain)[1] - so_far) / ROUNDS
        print(f"{name:24} {best / after:17.2f} {estimate:11.3f} {before - after:8.3f}", flush=True)
        for proxy in proxies:
            proxy.process.kill()


def queries(bench: Bench) -> None:
    """Query engines on Parquet and table formats, with default settings.

    The bytes that are fetched for pyarrow_filter vary between rounds.
    """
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


def analyst(bench: Bench) -> None:
    """Twelve different queries in a row on one proxy, with default settings.

    A warm run waits only for the round trips that show whether a table has changed. Each time that a query opens a
    table, DuckDB lists the Parquet files twice. Polars on Delta asks for _last_checkpoint, lists the log and reads the
    commits; it reads each commit twice, and a listing vouches for only one read. Polars on Iceberg asks the catalog,
    and sends a HEAD for the table's metadata.

    The Iceberg client remembers the manifests of an endpoint that it has used. So direct runs skip them from the second
    round on, while each new proxy is asked for them. With ROUNDS=1 both read them, and that row gains 2.3 times cold.
    """
    from clients.analyst import AFTERNOONS

    Comparison(bench).run(prepared(bench, AFTERNOONS))


def relaxed(bench: Bench) -> None:
    """The same jobs, for a user who accepts answers 30 s old."""
    from clients.jobs import JOBS

    Comparison(bench, RELAXED).run(prepared(bench, JOBS))


def snapshot(bench: Bench) -> None:
    """The same jobs under `nearside run --snapshot`, with nothing else set: their gain, of that in relaxed."""
    from clients.jobs import JOBS

    comparison = Comparison(bench)
    wire = comparison.wire

    def under_run() -> tuple[Process, int]:
        home, port = bench.folder(), free_port()
        keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY, "AWS_REGION": "us-east-1"}
        env = keys | {"HOME": str(home), "AWS_ENDPOINT_URL": f"http://127.0.0.1:{wire.port}"}
        # The work runs in the same warm engine as for relaxed, so the run's own command only keeps the proxy up.
        flags = "--snapshot", "--listen", f"127.0.0.1:{port}"
        process = Process([BINARY, "run", *flags, "--", "sleep", "600"], home / "log", env)
        bench.callback(process.kill)
        process.wait_for(partial(listening, port), "run")
        return process, port

    def as_in_relaxed() -> tuple[Process, int]:
        proxy = bench.proxy(s3_upstream(wire.port) | RELAXED)
        return proxy.process, proxy.port

    def two_epochs(work: Work, want: object, start: Callable[[], tuple[Process, int]]) -> list[float]:
        (process, port), times = start(), []
        for _ in range(2):
            comparison.engine.apply(gc.collect)
            times.append(comparison.once(work, port).seconds)
            assert comparison.result == want, work.__name__
        process.stop()
        return times

    print(f"{'work':24} {'direct s':>9} {'cold ×':>7} {'second ×':>9} {'cold, of relaxed':>17} {'second':>7}")
    for name, work in prepared(bench, JOBS).items():
        want = comparison.engine.apply(work, [at(bench, bench.store.port)])
        direct = comparison.once(work, wire.port).seconds
        rounds = [two_epochs(work, want, under_run) + two_epochs(work, want, as_in_relaxed) for _ in range(ROUNDS)]
        cold, second, relaxed_cold, relaxed_second = map(median, zip(*rounds, strict=True))
        shares = f"{relaxed_cold / cold:17.2f} {relaxed_second / second:7.2f}"
        print(f"{name:24} {direct:9.2f} {direct / cold:7.2f} {direct / second:9.2f} {shares}", flush=True)


def replay(bench: Bench) -> None:
    """As relaxed, but each cold proxy is given the trace that another recorded."""
    from clients.jobs import JOBS

    Comparison(bench, RELAXED, is_traced=True).run(prepared(bench, JOBS))


def held_out(bench: Bench) -> None:
    """Jobs that prefetching was not tuned on: with default settings, then as in relaxed.

    These show what to expect of work that no predictor knows. One round on the machine of docs/performance.md gave:

    | Job               | Direct | Cold | Warm | With an age: cold | Warm | Bytes |
    | rclone_tree       | 4.4 s  | 1.0  | 1.0  | 1.2               | 18   | 1.00  |
    | datafusion_csv    | 2.1 s  | 5.3  | 14   | 5.4               | 45   | 1.31  |
    | gdal_windows      | 15.8 s | 1.5  | 21   | 1.6               | 136  | 1.74  |
    | tensorstore_slabs | 1.9 s  | 0.9  | 2.0  | 1.4               | 36   | 1.00  |
    """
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
    for prepare in dict.fromkeys(job.prepare for job in work.values()):  # several jobs may share their data
        prepare(at(bench, bench.store.port))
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
        self.engine = self.new_engine()
        self.prefetched = {"fetched": 0.0, "used": 0.0}

    def new_engine(self) -> Pool:
        """The client must not share the wire's GIL."""
        return self.bench.enter_context(multiprocessing.get_context("spawn").Pool(1))

    def replace_engine(self) -> None:
        """Ends a client that hangs."""
        self.engine.terminate()
        self.engine = self.new_engine()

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

    def once(self, work: Work, port: int) -> Run:
        seconds, self.result = timed(partial(self.engine.apply, work, [at(self.bench, port)]))
        exchanges = self.wire.take()
        return Run(seconds, body_bytes(exchanges), len(exchanges))

    def measure(self, work: Work) -> list[Run]:
        """The medians of direct, cold, warm and nearby."""
        want = self.engine.apply(work, [at(self.bench, self.bench.store.port)])

        def once(port: int) -> Run:
            run = self.once(work, port)
            assert self.result == want, work.__name__
            return run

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
