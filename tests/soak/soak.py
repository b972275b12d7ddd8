"""Reads and writes through one proxy with a small cache, while its upstream fails and the proxy is killed.

Exits with 1 after a wrong byte, a read older than promised, a lost write, a crash, or memory past the bound.
"""

from __future__ import annotations

import argparse
import itertools
import random
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rig.proxy import Proxy, s3_upstream
from rig.steps import MiB
from rig.store import Store
from rig.wire import Exchange, Fault, Wire
from workload import FINDINGS, RANGE_MAX_AGE, Workload

MEMORY, DISK = 32 * MiB, 128 * MiB
MEMORY_BOUND = 1.1 * MEMORY + 256 * MiB
NAMES, READERS, WRITERS = 160, 6, 3
STEPS = 120  # a run's outages, kills and samples happen on this grid


def choose_fault(workload: Workload, dice: random.Random, exchange: Exchange) -> Fault | None:
    if dice.random() > 0.08:
        return None
    faults = [Fault(status=500), Fault(status=503), Fault(lose_reply=True), Fault(delay=0.5)]
    if exchange.method == "GET":
        faults += [Fault(cut_after=int(2 ** dice.uniform(0, 20)))] * 2
    workload.count("faults injected")
    return dice.choice(faults)


def repeat(job: Callable[[], None], pause: float, stop: threading.Event, workload: Workload) -> None:
    while not stop.wait(pause):
        try:
            job()
        except Exception:  # noqa: BLE001 - a request that hangs ends here too, by the client's timeout
            workload.report("unexpected answers", traceback.format_exc())


def start_clients(workload: Workload, seed: int, pause: float, stop: threading.Event) -> list[threading.Thread]:
    def write(writer: int, dice: random.Random) -> None:
        own = workload.histories[writer::WRITERS]  # so that a name's writes never overlap
        workload.write(dice, dice.choice(own[: dice.choice((3, len(own)))]), through_proxy=dice.random() < 0.6)

    seeds = itertools.count(seed * 1000)
    jobs = [(partial(workload.read, random.Random(next(seeds))), pause) for _ in range(READERS)]
    jobs += [(partial(write, n, random.Random(next(seeds))), 5 * pause) for n in range(WRITERS)]
    threads = [threading.Thread(target=repeat, args=(*job, stop, workload), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    return threads


def disturb(step: int, proxy: Proxy, wire: Wire, workload: Workload) -> None:
    """Kills come in the first half only, so that the second shows one process's memory over time."""
    if step % 6 == 3:
        wire.close()
        time.sleep(1)
        wire.open()
        workload.count("outages")
    if step % 6 == 0 and step <= STEPS // 2:
        proxy.process.kill()
        proxy.start()
        workload.count("kills")


def sample(proxy: Proxy) -> str:
    process = Path(f"/proc/{proxy.process.child.pid}")
    resident = int((process / "status").read_text().split("VmRSS:")[1].split()[0]) // 1024
    return f"{resident:4} MiB resident, {len(list((process / 'fd').iterdir())):3} descriptors"


def watch(seconds: float, proxy: Proxy, wire: Wire, workload: Workload) -> list[str]:
    """Disturbs the run until its time is up; gives what went wrong with the process itself."""
    began = time.monotonic()
    for step in range(1, STEPS + 1):
        time.sleep(max(0, began + seconds * step / STEPS - time.monotonic()))
        if not proxy.process.alive():
            return [f"the proxy ended with {proxy.process.child.returncode}"]
        if proxy.process.peak_rss() > MEMORY_BOUND:
            return [f"the proxy's memory reached {proxy.process.peak_rss() // MiB} MiB"]
        if step % 6 == 0:
            print(f"{time.monotonic() - began:5.0f} s: {sample(proxy)}, {workload.counts['reads']} reads", flush=True)
        wire.log.clear()
        disturb(step, proxy, wire, workload)
    return []


def soak(home: Path, minutes: float, seed: int, pause: float) -> bool:
    with ExitStack() as cleanup:
        store = Store(home / "store")
        cleanup.callback(store.process.kill)
        wire = Wire(store.port, latency=0.005)
        settings = {
            "cache.memory": f"{MEMORY // MiB}MiB",
            "cache.disk": f"{DISK // MiB}MiB",
            "cache.disk_path": str(home / "disk"),
            "freshness.range_max_age": f"{RANGE_MAX_AGE}s",
        }
        proxy = Proxy(home / "proxy", settings | s3_upstream(wire.port)).start()
        cleanup.callback(lambda: proxy.process.kill())

        workload, dice = Workload(proxy.client, store.client, store.new_bucket(), NAMES), random.Random(seed)
        for history in workload.histories:
            workload.write(dice, history, through_proxy=False)
        wire.fault = partial(choose_fault, workload, dice)
        stop = threading.Event()
        clients = start_clients(workload, seed, pause, stop)
        problems = watch(60 * minutes, proxy, wire, workload)
        stop.set()
        for client in clients:
            client.join()

    problems += [line for line in proxy.process.log.read_text(errors="replace").splitlines() if "panicked at" in line]
    if workload.counts["failed reads"] > workload.counts["reads"]:
        problems.append("most reads failed")
    for name in [*sorted(set(workload.counts) - set(FINDINGS)), *FINDINGS]:
        print(f"{workload.counts[name]:14,} {name}")
    print(*problems, sep="\n")
    return not problems and not any(workload.counts[finding] for finding in FINDINGS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pause", type=float, default=0.2, help="seconds that each reader rests between reads")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="nearside-soak-") as home:
        sys.exit(0 if soak(Path(home), options.minutes, options.seed, options.pause) else 1)


if __name__ == "__main__":
    main()
