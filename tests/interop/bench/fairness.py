"""What one key's flood does to another key's reads."""

from __future__ import annotations

import os
import resource
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import quantiles

from rig.process import Process, free_port, listening
from rig.proxy import s3_upstream
from rig.s3 import Client
from rig.steps import together

from .harness import SCALE, Bench, timed
from .wrk import load, verbatim

FLOOD_DELAY_MS, USUAL_DELAY_MS = 1000, 50
SECONDS = 8
RAMP_SECONDS = 3


def fairness(bench: Bench) -> None:
    """One key's hits and misses, alone and while another key keeps 2,000 cold reads going.

    The store takes 50 ms for the first key, and 1 s for the flood, so that the flood fills the proxy and not the CPU.
    """
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    port = free_port()
    argv = [sys.executable, "-m", "rig.delays", str(port)]
    store = Process(argv, bench.home / "delays.log", {"PYTHONPATH": os.environ["PYTHONPATH"]})
    bench.callback(store.kill)
    store.wait_for(lambda: listening(port), "store")
    settings = s3_upstream(port) | {"cache.memory": "256MiB", "freshness.max_age": "forever"}
    for name in "quiet", "flood":
        settings |= {f"auth.keys.{name}.access_key_id": name, f"auth.keys.{name}.secret_access_key": f"{name}-secret"}
    proxy = bench.proxy(settings)
    quiet, flood = (Client(proxy.port, name, f"{name}-secret") for name in ("quiet", "flood"))

    connections, seconds = max(1, int(2000 * SCALE)), SECONDS + RAMP_SECONDS + 1
    script = verbatim(cold_request(flood) for _ in range(2 * connections * seconds))
    alone = percentiles(quiet)
    with ThreadPoolExecutor(1) as background:
        flooding = background.submit(load, bench.home, proxy, script, connections, (), seconds, may_fail=True)
        time.sleep(RAMP_SECONDS)
        beside = percentiles(quiet)
    print(f"{'p99 ms':8} {'alone':>8} {'flooded':>8} {'ratio':>6}")
    for kind, usual, flooded in zip(("hits", "misses"), alone, beside, strict=True):
        print(f"{kind:8} {usual:8.2f} {flooded:8.2f} {flooded / usual:6.2f}")
    got = flooding.result()
    print(f"the flood: {connections} connections, {got.rate:.0f} answers a second, {got.failed:.1%} of them refusals")


def cold_request(client: Client) -> str:
    path = f"/flood/{FLOOD_DELAY_MS}/{uuid.uuid4().hex}"
    headers = client.sign("GET", path, {})
    return "\r\n".join([f"GET {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""])


def percentiles(client: Client) -> tuple[float, float]:
    """The 99th percentile of hits and of misses in milliseconds, from four readers that take turns at both."""
    hot = f"/quiet/{USUAL_DELAY_MS}/hot"
    assert client.get(hot).status == 200
    deadline = time.monotonic() + SECONDS
    times: dict[str, list[float]] = {"HIT": [], "MISS": []}

    def read(_: int) -> None:
        while time.monotonic() < deadline:
            for path in f"/quiet/{USUAL_DELAY_MS}/{uuid.uuid4().hex}", hot:
                seconds, reply = timed(partial(client.get, path))
                assert reply.status == 200, reply
                times["HIT" if path == hot else "MISS"].append(seconds * 1000)

    together(read, range(4))
    return quantiles(times["HIT"], n=100)[-1], quantiles(times["MISS"], n=100)[-1]
