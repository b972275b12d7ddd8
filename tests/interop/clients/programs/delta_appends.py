"""Three writers append to one Delta table, committing by a copy with R2's create-only header."""

from __future__ import annotations

import multiprocessing
import os
import sys

import deltalake
import pyarrow as pa

WRITERS, APPENDS = 3, 15
OPTIONS = {
    "aws_endpoint_url": os.environ["AWS_ENDPOINT_URL"],
    "aws_allow_http": "true",
    "copy_if_not_exists": "header: cf-copy-destination-if-none-match: *",
}


def append(url: str, writer: int) -> list[int]:
    """The values whose commits were acknowledged."""
    acknowledged = []
    for value in range(writer * APPENDS, (writer + 1) * APPENDS):
        try:
            deltalake.write_deltalake(url, pa.table({"value": [value]}), mode="append", storage_options=OPTIONS)
        except deltalake.exceptions.CommitFailedError:
            continue
        acknowledged.append(value)
    return acknowledged


if __name__ == "__main__":
    url = f"s3://{sys.argv[1]}/table"
    deltalake.write_deltalake(url, pa.table({"value": [-1]}), storage_options=OPTIONS)
    with multiprocessing.get_context("spawn").Pool(WRITERS) as pool:
        each = pool.starmap(append, [(url, writer) for writer in range(WRITERS)])
    stored = deltalake.DeltaTable(url, storage_options=OPTIONS).to_pyarrow_table()["value"].to_pylist()
    acknowledged = sorted(value for values in each for value in values)
    assert sorted(stored) == [-1, *acknowledged], f"{len(acknowledged)} acknowledged, {len(stored) - 1} in the table"
    print(len(acknowledged), flush=True)
    os._exit(0)
