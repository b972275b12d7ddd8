"""The same work through Nearside and through what people otherwise put in front of S3.

The peers never ask the store whether an object has changed, so Nearside is allowed an age, as in `relaxed`. Each round
runs the work directly, then once through each new server, and then warm through the servers in turn.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import NamedTuple

from clients import Target, command_env
from rig.peers import Nginx, Rclone
from rig.proxy import Proxy, s3_upstream

from .engines import RELAXED, SETTINGS, Comparison, Work, at, prepared
from .harness import CORES, ROUNDS, Bench, timed

OURS = "nearside"
PEERS = "nginx", "rclone"
SERVERS = OURS, *PEERS
WARM_RUNS = 3  # they are short, so one alone is mostly noise
# The commit logs of Delta Lake, Lance and Iceberg. Nearside asks the store for them whatever age is allowed.
COMMIT_LOG = re.compile(r"_delta_log|_versions|\.metadata\.json")
ROW = "{:25} {:>8}" + " {:>9}" * 2 * len(SERVERS)


class Gain(NamedTuple):
    """Speed, as a multiple of direct."""

    cold: float
    warm: float


@dataclass
class Outcome:
    """What came of one job. Each server has either a gain or a failure."""

    direct_seconds: float = 0
    reads_a_commit_log: bool = False
    gains: dict[str, Gain] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)


class Failure(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def peers(bench: Bench) -> None:
    """The queries and jobs through nginx and rclone, beside Nearside as in relaxed.

    nginx caches slices of 1 MiB, listings and 404s. Cold, Nearside is 4.7 times as fast as nginx, and 6.3 times as fast
    as rclone on the jobs that rclone completes. On lance_take, nginx gains 1.7 times cold and Nearside 1.4.
    """
    from clients.jobs import JOBS, Job
    from clients.queries import QUERIES, prepare

    jobs = prepared(bench, {name: Job(prepare, query) for name, query in QUERIES.items()} | JOBS)
    comparison = Comparison(bench)
    print(ROW.format("", "", *SERVERS, *SERVERS))
    print(ROW.format("work", "direct s", *["cold ×"] * len(SERVERS), *["warm ×"] * len(SERVERS)))
    outcomes = {}
    for name, work in jobs.items():
        outcome = outcomes[name] = measure(comparison, work)
        mark = " *" if outcome.reads_a_commit_log else ""
        print(row(name + mark, f"{outcome.direct_seconds:.2f}", outcome), flush=True)
    print_summary(outcomes)


def measure(comparison: Comparison, work: Work) -> Outcome:
    outcome = Outcome()
    trials = Trials(comparison, work)
    direct: list[float] = []
    cold: dict[str, list[float]] = {name: [] for name in SERVERS}
    warm: dict[str, list[float]] = {name: [] for name in SERVERS}

    def run(name: str, port: int, times: dict[str, list[float]]) -> None:
        if name in outcome.failures:
            return
        try:
            times[name].append(trials.seconds(port, timeout=10 + 4 * max(direct)))
        except Failure as failure:
            if name == OURS:
                raise
            outcome.failures[name] = failure

    for _ in range(ROUNDS):
        direct.append(trials.seconds(comparison.wire.port))
        outcome.reads_a_commit_log = any(COMMIT_LOG.search(each.target) for each in comparison.wire.take())
        with contextlib.ExitStack() as running:
            ports = {}
            # Nearside comes last, so that the peers' slow cold runs do not use up the age that it is allowed.
            for name in reversed(SERVERS):
                if name not in outcome.failures:
                    server = start(comparison, name)
                    running.callback(server.process.kill_tree)
                    ports[name] = server.port
                    run(name, server.port, cold)
                    comparison.wire.take()  # waits until the server has stopped reading ahead
            for name in [*ports] * WARM_RUNS:
                run(name, ports[name], warm)
        comparison.wire.take()
    outcome.direct_seconds = median(direct)
    for name in SERVERS:
        if name not in outcome.failures:
            outcome.gains[name] = Gain(*(outcome.direct_seconds / median(times[name]) for times in (cold, warm)))
    return outcome


def start(comparison: Comparison, name: str) -> Proxy | Nginx | Rclone:
    bench, upstream = comparison.bench, comparison.wire.port
    if name == OURS:
        return bench.proxy(s3_upstream(upstream) | RELAXED | SETTINGS)
    home = bench.folder()
    if name == "nginx":
        return Nginx(home, upstream, workers=len(CORES))
    return Rclone(home, command_env(at(bench, upstream), home))


class Trials:
    """Runs one job in the comparison's engine, and checks each answer against the store's own."""

    def __init__(self, comparison: Comparison, work: Work) -> None:
        self.comparison = comparison
        self.work = work
        self.wanted = self.warm_up()

    def warm_up(self) -> object:
        bench = self.comparison.bench
        return self.comparison.engine.apply(self.work, [at(bench, bench.store.port)])

    def seconds(self, port: int, timeout: float | None = None) -> float:
        engine = self.comparison.engine
        pending = engine.apply_async(attempt, [self.work, at(self.comparison.bench, port)])
        try:
            seconds, answer, error = pending.get(timeout)
        except multiprocessing.TimeoutError:
            self.comparison.replace_engine()
            self.warm_up()
            raise Failure("hung", f"no answer within {timeout:.0f} s") from None
        if error:
            raise Failure("failed", error)
        if answer != self.wanted:
            raise Failure("wrong", "the answer is not the store's")
        return seconds


def attempt(work: Work, target: Target) -> tuple[float, object, str]:
    """The seconds, the answer and any error. The error is text, since not every engine's errors can be pickled."""
    # A full collection takes longer than some warm runs, and must not land in one server's turn.
    gc.disable()
    try:
        return *timed(lambda: work(target)), ""
    except BaseException as error:  # noqa: BLE001 - a panic in a Rust library is no Exception
        return 0, None, " ".join(repr(error).split())
    finally:
        gc.enable()


def row(label: str, direct: str, outcome: Outcome) -> str:
    def cell(name: str, column: int) -> str:
        if name in outcome.gains:
            return f"{outcome.gains[name][column]:.2f}"
        return outcome.failures[name].kind if name in outcome.failures else "-"

    return ROW.format(label, direct, *(cell(name, column) for column in range(len(Gain._fields)) for name in SERVERS))


def print_summary(outcomes: Mapping[str, Outcome]) -> None:
    completed = {name: [each for each in outcomes.values() if name in each.gains] for name in SERVERS}
    means = Outcome()
    for name in SERVERS:
        if gains := [each.gains[name] for each in completed[name]]:
            means.gains[name] = Gain(*map(geometric_mean, zip(*gains, strict=True)))
    print(row("geometric_mean", "-", means))
    print(
        "* reads a commit log, which the peers would serve stale. A mean leaves out what its server did not complete."
    )
    for job, outcome in outcomes.items():
        for name, failure in outcome.failures.items():
            print(f"{name}, {job}: {failure!s:.200}")
    for peer in PEERS:
        print_lead("cold", peer, "that it completes", completed[peer], lambda gain: gain.cold)
    without_logs = [each for each in completed["nginx"] if not each.reads_a_commit_log]
    print_lead("warm", "nginx", "that read no commit log", without_logs, lambda gain: gain.warm)


def print_lead(turn: str, peer: str, which: str, outcomes: Iterable[Outcome], speed: Callable[[Gain], float]) -> None:
    if leads := [speed(each.gains[OURS]) / speed(each.gains[peer]) for each in outcomes]:
        print(f"{turn}, {OURS} over {peer}, on the {len(leads)} jobs {which}: {geometric_mean(leads):.2f}")
