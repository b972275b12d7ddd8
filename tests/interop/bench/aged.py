"""What a proxy's past and its neighbours cost a job, in requests to the store and bytes from it."""

from __future__ import annotations

import contextlib
import itertools
import math
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple
from urllib.parse import unquote

from rig.proxy import Proxy, s3_upstream
from rig.s3 import Client
from rig.steps import KiB, MiB, blob, delete_many, put_in_parts
from rig.wire import Exchange, Wire, body_bytes

from .engines import RELAXED, SETTINGS, Comparison, Work, at, drain, prepared
from .harness import ROUNDS, SCALE, Bench

TARGET = 1.2
MEMORY, DISK = int(256 * MiB * SCALE), int(512 * MiB * SCALE)  # the largest job reads 216 MiB
LARGE, SMALL = 16 * MiB, 12 * KiB
ELSEWHERE = "elsewhere/"  # all other work is under this prefix, in the jobs' bucket and in another
ROW = "{:24} {:4} {:>14} {:>6} {:>6} {:>14} {:>12} {:>6}  {}"


class Cost(NamedTuple):
    requests: float
    body_bytes: float


def aged(bench: Bench) -> None:
    """The jobs of relaxed on a proxy with a past and busy neighbours, against a new proxy: requests and bytes.

    In each round one proxy is filled with twice its memory and disk, and then serves all the jobs while neighbours
    write, delete and list through it. Each job also runs on a new proxy of its own, with the same settings. Cold is a
    job's first run on a proxy, and warm its second. Every read of the jobs' bucket outside ELSEWHERE counts as the job's.

    A ratio is the aged proxy's median count over the new proxy's, with no allowance for small counts. So 3 requests
    against 2 are 1.50, anything against none is inf, and none against none is 1.00.

    The largest job reads 216 MiB. A job that takes more than about three quarters of the cache is not kept whole at
    once, since blocks that were reused keep a quarter. These jobs fit, so warm they send the same requests on both.
    """
    from clients.jobs import JOBS

    jobs, trial = prepared(bench, JOBS), Trial(bench)
    rounds = [trial.round(jobs) for _ in range(ROUNDS)]
    print(f"target: at most {TARGET} times a new proxy's count; 0 against 0 is 1.00, and more against 0 is inf")
    print(ROW.format("work", "run", "requests: aged", "new", "×", "bytes: aged", "new", "×", "").rstrip())
    misses = 0
    for name, run in itertools.product(jobs, ("cold", "warm")):
        old, new = (median_cost(costs[name, age, run] for costs in rounds) for age in ("aged", "new"))
        ratios = list(map(ratio, old, new))
        is_over = max(ratios) > TARGET
        misses += is_over
        requests = f"{old.requests:.0f}", f"{new.requests:.0f}", f"{ratios[0]:.2f}"
        fetched = f"{old.body_bytes:,.0f}", f"{new.body_bytes:,.0f}", f"{ratios[1]:.2f}"
        print(ROW.format(name, run, *requests, *fetched, "over" if is_over else "").rstrip())
    print(f"runs over the target: {misses} of {2 * len(jobs)}")


def median_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(median, zip(*costs, strict=True)))


def ratio(old: float, new: float) -> float:
    if new:
        return old / new
    return math.inf if old else 1


class Trial:
    """The store, the client and the wire of `Comparison`, and the data of the other work."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.comparison = bench, Comparison(bench)
        self.wire: Wire = self.comparison.wire
        self.buckets = bench.bucket, bench.store.new_bucket()
        self.large = self.paths("large", math.ceil(2 * (MEMORY + DISK) / LARGE))
        self.small = self.paths("small", DISK // 8 // SMALL)
        for paths, size in (self.large, LARGE), (self.small, SMALL):
            for_each(partial(put, bench.store.client, blob(size)), paths)

    def paths(self, folder: str, count: int) -> list[str]:
        return [f"/{self.buckets[n % 2]}/{ELSEWHERE}{folder}/{n // 2:06}" for n in range(count)]

    def round(self, jobs: Mapping[str, Work]) -> dict[tuple[str, str, str], Cost]:
        """Costs by job, age of the proxy and run."""
        costs = {}
        with self.proxy() as old:
            self.fill(old)
            with neighbours(old.client, self.buckets):
                for name, work in jobs.items():
                    want = self.comparison.engine.apply(work, [at(self.bench, self.bench.store.port)])
                    with self.proxy() as new:
                        for (age, proxy), run in itertools.product([("new", new), ("aged", old)], ["cold", "warm"]):
                            costs[name, age, run] = self.cost(work, proxy, want)
        return costs

    @contextlib.contextmanager
    def proxy(self) -> Iterator[Proxy]:
        folder = self.bench.folder()
        tiers = {"cache.memory": MEMORY, "cache.disk": DISK, "cache.disk_path": str(folder / "cache")}
        proxy = self.bench.proxy({**s3_upstream(self.wire.port), **RELAXED, **tiers, **SETTINGS})
        yield proxy
        proxy.process.kill()
        shutil.rmtree(folder)

    def fill(self, proxy: Proxy) -> None:
        """Reads and writes in eight batches of large and small objects, and reads a third of each batch three times."""
        via, data, written = proxy.client.but(timeout=120), blob(LARGE), self.paths("written", 8)
        latency, self.wire.latency = self.wire.latency, 0
        for number, output in enumerate(written):
            batch = self.large[number :: len(written)] + self.small[number :: len(written)]
            for paths in batch, batch[::3], batch[::3]:
                for_each(partial(read, via), paths)
            put(via, data, f"{output}.whole")
            assert put_in_parts(via, f"{output}.parts", data).status == 200
        self.wire.latency = latency
        fetched = body_bytes(self.wire.take())
        memory, disk = (proxy.metric("cache_bytes", tier=tier) / MiB for tier in ("memory", "disk"))
        held = f"memory holds {memory:.0f} of {MEMORY // MiB} MiB, and the disk {disk:.0f} of {DISK // MiB}"
        print(
            f"filled with {fetched // MiB} MiB read and {2 * len(written) * LARGE // MiB} written: {held}", flush=True
        )

    def cost(self, work: Work, proxy: Proxy, want: object) -> Cost:
        assert self.comparison.engine.apply(work, [at(self.bench, proxy.port)]) == want, work.__name__
        exchanges = self.wire.take(self.is_the_jobs)
        return Cost(len(exchanges), body_bytes(exchanges))

    def is_the_jobs(self, exchange: Exchange) -> bool:
        """The jobs only read, and a listing names its prefix in the query."""
        is_read = exchange.method in ("GET", "HEAD")
        target = unquote(exchange.target)
        return is_read and target.startswith(f"/{self.bench.bucket}") and ELSEWHERE not in target


def for_each(step: Callable[[str], None], paths: Iterable[str]) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, paths))


def put(client: Client, data: bytes, path: str) -> None:
    assert client.put(path, data).status == 200


def read(client: Client, path: str) -> None:
    assert drain(client, path) in (LARGE, SMALL), path


@contextlib.contextmanager
def neighbours(via: Client, buckets: Iterable[str]) -> Iterator[None]:
    """In each bucket a client writes files, lists them and deletes them in a batch, until the block ends."""
    stop, bodies = threading.Event(), [blob(size) for size in (KiB, SMALL, 100 * KiB, MiB)]

    def work(bucket: str) -> int:
        turns = 0
        while not stop.is_set():
            prefix = f"{ELSEWHERE}tmp/{turns}/"
            keys = [f"{prefix}{number}" for number in range(200)]  # as in a clean-up, most are gone already
            for key, body in zip(keys, bodies, strict=False):
                put(via, body, f"/{bucket}/{key}")
            assert len(via.get(f"/{bucket}?list-type=2&prefix={prefix}").fields("Key")) == len(bodies)
            assert delete_many(via, bucket, keys).status == 200
            turns += 1
        return turns

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(work, bucket) for bucket in buckets]
        try:
            yield
        finally:
            stop.set()
    turns = sum(client.result() for client in clients)
    print(f"the neighbours sent {turns * len(bodies)} writes, {turns} listings and {turns} batch deletes", flush=True)
