"""`run` as an everyday tool: a snapshot, a settings file, a short report, and a cache that can be seen and cleared."""

import json
import shlex
import subprocess
import sys
import time
import zlib

import pytest
from rig.process import Process, wait_until
from rig.proxy import BINARY, run
from rig.steps import KiB, MiB, seed
from rig.wire import body_bytes
from test_jobs import READ, shell  # noqa: F401
from test_small_objects import fill

EPOCHS = """
import sys, boto3
s3 = boto3.client("s3")
for _ in range(int(sys.argv[2])):
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=sys.argv[1])["Contents"]]
    print(sorted({s3.get_object(Bucket=sys.argv[1], Key=key)["Body"].read()[:3] for key in keys}))
"""


@pytest.fixture
def python(shell, bucket):  # noqa: F811
    def python(code, argument="0", flags=(), status=0):
        ended, output = run("run", *flags, "--", sys.executable, "-c", code, bucket, argument, env=shell)
        assert ended == status, output
        return output

    return python


@pytest.fixture
def nearside(shell):  # noqa: F811
    return lambda *arguments: run(*arguments, env=shell)


def test_the_cache_can_be_seen_and_cleared(direct, wire, python, nearside, bucket, path, tmp_path):
    def used():
        return int(subprocess.check_output(["du", "-sB1", tmp_path / ".cache"]).split()[0])

    seed(direct, path, 64 * MiB)
    python(READ)
    seen = json.loads(nearside("cache", "--json")[1])
    assert seen["path"].startswith(str(tmp_path)) and 64 * MiB <= seen["bytes"] <= used() + MiB
    for cleared, fetched in (f"s3://{bucket}/other", 0), (f"s3://{bucket}/data", 64):
        assert nearside("cache", "clear", cleared)[0] == 0
        wire.take()
        python(READ)
        assert body_bytes(wire.take()) // MiB == fetched
    assert nearside("cache", "clear")[0] == 0 and used() <= MiB


def test_a_snapshot_asks_once_a_run(direct, wire, python, bucket):
    paths = fill(direct, bucket, (f"set/{n:03}" for n in range(200)))
    for content in b"old", b"new":
        assert {direct.put(path, content).status for path in paths} == {200}
        time.sleep(1.1)
        assert python(EPOCHS, "3", ["--snapshot"]).count(str([content])) == 3
        assert len(wire.take()) <= 300
    python(EPOCHS, "3", ["--snapshot"])
    assert len(wire.take()) <= 60


def test_the_report_can_be_silent_or_json(direct, python, path, tmp_path):
    seed(direct, path, 4 * MiB)
    assert python(READ, flags=["--quiet"]).strip() == str(4 * MiB)
    python(READ, flags=["--report", tmp_path / "report.json"])
    assert 0 <= 4 * MiB - json.loads((tmp_path / "report.json").read_text())["saved"]["bytes"] < 64 * KiB


def test_the_users_settings_file_applies(direct, wire, python, path, tmp_path):
    (folder := tmp_path / ".config/nearside").mkdir(parents=True)
    (folder / "nearside.toml").write_text('[rules.none]\nmatch = "**"\ncache = false\n')
    seed(direct, path, 4 * MiB)
    python(READ), python(READ)
    assert body_bytes(wire.take()) == 8 * MiB


def test_advice_is_not_given_for_a_job_that_failed(wire, python):
    wire.latency = 0.05
    said = python(EPOCHS.replace("sys.argv[1]", "'no-such-bucket'"), "1", status=1)
    report = said.partition("nearside: ")[2]
    assert "max_age" not in report and "--snapshot" not in report and "NoSuchBucket" in report


def test_advice_is_not_given_for_files_that_change_between_runs(direct, wire, python, bucket):
    wire.latency = 0.05
    for turn in range(2):
        assert {direct.put(f"/{bucket}/set/{n}", b"%d" % turn * 9).status for n in range(20)} == {200}
        time.sleep(1.1)
        said = python(EPOCHS, "2")
    assert "max_age" not in said


def proposed_command(report):
    """The words of the command that a report proposes, which is all that follows."""
    _, found, rest = report.partition("nearside run --snapshot")
    return shlex.split(found + rest)


def test_the_report_proposes_a_snapshot_that_can_be_pasted(direct, wire, python, shell, bucket):  # noqa: F811
    fill(direct, bucket, (f"set/{n:03}.jpg" for n in range(30)))
    time.sleep(1.1)
    wire.latency = 0.02
    said = python(EPOCHS, "2", ["--memory", "64 MiB"])
    words = proposed_command(said)
    assert words[3:] == ["--memory", "64 MiB", "--", sys.executable, "-c", EPOCHS, bucket, "2"]
    assert "[rules." not in said
    wire.take()
    status, again = run(*words[1:], env=shell)
    assert status == 0 and len(wire.take()) <= 10 and "--snapshot" not in again


def test_a_short_job_gets_a_short_report(direct, wire, python, path):
    seed(direct, path, 4 * MiB)
    wire.latency = 0.2
    python(READ)
    report = python(READ).partition("nearside: ")[2]
    assert len(report.splitlines()) <= 4 and "saved 4.0 MiB" in report and "$0.00035" in report


POLLS = """
for _ in range(4):
    s3.get_object(Bucket=sys.argv[1], Key="state/latest.json")["Body"].read()
"""
LOCKS = """
s3.put_object(Bucket=sys.argv[1], Key="locks/mine", Body=b"")
s3.list_objects_v2(Bucket=sys.argv[1], Prefix="locks/")
"""
BARRIER = """
s3.put_object(Bucket=sys.argv[1], Key="out/part-0.csv", Body=b"")
for _ in range(5):
    try:
        s3.head_object(Bucket=sys.argv[1], Key="out/part-1.csv")
    except s3.exceptions.ClientError:
        pass
"""
WATCHES = """
for _ in range(5):
    s3.list_objects_v2(Bucket=sys.argv[1], Prefix="checkpoints/")
"""
CLAIMS = "s3.put_object(Bucket=sys.argv[1], Key='job.lock', IfNoneMatch='*')"
COMMITS = "s3.put_object(Bucket=sys.argv[1], Key='t/.hoodie/1.commit')"


@pytest.mark.parametrize(
    "more",
    [POLLS, LOCKS, BARRIER, WATCHES, CLAIMS, COMMITS],
    ids=["pointer", "lock", "barrier", "watcher", "conditional_write", "commit"],
)
def test_a_job_that_may_be_watching_for_others_gets_a_rule_and_no_snapshot(direct, wire, python, bucket, more):
    fill(direct, bucket, [*(f"set/{n:03}.jpg" for n in range(30)), "state/latest.json", "checkpoints/1.pt"])
    wire.latency = 0.02
    said = python(EPOCHS.replace("sys.argv[1])[", "sys.argv[1], Prefix='set/')[") + more, "2")
    assert "--snapshot" not in said and f'match = "{bucket}/set/' in said and ".config/nearside/nearside.toml" in said


@pytest.mark.parametrize("flags, times", [([], 1), (["--quiet"], 0)])
def test_a_long_job_that_only_waits_hears_once_while_it_runs(direct, wire, python, bucket, flags, times):
    fill(direct, bucket, (f"set/{n:03}.jpg" for n in range(10)))
    wire.latency = 0.2
    while_running, _, _ = python(EPOCHS + "print('the end')", "11" if times else "6", flags).rpartition("the end\n")
    assert while_running.count("nearside run --snapshot") == times


CHANGES = """
import os, sys, boto3
s3, bucket = boto3.client("s3"), sys.argv[1]
outside = boto3.client("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
def look():
    listed = [len(s3.list_objects_v2(Bucket=bucket, Prefix=each)["Contents"]) for each in ("set/", "t/_delta_log/")]
    keys = "set/0", "t/_delta_log/_last_checkpoint"
    print(*listed, *(s3.get_object(Bucket=bucket, Key=key)["Body"].read().decode() for key in keys))
def write(client, body, number):
    for key in "set/0", f"set/{number}", "t/_delta_log/_last_checkpoint", f"t/_delta_log/{number}.json":
        client.put_object(Bucket=bucket, Key=key, Body=body)
write(outside, b"before", 1), look()
write(outside, b"others", 2), look()
write(s3, b"own", 3), look()
"""


def test_a_snapshot_shows_its_own_writes_and_fresh_commit_logs(python):
    said = python(CHANGES, flags=["--snapshot", "--quiet"])
    assert said.splitlines() == ["2 2 before before", "2 3 before others", "4 4 own own"]


def test_a_report_that_cannot_be_written_stops_the_start(nearside, tmp_path):
    status, output = nearside("run", "--report", tmp_path / "no/report.json", "--", "touch", tmp_path / "ran")
    assert status == 1 and "--report" in output and not (tmp_path / "ran").exists()


def test_the_help_of_run_has_the_defaults_of_run(nearside):
    for_run, for_serve = (nearside(command, "--help")[1] for command in ("run", "serve"))
    assert "9800" in for_serve and "no disk tier" in for_serve
    assert "9800" not in for_run and "no disk tier" not in for_run and ".config/nearside/nearside.toml" in for_run


def test_a_warm_under_run_gets_its_figures(direct, nearside, bucket, path):
    seed(direct, path, 4 * MiB)
    report = nearside("run", "--", BINARY, "warm", f"s3://{bucket}")[1].partition("nearside: ")[2]
    assert report.startswith("warmed 1 object (4.0 MiB)") and "has loaded 4.0 MiB" in report


@pytest.mark.parametrize("is_beside_a_job", [False, True], ids=["alone", "beside_a_job"])
def test_the_cache_names_what_it_holds_and_frees_a_prefix(
    direct,
    wire,
    python,
    nearside,
    shell,  # noqa: F811
    bucket,
    tmp_path,
    is_beside_a_job,
):
    def held():
        seen = json.loads(nearside("cache", "--json")[1])
        return seen["bytes"] // (8 * MiB), {each["prefix"]: each["bytes"] // MiB for each in seen["prefixes"]}

    def read(folder):
        python(READ.replace("data.bin", f"{folder}/data.bin"), flags=["--disk", "256MiB"])
        return body_bytes(wire.take()) // MiB

    assert held() == (0, {}) and not (tmp_path / ".cache").exists()
    for folder, size in ("old", 32), ("new", 16):
        seed(direct, f"/{bucket}/{folder}/data.bin", size * MiB)
        time.sleep(1.1)  # an object's name is stored with its head, and a head only after its Last-Modified second
        assert read(folder) >= size
    command = [BINARY, "run", "--disk", "256MiB", "--", "sh", "-c", f"touch {tmp_path}/up; exec sleep 60"]
    job = Process(command, tmp_path / "log", shell)
    try:
        wait_until((tmp_path / "up").exists, "the job")
        if not is_beside_a_job:
            job.stop()
        assert held() == (6, {f"{bucket}/old/": 32, f"{bucket}/new/": 16})
        assert "of 256.0 MiB" in nearside("cache")[1] and f"s3://{bucket}/old/ (1 object)" in nearside("cache")[1]
        assert nearside("cache", "clear", f"s3://{bucket}/old/")[0] == 0
        assert held() == (2, {f"{bucket}/new/": 16}) and read("new") == 0
        assert nearside("cache", "clear")[0] == 0
        assert held() == (0, {}) and read("new") >= 16 and read("new") == 0
        assert job.alive() == is_beside_a_job
    finally:
        job.stop()


def test_clearing_the_cache_under_a_reader_costs_it_only_hits(direct, shell, nearside, bucket, tmp_path):  # noqa: F811
    objects = fill(direct, bucket, (f"set/{n}" for n in range(40)), 5 * KiB)
    objects |= fill(direct, bucket, (f"set/large{n}" for n in range(6)), 6 * MiB)
    code = f"""
import os, sys, zlib, boto3
s3 = boto3.client("s3")
while not os.path.exists("{tmp_path}/stop"):
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="{bucket}")["Contents"]]
    print(sum(zlib.crc32(s3.get_object(Bucket="{bucket}", Key=key)["Body"].read()) for key in keys), flush=True)
"""
    job = Process([BINARY, "run", "-q", "--memory", "8MiB", "--", sys.executable, "-c", code], tmp_path / "log", shell)
    try:
        for passes in range(1, 5):
            wait_until(lambda passes=passes: len(job.log.read_text().splitlines()) >= passes, "a pass")
            assert nearside("cache", "clear")[0] == 0
    finally:
        (tmp_path / "stop").touch()
    assert job.child.wait(30) == 0
    assert set(job.log.read_text().splitlines()) == {str(sum(map(zlib.crc32, objects.values())))}


def test_looking_at_the_cache_evicts_nothing(direct, start, nearside, path, disk):
    place = "--disk-path", disk["cache.disk_path"]
    assert nearside("run", *place, "--disk", "16MiB", "--", "true")[0] == 0
    proxy = start(disk)
    assert seed(direct, path, 48 * MiB) == proxy.client.get(path).body and proxy.process.stop() == 0
    before, after = (json.loads(nearside("cache", "--json", *place)[1])["bytes"] for _ in range(2))
    assert after >= before > 32 * MiB


def test_a_run_that_names_no_size_keeps_a_larger_one(nearside, tmp_path):
    def size_after(*flags):
        assert nearside("run", *flags, "--report", tmp_path / "report.json", "--", "true")[0] == 0
        return json.loads((tmp_path / "report.json").read_text())["tiers"][1]["capacity_bytes"] >> 30

    assert [size_after("--disk", "20GiB"), size_after(), size_after("--disk", "1GiB"), size_after()] == [20, 20, 1, 10]


def test_a_run_says_when_it_cuts_the_shared_cache(direct, python, nearside, path):
    seed(direct, path, 32 * MiB)
    python(READ)
    assert "cuts it" not in nearside("run", "--disk", "64MiB", "--", "true")[1]
    assert "cuts it to 16.0 MiB" in nearside("run", "--disk", "16MiB", "--", "true")[1]
