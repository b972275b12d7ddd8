from __future__ import annotations

import sys

from .engines import many_files, queries, relay
from .harness import Bench
from .rates import cores, disk, hot, peers, signed
from .scale import connections, drive, large_disk, objects, scale

DEFAULT = hot, disk, relay, queries
BENCHMARKS = {
    each.__name__: each
    for each in (*DEFAULT, many_files, peers, signed, cores, drive, scale, connections, objects, large_disk)
}
VARIABLES = """
ROUNDS=3        how many measurements each median is taken of
SCALE=1         multiplies the sizes of many_files, drive, connections, objects and large_disk
LATENCY_MS      the store's distance: 50 for queries, 150 for many_files
QUERIES=a,b     only these queries
TMPDIR          where the caches and the store keep their files

To draw the table of queries or many_files: run exec python -m bench.chart <TABLE >CHART.svg"""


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
