from __future__ import annotations

import sys

from .aged import aged
from .cluster import cluster
from .engines import (
    analyst,
    explain,
    held_out,
    huge,
    jobs,
    many_files,
    queries,
    relaxed,
    relay,
    replay,
    snapshot,
    stream,
)
from .fairness import fairness
from .harness import Bench
from .listing import folder_listing, listing
from .overhead import memory, overhead
from .peers import peers
from .rates import cores, disk, hot, percentiles, signed
from .record import record
from .scale import connections, drive, large_disk, objects, objects_on_disk, scale

DEFAULT = hot, disk, relay, queries
WHOLE_JOBS = analyst, jobs, relaxed, snapshot, peers, replay, aged, explain, held_out, many_files, cluster, record
RATES = stream, percentiles, signed, cores, drive, fairness, overhead, listing
SIZES = memory, scale, objects, objects_on_disk, connections, large_disk, huge, folder_listing
BENCHMARKS = {each.__name__: each for each in (*DEFAULT, *WHOLE_JOBS, *RATES, *SIZES)}
VARIABLES = """
ROUNDS=3        how many measurements each median is taken of
SCALE=1         multiplies the sizes of aged's cache, many_files, cluster, drive, fairness, scale and those below it
LATENCY_MS      the store's distance: 150 for many_files, 50 for queries and the other jobs
ONLY=PATTERN    only the queries, jobs or listings whose names match; for record, the suites
SETTINGS=JSON   dotted keys to add to the settings of queries, jobs and listings; null removes one
TMPDIR          where the caches and the store keep their files

To draw a table of queries or jobs: run exec python -m bench.chart <TABLE >CHART.svg"""


def main(names: list[str]) -> int:
    if not set(names) <= set(BENCHMARKS):
        for name, each in BENCHMARKS.items():
            print(f"{name:15} {(each.__doc__ or '').splitlines()[0]}")
        print(VARIABLES)
        return 0 if names == ["help"] else 2
    for each in [BENCHMARKS[name] for name in names] or DEFAULT:
        with Bench() as bench:
            each(bench)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
