"""Lists one flat folder of empty files through the proxy, page by page: `run exec python -m bench_listing [COUNT]`."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from rig.proxy import Proxy


def measure(root: Path, home: Path, count: int) -> None:
    """Prints the proxy's cost so far at each tenth of the bucket `flat`."""
    proxy = Proxy(home, {"upstreams.default.url": f"file://{root}"}).start()
    try:
        listed, position = 0, ""
        while listed < count:
            page = proxy.client.get(f"/flat?list-type=2{position}")
            if page.status == 503:  # as an SDK would; the pass over the folder goes on meanwhile
                print(f"{listed:>9} keys: a page timed out", flush=True)
                page = proxy.client.get(f"/flat?list-type=2{position}")
            assert page.fields("Key") == [name(number) for number in range(listed, min(listed + 1000, count))]
            listed += 1000
            if listed % max(count // 10, 1000) == 0:
                cpu, memory = proxy.process.cpu_seconds(), proxy.process.peak_rss() >> 20
                print(f"{listed:>9} keys {cpu:6.1f} s of CPU {memory:4} MiB at most", flush=True)
            if listed < count:
                position = f"&continuation-token={page.field('NextContinuationToken')}"
    finally:
        proxy.process.kill()


def name(number: int) -> str:
    return f"part-{number:07}.parquet"


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home, "root/flat")
        folder.mkdir(parents=True)
        for number in range(count):
            (folder / name(number)).touch()
        measure(folder.parent, Path(home), count)


if __name__ == "__main__":
    main()
