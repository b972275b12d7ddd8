"""Jobs that prefetching was not tuned on. They show what it does for work that nobody foresaw: do not tune on them."""

from __future__ import annotations

import hashlib
import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from . import Target, command_env, datafusion_context
from .jobs import Job, upload
from .workloads import noise, tree_digests


def prepare_recordings(target: Target) -> None:
    def files(number: int) -> list[tuple[str, bytes]]:
        stem = (
            f"recordings/site-{'abcdef'[number % 6]}/device{number % 5}/{hashlib.md5(b'%d' % number).hexdigest()[:10]}"
        )
        return [(f"{stem}.flac", noise(30_000 + number * 7919 % 600_000, number)), (f"{stem}.txt", noise(300, number))]

    upload(target, (file for number in range(150) for file in files(number)))


def rclone_tree(target: Target) -> object:
    """Stages a tree of recordings and their transcripts on a local disk, with rclone's default four transfers."""
    with tempfile.TemporaryDirectory() as home:
        copy = ["rclone", "copy", f"store:{target.path('recordings')}", f"{home}/staged"]
        subprocess.run(copy, env=command_env(target, Path(home)), check=True, capture_output=True)
        return tree_digests(Path(home, "staged"))


def prepare_exports(target: Target) -> None:
    def file(number: int) -> bytes:
        shop, amount = np.random.default_rng(number).integers(0, 100_000, (2, 8000))
        sink = io.BytesIO()
        pyarrow.csv.write_csv(pa.table({"shop": shop % 50, "amount": amount}), sink)
        return sink.getvalue()

    regions = "apac", "emea", "latam", "na"
    upload(target, ((f"exports/region={regions[n % 4]}/sales_{n // 4:04}_part_00.csv", file(n)) for n in range(96)))


def datafusion_csv(target: Target) -> object:
    """A warehouse's CSV export in partitions: DataFusion infers the schema, and then scans three partitions of four."""
    context = datafusion_context(target)
    context.sql(f"CREATE EXTERNAL TABLE sales STORED AS CSV LOCATION '{target.url('exports/')}'")
    query = "SELECT region, shop, sum(amount) AS total FROM sales WHERE region <> 'na' GROUP BY 1, 2 ORDER BY 1, 2"
    return context.sql(query).to_pylist()


JOBS = {job.run.__name__: job for job in (Job(prepare_recordings, rclone_tree), Job(prepare_exports, datafusion_csv))}
