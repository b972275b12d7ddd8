"""`nearside run` with real clients, signals and a terminal, and what `explain` proposes."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest
from clients import Target, wrapped
from rig.process import clean_env, free_port, listening, wait_until
from rig.proxy import BINARY, run
from rig.steps import MiB, seed
from rig.store import ACCESS_KEY, SECRET_KEY


@pytest.fixture
def shell(store, tmp_path):
    return {
        "HOME": str(tmp_path),
        "AWS_ENDPOINT_URL": store.client.url,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
    }


@pytest.fixture
def profile(store, tmp_path):
    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    services = f"[services near]\ns3 =\n  endpoint_url = {store.client.url}\n"
    (tmp_path / ".aws/config").write_text(f"[profile work]\nregion = us-east-1\nservices = near\n{keys}{services}")
    return {"HOME": str(tmp_path), "AWS_PROFILE": "work"}


@pytest.fixture(scope="module")
def lake(store):
    bucket = store.new_bucket()
    wrapped.prepare(Target(store.client.url, ACCESS_KEY, SECRET_KEY, bucket))
    return bucket


@pytest.mark.parametrize("client", wrapped.READERS)
@pytest.mark.parametrize("setup", ["shell", "profile"])
def test_each_client_reads_through_it(request, lake, client, setup):
    argv = [sys.executable, "-c", wrapped.script(client, lake)]
    status, output = run("run", "--", *argv, env=request.getfixturevalue(setup))
    assert status == 0 and f"rows: {wrapped.ROWS}" in output, output
    assert "waited for the store" in output and " 0 B read" not in output, output


def test_gdals_own_variables_name_the_store(store, lake, shell):
    del shell["AWS_ENDPOINT_URL"]
    shell |= {"AWS_S3_ENDPOINT": f"127.0.0.1:{store.port}", "AWS_HTTPS": "NO"}
    status, output = run("run", "--", sys.executable, "-c", wrapped.script("gdal", lake), env=shell)
    assert status == 0 and "waited for the store" in output, output


def test_a_bucket_in_upstream_is_one_of_the_callers_store(lake, shell):
    status, output = run("run", "--upstream", f"s3://{lake}", "--", BINARY, "stats", "--json", env=shell)
    assert status == 0 and shell["AWS_ENDPOINT_URL"].removeprefix("http://") in output, output


@pytest.mark.parametrize("chosen, is_refused", [("work", False), ("colleague", False), ("staging", True)])
def test_a_profile_of_another_store_never_writes_to_this_one(direct, bucket, profile, tmp_path, chosen, is_refused):
    with (tmp_path / ".aws/config").open("a") as file:
        for name, place in (
            ("colleague", f"endpoint_url = {direct.url}/"),
            ("staging", f"endpoint_url = http://127.0.0.1:{free_port()}"),
        ):
            file.write(f"[profile {name}]\n{place}\naws_access_key_id = {name}\naws_secret_access_key = secret\n")
    client = f"boto3.Session(profile_name='{chosen}').client('s3')"
    script = f"import boto3; {client}.put_object(Bucket='{bucket}', Key='k', Body=b'1')"
    _, output = run("run", "--", sys.executable, "-c", script, env=profile)
    assert ("AWS_PROFILE=staging" in output) == (direct.get(f"/{bucket}/k").status == 404) == is_refused, output


@pytest.mark.parametrize("chosen, is_refused", [("work", False), ("staging", True)])
def test_nor_does_one_whose_keys_come_from_a_process(direct, bucket, profile, tmp_path, chosen, is_refused):
    keys = tmp_path / "keys.json"
    keys.write_text(json.dumps({"Version": 1, "AccessKeyId": "temporary", "SecretAccessKey": "secret"}))
    with (tmp_path / ".aws/config").open("a") as file:
        place = f"endpoint_url = http://127.0.0.1:{free_port()}"
        file.write(f"[profile staging]\n{place}\ncredential_process = cat {keys}\n")
    client = f"boto3.Session(profile_name='{chosen}').client('s3')"
    script = f"import boto3; {client}.put_object(Bucket='{bucket}', Key='k', Body=b'1')"
    _, output = run("run", "--", sys.executable, "-c", script, env=profile)
    assert ("AWS_PROFILE=staging" in output) == (direct.get(f"/{bucket}/k").status == 404) == is_refused, output


def test_each_spelling_of_no_proxy_keeps_its_hosts(shell):
    with running("echo $NO_PROXY $no_proxy", shell | {"NO_PROXY": "a", "no_proxy": "b"}) as (_, lists):
        assert [each.split(",")[:2] for each in lists] == [["a", "127.0.0.1"], ["b", "127.0.0.1"]]


def test_neither_taken_disks_nor_its_own_damaged_trace_stop_a_run(lake, shell, tmp_path):
    job = "run", "--disk", "1GiB", "--", sys.executable, "-c", wrapped.script("boto3", lake)
    assert run(*job, env=shell)[0] == 0
    (trace,) = (tmp_path / ".cache/nearside/traces").iterdir()
    trace.write_bytes(b"\0" + trace.read_bytes()[1:])
    with contextlib.ExitStack() as others:
        for _ in range(4):
            others.enter_context(running("echo ready; read -r line", shell))
        status, output = run(*job, env=shell)
    assert status == 0 and "memory alone" in output, output
    assert trace.read_bytes().startswith(b"nearside trace")


@contextlib.contextmanager
def running(script, env):
    argv = [BINARY, "run", "--", "sh", "-c", script]
    with subprocess.Popen(argv, env=clean_env(env), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job, job.stdout.readline().split()
        finally:
            job.kill()


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def children(pid):
    return [each for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()]


def test_stdin_and_stdout_are_the_commands_own(shell):
    with running("echo ready; read -r line; echo got $line", shell) as (job, _):
        assert job.communicate("this\n")[0] == "got this\n" and job.returncode == 0


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_reaches_the_command(shell, name):
    with running(f"trap 'exit 9' {name}; sleep 0.3; echo ready; while :; do sleep 0.05; done", shell) as (job, _):
        job.send_signal(signal.Signals[f"SIG{name}"])
        assert job.wait(20) == 9


def test_a_signal_ends_the_wait_for_a_reader_that_outlives_the_command(direct, path, shell):
    seed(direct, path, 64 * MiB)
    with running("echo $AWS_ENDPOINT_URL_S3; read -r line", shell) as (job, (url,)), urlopen(url + path):
        job.stdin.write("\n"), job.stdin.flush()
        wait_until(lambda: not listening(int(url.rpartition(":")[2])), "the drain")
        assert job.poll() is None
        job.send_signal(signal.SIGTERM)
        assert job.wait(20) == 0


@pytest.mark.parametrize("victim", ["nearside", "command"])
def test_nothing_outlives_a_kill(shell, victim):
    grandchild = "sleep 300 &" if victim == "nearside" else ""
    with running(f"{grandchild} sleep 0.3; echo $AWS_ENDPOINT_URL_S3 $$ $!; read -r line", shell) as (job, words):
        family = [*words[1:], *children(job.pid)]
        os.kill(job.pid if victim == "nearside" else int(words[1]), signal.SIGKILL)
        assert job.wait(20) == -signal.SIGKILL
        wait_until(lambda: not any(map(is_alive, family)), "the end of every process")
        assert not listening(int(words[0].rpartition(":")[2]))


def test_ctrl_c_at_a_terminal_arrives_once(shell):
    counts = "import os, signal, time\nseen = []\nsignal.signal(2, lambda *_: seen.append(1))\ntime.sleep(0.3)\n"
    counts += "print('tty', os.isatty(0), flush=True)\ntime.sleep(1.5)\nprint('interrupts', len(seen))"
    terminal, near = pty.openpty()
    argv = ["setsid", "--ctty", BINARY, "run", "--", sys.executable, "-c", counts]
    with subprocess.Popen(argv, env=clean_env(shell), stdin=near, stdout=near, stderr=near) as job:
        shown = b""
        while b"\n" not in shown:
            shown += os.read(terminal, 4096)
        os.write(terminal, b"\x03")
        assert job.wait(20) == 0
    shown += os.read(terminal, 4096)
    os.close(terminal), os.close(near)
    assert b"tty True" in shown and b"interrupts 1" in shown and b"sent nothing through the proxy" in shown


def proposals(proxy):
    return json.loads(run("explain", "--json", "--admin", proxy.admin.url)[1])["proposals"]


def test_a_proposal_can_be_pasted_and_spares_what_changes(direct, start, wire, bucket):
    proxy, wire.latency = start(), 0.01
    steady = f"/{bucket}/a%20%22b%22%2A%5C/data"
    others = [f"/{bucket}/t/_delta_log/_last_checkpoint", f"/{bucket}/i/metadata/snap.avro", f"/{bucket}/moving/data"]
    for path in steady, *others:
        seed(direct, path, 10)
    for turn in range(3):
        assert {proxy.client.get(path).status for path in (steady, *others)} == {200}
        seed(direct, others[-1], 10, turn + 1)
    (only,) = proposals(proxy)
    assert tomllib.loads(only["settings"]) and only["saves_seconds"] >= 0.02

    proxy.process.stop()
    proxy.config.write_text(f"{proxy.config.read_text()}{only['settings']}\n")
    proxy.start()
    outcomes = [[proxy.client.get(path).headers["x-cache"] for _ in range(2)][1] for path in (steady, *others)]
    assert outcomes == ["HIT", "REVALIDATED", "REVALIDATED", "REVALIDATED"]


@pytest.mark.parametrize(
    "rule, proposed",
    [
        ({"match": "**/*.json", "cache": False}, None),
        ({"match": "BUCKET/*/x", "max_age": "forever"}, None),
        ({"match": "BUCKET/trips/*", "max_age": "1h"}, None),
        ({"match": "BUCKET/**", "max_age": "forever"}, {"max_age": "forever", "list_max_age": "5m"}),
        ({"match": "**", "stale_if_error": "90m"}, {"max_age": "5m", "list_max_age": "5m", "stale_if_error": "1h 30m"}),
    ],
)
def test_a_proposal_takes_nothing_from_a_running_rule(direct, start, wire, bucket, rule, proposed):
    taken = f"{bucket}_trips".replace("-", "_")
    rule = rule | {"match": rule["match"].replace("BUCKET", bucket)}
    proxy, wire.latency = start({f"rules.{taken}.{key}": value for key, value in rule.items()}), 0.01
    paths = [f"/{bucket}/trips/a.csv", f"/{bucket}/trips/latest.json"]
    for path in paths:
        seed(direct, path, 10)
    for path in [f"/{bucket}?list-type=2&prefix=trips%2F", *paths] * 3:
        assert proxy.client.get(path).status == 200
    told = json.loads(run("explain", "--json", "--admin", proxy.admin.url)[1])
    rules = [tomllib.loads(each["settings"]) for each in told["proposals"]]
    if proposed:
        assert rules == [{"rules": {f"{taken}_2": {"match": f"{bucket}/trips/*"} | proposed}}]
    else:
        assert rules == [] and any(f"rules.{taken}" in note for note in told["notes"])


@pytest.mark.parametrize("place", ["file", "object"])
def test_a_damaged_trace_is_replaced_and_a_short_run_replaces_nothing(direct, start, bucket, tmp_path, place):
    file, key = tmp_path / "job.trace", f"/{bucket}/job.trace"
    settings = {"prefetch.trace": str(file) if place == "file" else f"s3:/{key}"}
    paths = [f"/{bucket}/{name}" for name in "abcdefgh"]
    for path in paths:
        seed(direct, path, 10)

    def after_reading(paths):
        proxy = start(settings)
        assert all(proxy.client.get(path).status == 200 for path in paths)
        assert proxy.process.stop() == 0
        return file.read_bytes() if place == "file" else direct.get(key).body

    damaged = b"nearside trace 1\ncut"
    file.write_bytes(damaged), direct.put(key, damaged)
    whole = after_reading(paths)
    assert whole != damaged and whole == after_reading(paths[:2]) == after_reading([])


def test_a_trace_stays_within_a_keys_paths(direct, start, wire, bucket, tmp_path):
    settings = {"prefetch.trace": str(tmp_path / "job.trace")}
    mine, theirs = [f"/{bucket}/mine/a", f"/{bucket}/mine/b"], f"/{bucket}/theirs/c"
    first = start(settings)
    for path in (*mine, theirs):
        assert seed(direct, path, 10) == first.client.get(path).body
    first.process.stop()
    wire.take()
    key = {"access_key_id": "a", "secret_access_key": "s", "paths": [f"{bucket}/mine/"]}
    proxy = start(settings | {f"auth.keys.a.{field}": value for field, value in key.items()})
    time.sleep(0.3)
    assert wire.take() == []
    assert proxy.client.but(access_key="a", secret_key="s").get(mine[0]).status == 200
    wait_until(lambda: any(each.target == mine[1] for each in wire.log), "the next step")
    assert theirs not in {each.target for each in wire.take()}


def test_the_command_keeps_its_huge_pages(tmp_path):
    """The proxy turns its own off before a folder."""
    script = "grep THP_enabled /proc/self/status"
    status, output = run(
        "run", "--upstream", f"file://{tmp_path}", "--", "sh", "-c", script, env={"HOME": str(tmp_path)}
    )
    assert status == 0 and subprocess.check_output(["sh", "-c", script], text=True) in output
