"""Read-only jobs over seeded data. Each builds new client objects, so only the endpoint can remember anything."""

from __future__ import annotations

import hashlib
import io
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import deltalake
import lance
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyiceberg.table import StaticTable

from . import (
    Target,
    arrow_files,
    boto3_client,
    datafusion_context,
    duckdb_connection,
    fsspec_files,
    iceberg_catalog,
    iceberg_options,
    polars_options,
    store_options,
)
from .workloads import MIB, noise, rows, totals

SMALL_FILES, LARGE_FILES, DELTA_COMMITS, ICEBERG_COMMITS = 300, 8, 30, 12
LARGE_ROWS, VECTORS, DIMENSIONS = 160_000, 100_000, 64
AGGREGATE = "SELECT c00 % 8 AS bin, count(*) AS n, sum(c10) AS a, max(c20) AS b FROM {} GROUP BY bin ORDER BY bin"


def parquet(table: pa.Table, row_group_size: int | None = None) -> bytes:
    sink = io.BytesIO()
    pq.write_table(table, sink, row_group_size=row_group_size, use_dictionary=False)
    return sink.getvalue()


def small_file(number: int) -> bytes:
    return parquet(rows(number * 5000, (number + 1) * 5000, number))


def large_file(number: int) -> bytes:
    """30 columns in 16 row groups, in order of `id`."""
    columns = np.random.default_rng(number).integers(0, 1 << 31, (29, LARGE_ROWS), np.int32)
    ids: object = np.arange(number * LARGE_ROWS, (number + 1) * LARGE_ROWS, dtype=np.int32)
    return parquet(pa.table({"id": ids} | {f"c{at:02}": each for at, each in enumerate(columns)}), LARGE_ROWS // 16)


def prepare(target: Target) -> None:
    s3, options = boto3_client(target), store_options(target)

    def put(key: str, body: bytes) -> None:
        s3.put_object(Bucket=target.bucket, Key=key, Body=body)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: put(f"small/{at:04}.parquet", small_file(at)), range(SMALL_FILES)))
        list(pool.map(lambda at: put(f"large/{at}.parquet", large_file(at)), range(LARGE_FILES)))
    put("archive.bin", noise(128 * MIB))

    for at in range(DELTA_COMMITS):
        batch = rows(at * 40_000, (at + 1) * 40_000, at)
        deltalake.write_deltalake(target.url("delta"), batch, mode="append", storage_options=options)

    with tempfile.TemporaryDirectory() as home:
        catalog = iceberg_catalog(target, Path(home))
        catalog.create_namespace("shop")
        table = catalog.create_table("shop.orders", rows(0, 1).schema)
        for at in range(ICEBERG_COMMITS):
            table.append(rows(at * 100_000, (at + 1) * 100_000, at))
        put("iceberg/current", table.metadata_location.encode())

    numbers = np.random.default_rng(0).random(VECTORS * DIMENSIONS, np.float32)
    vectors = rows(0, VECTORS).append_column("vector", pa.FixedSizeListArray.from_arrays(numbers, DIMENSIONS))
    dataset = lance.write_dataset(
        vectors, target.url("vectors.lance"), max_rows_per_file=25_000, storage_options=options
    )
    centroids = numbers[: 32 * DIMENSIONS].reshape(32, DIMENSIONS)  # given, because training is not repeatable
    dataset.create_index("vector", "IVF_FLAT", num_partitions=32, ivf_centroids=centroids)


def polars_glob(target: Target) -> object:
    scan = pl.scan_parquet(target.url("small/*.parquet"), **polars_options(target))
    return scan.group_by("part").agg(pl.len(), pl.col("value").sum()).sort("part").collect().rows()


def duckdb_columns(target: Target) -> object:
    with duckdb_connection(target) as db:
        return db.sql(AGGREGATE.format(f"'{target.url('large/*.parquet')}'")).fetchall()


def datafusion_columns(target: Target) -> object:
    context = datafusion_context(target)
    context.register_parquet("large", target.url("large/"))
    return context.sql(AGGREGATE.format("large")).to_pylist()


def pyarrow_filter(target: Target) -> object:
    dataset = ds.dataset(target.path("large"), filesystem=arrow_files(target))
    wanted = (pc.field("id") >= 300_000) & (pc.field("id") < 500_000)
    return totals(dataset.to_table(columns={"value": pc.field("c05")}, filter=wanted))


def delta_scan(target: Target) -> object:
    table = deltalake.DeltaTable(target.url("delta"), storage_options=store_options(target))
    return table.version(), totals(table.to_pyarrow_table(columns=["value"]))


def iceberg_scan(target: Target) -> object:
    """One whole-object GET of `iceberg/current` stands in for the call to a catalog."""
    location = boto3_client(target).get_object(Bucket=target.bucket, Key="iceberg/current")["Body"].read().decode()
    table = StaticTable.from_metadata(location, iceberg_options(target))
    return totals(table.scan(row_filter="id >= 250000", selected_fields=("value",)).to_arrow())


def lance_search(target: Target) -> object:
    dataset = lance.dataset(target.url("vectors.lance"), storage_options=store_options(target))
    probes = np.random.default_rng(1).random((10, DIMENSIONS), np.float32)
    searches = ({"column": "vector", "q": probe, "k": 10, "nprobes": 4} for probe in probes)
    return [dataset.to_table(["id", "_distance"], nearest=search)["id"].to_pylist() for search in searches]


def lance_take(target: Target) -> object:
    dataset = lance.dataset(target.url("vectors.lance"), storage_options=store_options(target))
    batches = np.random.default_rng(2).integers(0, VECTORS, (10, 32))
    return totals(*(dataset.take(batch.tolist()) for batch in batches))


def s3fs_sequential(target: Target) -> object:
    total = hashlib.sha256()
    with fsspec_files(target).open(target.path("archive.bin"), block_size=MIB) as source:
        while piece := source.read(64 * 1024):
            total.update(piece)
    return total.hexdigest()


QUERIES: dict[str, Callable[[Target], object]] = {
    "polars_glob": polars_glob,
    "duckdb_columns": duckdb_columns,
    "datafusion_columns": datafusion_columns,
    "pyarrow_filter": pyarrow_filter,
    "delta_scan": delta_scan,
    "iceberg_scan": iceberg_scan,
    "lance_search": lance_search,
    "lance_take": lance_take,
    "s3fs_sequential": s3fs_sequential,
}
