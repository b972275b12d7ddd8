"""Many machines behind one link to the store."""

from __future__ import annotations

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

from rig.daemonset import DaemonSet, Machine
from rig.process import wait_until
from rig.proxy import Settings
from rig.steps import BROKEN, MiB, blob, put_in_parts
from rig.wire import Link, Wire, body_bytes

from .harness import ROUNDS, SCALE, Bench

NODES, SIZE = 6, int(192 * SCALE) * MiB
FAULTS = "no fault", "one is killed", "one is added", "one hangs"
ALONE = {f"shared_cache.{key}": None for key in ("url", "access_key_id", "secret_file")}


class Load(NamedTuple):
    seconds: float
    fetched: float  # the store's bytes over the model's
    busiest: float  # one node's share of the store's bytes
    failed: int


def cluster(bench: Bench) -> None:
    """Six nodes of the chart's DaemonSet load one model of 192 MiB at once, over a link of 40 MB/s in all.

    A fault strikes when the store has sent a quarter of the model. The node that is killed or hangs is the one that
    has fetched the most, and its own reader is not counted. The node that is added loads the model too.

    With a cache each, the load takes 30 s. A new node fetches the stripes that have become its own, which are about a
    seventh here. A hung node's kernel goes on accepting the stripes that it had asked for, and another node has to
    fetch those again. Both costs should shrink as a cluster grows. Reading only ten stripes ahead cuts the bytes after
    a hang from 1.15 to 1.06 times the model's, but also the gain from 5.1 to 4.5 times, so the proxy does not do that.
    """
    bucket, data = bench.store.new_bucket(name="models"), blob(SIZE)
    # Each round has a name of its own, and so another spread of stripes.
    paths = [f"/{bucket}/weights-{turn}" for turn in range(ROUNDS)]
    for path in paths:
        assert put_in_parts(bench.store.client, path, data, 64 * MiB).status == 200

    def row(name: str, loads: list[Load]) -> None:
        seconds, fetched, busiest, _ = map(median, zip(*loads, strict=True))
        failed = sum(each.failed for each in loads)
        print(f"{name:14} {seconds:7.1f} {alone.seconds / seconds:7.2f} {fetched:8.2f} {busiest:8.2f} {failed:7}")

    print(f"{'':14} {'seconds':>7} {'speed ×':>7} {'bytes ×':>8} {'busiest':>8} {'failed':>7}")
    alone = load(bench, paths[0], data, ALONE, "no fault")
    row("a cache each", [alone])
    for fault in FAULTS:
        row(fault, [load(bench, path, data, {}, fault) for path in paths])


def load(bench: Bench, path: str, data: bytes, settings: Settings, fault: str) -> Load:
    link, home = Link(40e6), bench.folder()
    settings = {"cache.memory": "512MiB", **settings}

    def is_read_whole(machine: Machine) -> bool:
        with contextlib.suppress(*BROKEN, TimeoutError), machine.client.but(timeout=120).stream(path) as body:
            return all(body.read(MiB) == data[at : at + MiB] for at in range(0, SIZE, MiB))
        return False

    def sent(machine: Machine) -> int:
        return body_bytes(machine.wire.log)

    with (
        ThreadPoolExecutor(NODES + 1) as pool,
        DaemonSet(home, lambda: Wire(bench.store.port, latency=0.05, link=link), settings) as nodes,
    ):
        machines, began = nodes.start(NODES).machines, time.perf_counter()
        reads = {machine: pool.submit(is_read_whole, machine) for machine in machines}
        wait_until(lambda: sum(map(sent, machines)) >= SIZE / 4, "a quarter of the model is fetched", 120)
        if fault == "one is added":
            newcomer = nodes.add()
            reads[newcomer] = pool.submit(is_read_whole, newcomer)
        elif fault != "no fault":
            victim = max(machines, key=sent)
            (victim.kill if fault == "one is killed" else victim.hang)()
            del reads[victim]
        failed = sum(not each.result() for each in reads.values())
        seconds, fetched = time.perf_counter() - began, nodes.fetched()
    shutil.rmtree(home)
    return Load(seconds, sum(fetched) / SIZE, max(fetched) / sum(fetched), failed)
