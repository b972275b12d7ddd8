"""Each client's ordinary work. A workload needs an empty bucket; its summary is the same on any correct S3."""

from __future__ import annotations

import hashlib
import json
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import deltalake
import lance
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from botocore.exceptions import ClientError
from pyarrow.fs import FileSelector, FileType

from . import (
    Target,
    arrow_files,
    boto3_client,
    command_env,
    datafusion_context,
    duckdb_connection,
    fsspec_files,
    iceberg_catalog,
    polars_options,
    store_options,
)

MIB = 1 << 20
ODD_NAMES = ["with space.txt", "plus+and&equals=.txt", "percent%20sign.txt", "ünï/日本.txt"]


def noise(size: int, seed: int = 0) -> bytes:
    return np.random.default_rng(seed).bytes(size)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def rows(start: int, stop: int, seed: int = 0) -> pa.Table:
    ids = np.arange(start, stop)
    return pa.table({"id": ids, "part": ids % 4, "value": np.random.default_rng(seed).integers(0, 1 << 32, len(ids))})


def wide_rows(count: int) -> pa.Table:
    """About 1 KiB a row that no codec shrinks, to reach a writer's multipart threshold cheaply."""
    blobs = pa.Array.from_buffers(pa.binary(1024), count, [None, pa.py_buffer(noise(count * 1024))])
    return rows(0, count).append_column("blob", blobs.cast(pa.binary()))


def vector_rows(start: int, stop: int) -> pa.Table:
    numbers = np.random.default_rng(start).random((stop - start) * 16, np.float32)
    return rows(start, stop).append_column("vector", pa.FixedSizeListArray.from_arrays(numbers, 16))


def totals(*tables: Any) -> tuple[int, int]:
    """Row count and sum of `value`."""
    arrow = [pa.table(each) for each in tables]
    return sum(map(len, arrow)), sum(pc.sum(each["value"]).as_py() or 0 for each in arrow)


def same(found: Any, *expected: pa.Table) -> tuple[int, int]:
    read, written = totals(found), totals(*expected)
    assert read == written, f"read {read}, wrote {written}"
    return read


def keys(target: Target, prefix: str = "") -> list[str]:
    pages = boto3_client(target).get_paginator("list_objects_v2").paginate(Bucket=target.bucket, Prefix=prefix)
    return [each["Key"] for page in pages for each in page.get("Contents", [])]


def drop(target: Target, prefix: str) -> None:
    doomed = [{"Key": key} for key in keys(target, prefix)]
    boto3_client(target).delete_objects(Bucket=target.bucket, Delete={"Objects": doomed})
    assert not keys(target, prefix)


def refusal(call: Callable[..., object], **arguments: object) -> str:
    try:
        call(**arguments)
    except ClientError as error:
        return str(error.response["Error"]["Code"])
    raise AssertionError(f"accepted: {arguments}")


def make_tree(home: Path) -> Path:
    small = [*ODD_NAMES, *(f"logs/{number}.log" for number in range(8))]
    contents = {"big.bin": noise(20 * MIB), "empty": b""} | {name: noise(2000, at) for at, name in enumerate(small)}
    for name, data in contents.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(data)
    return home


def tree_digests(home: Path) -> dict[str, str]:
    return {str(file.relative_to(home)): digest(file.read_bytes()) for file in home.rglob("*") if file.is_file()}


def command(target: Target, home: Path, *program: str) -> Callable[..., bytes]:
    def run(*arguments: str | Path, stdin: bytes = b"") -> bytes:
        argv, env = [*program, *arguments], command_env(target, home)
        done = subprocess.run(argv, input=stdin, env=env, capture_output=True, timeout=120, check=False)
        assert done.returncode == 0, f"{argv}: {done.stderr.decode(errors='replace')}"
        return done.stdout

    return run


def boto3_work(target: Target, tmp: Path) -> object:
    s3, bucket = boto3_client(target), {"Bucket": target.bucket}
    big, note = bucket | {"Key": "big.bin"}, bucket | {"Key": "note"}

    def read(where: dict[str, str], **options: str | int) -> bytes:
        return bytes(s3.get_object(**where, **options)["Body"].read())

    s3.head_bucket(**bucket)
    for seed in 1, 2:
        (tmp / "up").write_bytes(data := noise(20 * MIB, seed))
        s3.upload_file(str(tmp / "up"), **big)
        s3.download_file(**big, Filename=str(tmp / "down"))
        assert (tmp / "down").read_bytes() == data
        assert read(big, Range="bytes=-100") == data[-100:]
        assert read(big, Range="bytes=1000-1999") == data[1000:2000]
    assert read(big, PartNumber=2) == data[8 * MIB : 16 * MIB]
    s3.copy(big, target.bucket, "copy.bin")
    assert read(bucket | {"Key": "copy.bin"}) == data

    first = s3.put_object(**note, Body=b"first", ContentType="text/plain", Metadata={"owner": "a"}, IfNoneMatch="*")
    assert read(note) == b"first"
    refusals = [
        refusal(s3.put_object, **note, Body=b"never", IfNoneMatch="*"),
        refusal(s3.get_object, **note, IfNoneMatch=first["ETag"]),
        refusal(s3.get_object, **note, Range="bytes=5-"),
    ]
    s3.put_object(**note, Body=b"later", ContentType="text/csv", Metadata={"owner": "b"}, IfMatch=first["ETag"])
    refusals.append(refusal(s3.get_object, **note, IfMatch=first["ETag"]))
    s3.put_object_tagging(**note, Tagging={"TagSet": [{"Key": "tier", "Value": "hot"}]})
    tags = s3.get_object_tagging(**note)["TagSet"]
    reply = s3.get_object(**note)
    assert reply["Body"].read() == b"later"
    described = {name: reply.get(name) for name in ("ETag", "ContentType", "Metadata")}
    link = boto3_client(target, signature_version="s3v4").generate_presigned_url("get_object", note)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link, timeout=30) as shared:
        assert shared.read() == b"later"

    for name in ODD_NAMES:
        s3.put_object(**bucket, Key=f"odd/{name}", Body=name.encode())
        assert read(bucket | {"Key": f"odd/{name}"}) == name.encode()
    upload = s3.create_multipart_upload(**bucket, Key="abandoned")["UploadId"]
    s3.abort_multipart_upload(**bucket, Key="abandoned", UploadId=upload)
    pages = s3.get_paginator("list_objects_v2").paginate(**bucket, PaginationConfig={"PageSize": 3})
    listed = [(each["Key"], each["Size"], each["ETag"]) for page in pages for each in page["Contents"]]
    assert len(listed) == 3 + len(ODD_NAMES)

    s3.delete_object(**note)
    drop(target, "")
    refusals += [refusal(s3.get_object, **note), refusal(s3.get_object, **big, Range="bytes=-100")]
    assert refusals == ["PreconditionFailed", "304", "InvalidRange", "PreconditionFailed", "NoSuchKey", "NoSuchKey"]
    return {"listed": listed, "described": described, "tags": tags}


def awscli_work(target: Target, tmp: Path) -> object:
    aws = command(target, tmp, sys.executable, "-m", "awscli", "--endpoint-url", target.endpoint, "s3")
    tree = make_tree(tmp / "up")
    # MinIO answers an empty upload without `100 Continue`, and botocore then stalls on that connection's next reply.
    (tree / "empty").unlink()
    aws("sync", tree, target.url("tree"))
    aws("sync", target.url("tree"), tmp / "down")
    assert tree_digests(tmp / "down") == tree_digests(tree)
    aws("cp", "-", target.url("tree/big.bin"), stdin=(data := noise(20 * MIB, 1)))
    assert aws("cp", target.url("tree/big.bin"), "-") == data
    aws("mv", target.url("tree/big.bin"), target.url("moved.bin"))
    listed = [line.split(maxsplit=3)[2:] for line in aws("ls", "--recursive", target.url()).decode().splitlines()]
    aws("rm", "--recursive", target.url())
    assert not keys(target)
    return {"listed": listed, "tree": tree_digests(tmp / "down")}


def s3fs_work(target: Target, tmp: Path) -> object:
    files, big = fsspec_files(target), target.path("big.bin")
    for seed in 1, 2:
        data = noise(12 * MIB, seed)
        with files.open(big, "wb", block_size=5 * MIB) as sink:
            sink.write(data[: 6 * MIB])
            sink.write(data[6 * MIB :])
        with files.open(big, block_size=MIB) as source:
            for at in 7 * MIB, 0, len(data) - 10:
                source.seek(at)
                assert source.read(100) == data[at : at + 100]
        assert files.cat_file(big) == data
    with files.open(big, "ab") as sink:
        sink.write(b"tail")
    assert files.cat_file(big, start=-8) == data[-4:] + b"tail"
    tree = make_tree(tmp / "up")
    files.put(str(tree), target.path("tree"), recursive=True)
    files.get(target.path("tree"), str(tmp / "down"), recursive=True)
    assert tree_digests(tmp / "down") == tree_digests(tree)
    files.mv(target.path("tree/logs/0.log"), target.path("moved.log"))
    assert len(files.glob(target.path("tree/**/*.log"))) == 7
    found = files.find(target.bucket, detail=True)
    files.rm([big, target.path("moved.log"), target.path("tree")], recursive=True)
    assert not files.exists(big) and not keys(target)
    return {name.removeprefix(target.path()): info["size"] for name, info in found.items()}


def pyarrow_work(target: Target, tmp: Path) -> object:
    files, big, folder, seen = arrow_files(target), target.path("big.parquet"), target.path("dataset"), []
    pq.write_table(table := wide_rows(16_000), big, filesystem=files, row_group_size=4000)
    assert pq.read_table(big, filesystem=files).equals(table)
    pq.write_table(table := rows(0, 100), big, filesystem=files)
    assert pq.read_table(big, filesystem=files).equals(table)
    for seed in 1, 2:
        table = rows(0, 20_000, seed)
        layout = {"partitioning": ["part"], "partitioning_flavor": "hive", "existing_data_behavior": "delete_matching"}
        ds.write_dataset(table, folder, filesystem=files, format="parquet", **layout)
        wanted = (pc.field("part") == 2) & (pc.field("id") > 5000)
        dataset = ds.dataset(folder, filesystem=files, partitioning="hive")
        seen.append(same(dataset.to_table(filter=wanted), table.filter(wanted)))
    files.move(big, target.path("moved.parquet"))
    assert files.get_file_info(big).type == FileType.NotFound
    infos = files.get_file_info(FileSelector(target.bucket, recursive=True))
    listed = sorted(each.path.removeprefix(target.path()) for each in infos)
    files.delete_dir(folder)
    files.delete_file(target.path("moved.parquet"))
    assert not keys(target)
    return {"seen": seen, "listed": listed}


def polars_work(target: Target, tmp: Path) -> object:
    options, big, seen = polars_options(target), target.url("big.parquet"), []
    for table in wide_rows(80_000), rows(0, 5000, 1), rows(0, 5000, 2):
        pl.DataFrame(table).write_parquet(big, compression="uncompressed", **options)
        seen.append(same(pl.read_parquet(big, **options), table))
    for seed in 1, 2:
        table = rows(0, 20_000, seed)
        pl.DataFrame(table).write_parquet(target.url("dataset/"), partition_by="part", **options)
        scan = pl.scan_parquet(target.url("dataset/**/*.parquet"), hive_partitioning=True, **options)
        seen.append(same(scan.filter(pl.col("part") == 2).collect(), table.filter(pc.field("part") == 2)))
        pl.LazyFrame(table).sink_csv(target.url("table.csv"), **options)
        seen.append(same(pl.scan_csv(target.url("table.csv"), **options).collect(), table))
    listed = keys(target)
    drop(target, "dataset/part=0/")
    rest = pl.scan_parquet(target.url("dataset/**/*.parquet"), **options).collect()
    seen.append(same(rest, table.filter(pc.field("part") != 0)))
    return {"seen": seen, "listed": listed}


def duckdb_work(target: Target, tmp: Path) -> object:
    big, seen = target.url("big.parquet"), []
    with duckdb_connection(target) as db:

        def write(table: pa.Table, url: str, options: str) -> None:
            db.register("source", table)
            db.execute(f"COPY source TO '{url}' ({options})")

        def read(source: str) -> pa.Table:
            return db.sql(f"SELECT value FROM {source}").to_arrow_table()

        db.execute("SET s3_uploader_max_filesize = '50GB'")  # parts of 5 MiB
        for table in wide_rows(16_000), rows(0, 5000, 1), rows(0, 5000, 2):
            write(table, big, "FORMAT parquet, COMPRESSION uncompressed")
            seen.append(same(read(f"'{big}'"), table))
        for seed in 1, 2:
            table = rows(0, 20_000, seed)
            write(table, target.url("dataset"), "FORMAT parquet, PARTITION_BY (part), OVERWRITE_OR_IGNORE")
            found = read(f"'{target.url('dataset/*/*.parquet')}' WHERE part = 2")
            seen.append(same(found, table.filter(pc.field("part") == 2)))
            write(table, target.url("table.csv"), "FORMAT csv")
            seen.append(same(read(f"'{target.url('table.csv')}'"), table))
        listed = keys(target)
        drop(target, "dataset/part=0/")
        seen.append(same(read(f"'{target.url('dataset/*/*.parquet')}'"), table.filter(pc.field("part") != 0)))
    return {"seen": seen, "listed": listed}


def datafusion_work(target: Target, tmp: Path) -> object:
    seen = []

    def write(table: pa.Table, key: str, options: str) -> None:
        context = datafusion_context(target)
        context.from_arrow(table, "source")
        context.sql(f"COPY source TO '{target.url(key)}' {options}").collect()

    def read(key: str, kind: str, where: str = "true") -> pa.Table:
        context = datafusion_context(target)  # a context remembers listings
        context.sql(f"CREATE EXTERNAL TABLE stored STORED AS {kind} LOCATION '{target.url(key)}'").collect()
        return context.sql(f"SELECT value FROM stored WHERE {where}").to_arrow_table()

    for table in wide_rows(16_000), rows(0, 5000, 1), rows(0, 5000, 2):
        write(table, "big.parquet", "STORED AS parquet OPTIONS ('format.compression' 'uncompressed')")
        seen.append(same(read("big.parquet", "parquet"), table))
    for seed in 1, 2:
        table = rows(0, 20_000, seed)
        write(table, "dataset/", "STORED AS parquet PARTITIONED BY (part)")
        seen.append(same(read("dataset/", "parquet", "part = '2'"), table.filter(pc.field("part") == 2)))
        drop(target, "dataset/")
        write(table, "table.csv", "STORED AS csv")
        seen.append(same(read("table.csv", "csv"), table))
    return {"seen": seen, "listed": keys(target)}


def deltalake_work(target: Target, tmp: Path) -> object:
    url, options, seen = target.url("delta"), store_options(target), []
    batches = [rows(at * 1000, (at + 1) * 1000, at) for at in range(10)]

    def append(table: pa.Table, where: str = url) -> None:
        patient = deltalake.CommitProperties(max_commit_retries=100)
        deltalake.write_deltalake(where, table, mode="append", storage_options=options, commit_properties=patient)

    def load(version: int | None = None, where: str = url) -> deltalake.DeltaTable:
        return deltalake.DeltaTable(where, version, storage_options=options)

    for batch in batches[:2]:
        append(batch)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, batches[2:]))
    assert load().version() == 9
    seen.append(same(load().to_pyarrow_table(), *batches))
    seen.append(same(load(1).to_pyarrow_table(), *batches[:2]))
    load().create_checkpoint()
    load().delete("id < 500")
    load().optimize.compact()
    assert load().vacuum(retention_hours=0, enforce_retention_duration=False, dry_run=False)
    load().create_checkpoint()
    seen.append(same(load().to_pyarrow_table(), batches[0].slice(500), *batches[1:]))
    assert len(load().file_uris()) == len(keys(target, "delta/part-")) == 1

    drop(target, "delta/")
    batches = [rows(at * 1000, (at + 1) * 1000, 100 + at) for at in range(10)]
    for batch in batches:
        append(batch)
    load().create_checkpoint()  # the name of the first table's checkpoint, with other contents
    assert load().version() == 9
    seen.append(same(load().to_pyarrow_table(), *batches))
    seen.append(same(load(1).to_pyarrow_table(), *batches[:2]))

    append(table := wide_rows(16_000), target.url("wide"))
    seen.append(same(load(where=target.url("wide")).to_pyarrow_table(), table))
    return {"seen": seen, "log": keys(target, "delta/_delta_log/")}


def lance_work(target: Target, tmp: Path) -> object:
    url, options, seen = target.url("table.lance"), store_options(target), []
    batches = [vector_rows(at * 1000, (at + 1) * 1000) for at in range(5)]
    everything = pa.concat_tables(batches)

    def append(table: pa.Table) -> None:
        lance.write_dataset(table, url, mode="append", storage_options=options)

    def load(version: int | None = None) -> lance.LanceDataset:
        return lance.dataset(url, version, storage_options=options)

    lance.write_dataset(batches[0], url, storage_options=options)
    append(batches[1])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, batches[2:]))
    assert load().version == 5
    seen.append(same(load().to_table(), everything))
    seen.append(same(load().take([3, 999, 1500]), everything.take([3, 999, 1500])))
    load().create_scalar_index("id", "BTREE")
    load().create_index("vector", "IVF_FLAT", num_partitions=4)
    seen.append(same(load().to_table(filter="id = 4321"), everything.slice(4321, 1)))
    probe = {"column": "vector", "q": everything["vector"][1234].as_py(), "k": 5, "nprobes": 4}
    nearest = load().to_table(nearest=probe)["id"].to_pylist()
    assert nearest[0] == 1234
    load().delete("id < 10")
    load().delete("id < 500")
    load().tags.create("early", 2)
    seen.append(same(load().to_table(), everything.slice(500)))
    seen.append(same(load(2).to_table(), *batches[:2]))
    load().tags.update("early", 1)
    seen.append(same(lance.dataset(url, "early", storage_options=options).to_table(), batches[0]))
    load().tags.delete("early")
    load().optimize.compact_files()
    assert load().cleanup_old_versions(timedelta(0), delete_unverified=True).old_versions
    seen.append(same(load().to_table(), everything.slice(500)))

    drop(target, "table.lance/")
    lance.write_dataset(table := wide_rows(16_000), url, storage_options=options)
    assert load().version == 1 and load().to_table().equals(table)
    lance.write_dataset(small := rows(0, 100, 1), url, mode="overwrite", storage_options=options)
    seen += [same(load().to_table(), small), same(load(1).to_table(), table)]
    return {"seen": seen, "nearest": nearest}


def lance_two_buckets(target: Target, second_bucket: str, tmp: Path) -> object:
    """One dataset with data files in two buckets behind the same endpoint."""
    url, options = target.url("table.lance"), store_options(target)
    second = Target(target.endpoint, target.access_key, target.secret_key, second_bucket)
    batches = [rows(at * 1000, (at + 1) * 1000, at) for at in range(3)]
    bases = [lance.DatasetBasePath(second.url("extra"), name="extra")]
    lance.write_dataset(batches[0], url, initial_bases=bases, target_bases=["extra"], storage_options=options)
    lance.write_dataset(batches[1], url, mode="append", storage_options=options)
    lance.write_dataset(batches[2], url, mode="append", target_bases=["extra"], storage_options=options)
    assert (len(keys(target, "table.lance/data/")), len(keys(second))) == (1, 2)
    everything, dataset = pa.concat_tables(batches), lance.dataset(url, storage_options=options)
    seen = [same(dataset.to_table(), everything), same(dataset.take([5, 1005, 2005]), everything.take([5, 1005, 2005]))]
    dataset.delete("id < 500")
    return [*seen, same(lance.dataset(url, storage_options=options).to_table(), everything.slice(500))]


def pyiceberg_work(target: Target, tmp: Path) -> object:
    catalog, seen = iceberg_catalog(target, tmp), []
    batches = [rows(at * 1000, (at + 1) * 1000, at) for at in range(3)]

    def scan(**options: object) -> pa.Table:
        return catalog.load_table("shop.orders").scan(**options).to_arrow()

    catalog.create_namespace("shop")
    table = catalog.create_table("shop.orders", batches[0].schema)
    with table.update_spec() as spec:
        spec.add_identity("part")
    for batch in batches:
        table.append(batch)
    seen += [same(scan(), *batches), same(scan(row_filter="id >= 2000"), batches[2])]
    table.delete("id < 500")
    seen.append(same(scan(), batches[0].slice(500), *batches[1:]))
    table.overwrite(replacement := rows(0, 1000, 9))
    seen += [same(scan(), replacement), same(scan(snapshot_id=table.snapshots()[0].snapshot_id), batches[0])]
    operations = [each.summary.operation.value for each in table.snapshots()]
    catalog.purge_table("shop.orders")
    assert all(key.endswith("/") for key in keys(target))  # PyArrow leaves directory markers

    wide = wide_rows(16_000)
    catalog.create_table("shop.orders", wide.schema).append(wide)
    return {"seen": [*seen, same(scan(), wide)], "operations": operations}


def rclone_work(target: Target, tmp: Path) -> object:
    parts = ["--s3-upload-cutoff=8M", "--multi-thread-cutoff=8M", "--multi-thread-chunk-size=8M"]
    rclone = command(target, tmp, "rclone", "--retries=1", *parts)
    tree, remote = make_tree(tmp / "up"), f"store:{target.path('tree')}"
    for seed in 1, 2:
        (tree / "big.bin").write_bytes(data := noise(20 * MIB, seed))
        (tree / f"logs/{seed}.log").unlink()
        rclone("sync", tree, remote)
        rclone("sync", remote, tmp / "down")
        assert tree_digests(tmp / "down") == tree_digests(tree)
        assert rclone("cat", "--offset=1000", "--count=50", f"{remote}/big.bin") == data[1000:1050]
    rclone("check", tree, remote)
    rclone("touch", "--timestamp=2020-01-02T03:04:05", f"{remote}/logs/0.log")  # new metadata under the same ETag
    assert json.loads(rclone("lsjson", "--stat", f"{remote}/logs/0.log"))["ModTime"].startswith("2020-01-0")
    rclone("rcat", f"{remote}/piped", stdin=noise(MIB))
    rclone("moveto", f"{remote}/piped", f"{remote}/moved")
    listed = json.loads(rclone("lsjson", "--recursive", "--files-only", "--hash", remote))
    rclone("purge", remote)
    assert not keys(target)
    return sorted((each["Path"], each["Size"], each.get("Hashes", {}).get("md5", "")) for each in listed)


def s5cmd_work(target: Target, tmp: Path) -> object:
    s5cmd = command(target, tmp, "s5cmd", "--endpoint-url", target.endpoint)
    tree = make_tree(tmp / "up")
    for seed in 1, 2:
        (tree / "big.bin").write_bytes(data := noise(20 * MIB, seed))
        s5cmd("cp", "--part-size=5", f"{tree}/", target.url("tree/"))
        s5cmd("cp", "--part-size=5", target.url("tree/*"), f"{tmp / 'down'}/")
        assert tree_digests(tmp / "down") == tree_digests(tree)
        assert s5cmd("cat", target.url("tree/big.bin")) == data
    shutil.rmtree(tree / "logs")
    s5cmd("sync", "--delete", "--size-only", f"{tree}/", target.url("tree/"))
    s5cmd("pipe", target.url("piped"), stdin=noise(MIB))
    s5cmd("mv", target.url("piped"), target.url("moved"))
    listed = [json.loads(line) for line in s5cmd("--json", "ls", target.url("*")).splitlines()]
    s5cmd("rm", target.url("*"))
    assert not keys(target)
    return sorted((each["key"].removeprefix(target.url()), each.get("size", 0), each["etag"]) for each in listed)


WORKLOADS: dict[str, Callable[[Target, Path], object]] = {
    "boto3": boto3_work,
    "awscli": awscli_work,
    "s3fs": s3fs_work,
    "pyarrow": pyarrow_work,
    "polars": polars_work,
    "duckdb": duckdb_work,
    "datafusion": datafusion_work,
    "deltalake": deltalake_work,
    "lance": lance_work,
    "pyiceberg": pyiceberg_work,
    "rclone": rclone_work,
    "s5cmd": s5cmd_work,
}
