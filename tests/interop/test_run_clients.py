"""Each client reads under `nearside run`, however its user logs in, with no more than the line that the report gives."""

import os
import re
import sys

import pytest
from clients import Target, programs, wrapped
from rig.deploy import ROOT, tool
from rig.proxy import BINARY, run
from rig.store import ACCESS_KEY, SECRET_KEY

LOGINS = ["fixed", "process", "web identity"]
# They read no profile, with `run` or without, and `run` hands over only the keys that have to be fetched.
WITHOUT_PROFILES = {"obstore", "datafusion"}
NAMES_IN_REPORT = {
    "duckdb": "DuckDB",
    "pyarrow.fs": "pyarrow",
    "iceberg": "Iceberg",
    "datafusion": "DataFusion",
    "rclone": "rclone",
}
SPARK = """
import sys
from pyspark.sql import SparkSession
print("rows:", SparkSession.builder.getOrCreate().read.parquet(sys.argv[1]).count())
"""


@pytest.fixture(scope="module")
def lake(store):
    bucket = store.new_bucket(public=True)
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    return bucket


@pytest.fixture(scope="module")
def lines(store):
    """What the report gives to a job that sent nothing, by client."""
    _, report = run("run", "--", "true", env={"AWS_ENDPOINT_URL": store.client.url})
    return dict(re.findall(r"^    (\S[^:]*): (.*)$", report, re.MULTILINE))


def assert_read_as_the_user(wire, issuer, how, status, output):
    assert status == 0 and f"rows: {wrapped.ROWS}" in output, output
    assert "waited for the store" in output and " 0 B read" not in output and "refused" not in output, output
    signers = {each.headers["authorization"].split("Credential=")[1].split("/")[0] for each in wire.take()}
    assert signers == ({ACCESS_KEY} if how in ("fixed", "profile") else set(issuer.expiries)) and len(signers) == 1


@pytest.mark.parametrize(
    "client, how",
    [(client, how) for client in wrapped.READERS for how in LOGINS]
    + [(client, "profile") for client in wrapped.READERS if client not in WITHOUT_PROFILES]
    + [(client, "role") for client in ("boto3", "lance", "gdal")],
)
def test_each_client_reads_through_it(wire, issuer, login, lake, lines, client, how):
    line = lines[NAMES_IN_REPORT[client]] if client in NAMES_IN_REPORT else ""
    env = login(how) | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{wire.port}"}
    status, output = run("run", "--", sys.executable, "-c", wrapped.script(client, lake, line), env=env)
    assert_read_as_the_user(wire, issuer, how, status, output)


@pytest.mark.parametrize("how", LOGINS)
def test_spark_reads_through_it(wire, issuer, login, lake, lines, how, tmp_path):
    packages = programs.install("spark.py")
    jars = ":".join(
        str(jar) for name in ("hadoop-aws", "aws-java-sdk-bundle") for jar in packages.rglob(f"{name}-*.jar")
    )
    (tmp_path / "job.py").write_text(SPARK)
    submit = f"bash {packages}/pyspark/bin/spark-submit --master local --driver-class-path {jars}"
    submit += " --driver-java-options -XX:TieredStopAtLevel=1 --conf spark.ui.enabled=false"
    env = login(how) | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{wire.port}", "SPARK_LOCAL_IP": "127.0.0.1"}
    env |= {"SPARK_HOME": f"{packages}/pyspark", "PYSPARK_PYTHON": sys.executable}
    env |= {name: os.environ[name] for name in ["JAVA_HOME"] if name in os.environ}
    command = f"cd; {submit} {lines['Spark']} job.py s3a://{lake}/rows.parquet"
    assert_read_as_the_user(wire, issuer, how, *run("run", "--", "sh", "-c", command, env=env, seconds=200))


def test_the_manual_gives_the_same_lines(lines):
    manual = (ROOT / "docs/jobs.md").read_text()
    assert lines and [line for line in lines.values() if line.replace("|", "\\|") not in manual] == []


@pytest.mark.parametrize("number, how", [(0, "fixed"), (1, "none")])
def test_the_readmes_examples_run_as_written(store, direct, login, number, how, tmp_path):
    import pyarrow as pa
    from clients.queries import parquet

    examples = re.findall(
        r'^nearside run (?:--snapshot )?-- python -c "$.*?"$',
        (ROOT / "README.md").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    (bucket,) = re.findall(r"s3://([^/]+)/trips/", examples[number])
    store.new_bucket(public=how == "none", name=bucket)
    for fare in 2, 4:
        assert direct.put(f"/{bucket}/trips/{fare}.parquet", parquet(pa.table({"fare": [fare]}))).status == 200
    (tmp_path / "nearside").symlink_to(BINARY)
    env = login(how) | {"AWS_ENDPOINT_URL": direct.url, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    output = tool("sh", "-c", f"{examples[number]} 2>&1", env=env)
    assert output.startswith("3.0\nnearside: ") and "waited for the store" in output, output
