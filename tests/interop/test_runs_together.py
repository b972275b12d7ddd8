"""All runs of one user share one disk tier, whatever their stores and credentials, and none depends on another."""

import contextlib
import json
import os
import signal
import subprocess
import uuid
from dataclasses import dataclass

import pytest
from rig.process import clean_env
from rig.proxy import BINARY, run
from rig.s3 import Client
from rig.steps import KiB, MiB, blob, seed, together
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import Fault, Wire, body_bytes
from test_jobs import shell  # noqa: F401
from test_small_objects import fill, hit_share, shuffled

TELL = 'echo "$NEARSIDE_ENDPOINT_URL" "$NEARSIDE_ADMIN_URL"; read -r line; true'


@dataclass
class Run:
    process: subprocess.Popen
    client: Client
    admin: Client

    def stats(self):
        return json.loads(self.admin.get("/api/stats").body)

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0


@pytest.fixture
def begin(shell):  # noqa: F811
    """Begins a run whose command only waits, so that the test can be its client."""
    with contextlib.ExitStack() as stack:

        def begin(*flags, **variables):
            env = clean_env(shell | variables)
            # The last word makes each a job of its own, which replays no other's trace.
            argv = [BINARY, "run", *flags, "--", "sh", "-c", TELL, uuid.uuid4().hex]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(argv, env=env, **pipes))
            stack.callback(process.kill)
            port, admin = (int(url.rstrip("/").rpartition(":")[2]) for url in process.stdout.readline().split())
            return Run(process, Client(port, env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"]), Client(admin))

        yield begin


def fetched_by_a_later_run(begin, wire, objects, **variables):
    wire.take()
    later = begin(**variables)
    assert all(later.client.get(path).body == data for path, data in objects.items())
    later.end()
    return body_bytes(wire.take())


def test_runs_at_once_download_once_and_keep_it(direct, wire, begin, bucket, path):
    objects = fill(direct, bucket, (f"set/{n:03x}" for n in range(50)), 9 * KiB) | {path: seed(direct, path, 30 * MiB)}
    runs = together(lambda _: begin(), range(5))
    together(lambda n: hit_share(runs[n].client, objects, shuffled(objects, n)), range(5))
    assert body_bytes(wire.take()) <= 1.2 * sum(map(len, objects.values()))
    together(Run.end, runs)
    assert fetched_by_a_later_run(begin, wire, objects) == 0


def test_a_warm_cache_is_warm_beside_another_run_which_does_not_count_it(direct, wire, begin, path):
    objects = {path: seed(direct, path, 20 * MiB)}
    assert fetched_by_a_later_run(begin, wire, objects) >= 20 * MiB
    first, second = begin(), begin()
    assert second.client.get(path).body == objects[path]
    assert body_bytes(wire.take()) <= KiB
    assert (
        second.stats()["served_bytes"]["shared"] == 20 * MiB and second.stats()["shared_cache"]["health"] == "healthy"
    )
    idle = first.stats()
    assert (idle["requests"], sum(idle["served_bytes"].values()), idle["upstreams"][0]["requests"]) == (0, 0, 0)


def test_footers_are_kept_too(direct, wire, begin, path):
    data, _first = seed(direct, path, 8 * MiB + 10 * KiB), begin()
    for most in MiB, KiB:
        assert begin().client.get(path, "-500000").body == data[-500_000:]
        assert body_bytes(wire.take()) <= most


def test_another_run_never_gets_an_old_version(direct, begin, path):
    runs = begin(), begin(), begin()
    for turn, writer in enumerate([direct, runs[0].client, runs[1].client]):
        data = seed(writer, path, 9 * MiB, turn)
        assert all(each.client.get(path).body == data for each in reversed(runs))


def test_each_run_keeps_its_own_store_and_credentials(direct, wire, begin, start, bucket, path):
    """Both stores have an object of this name, and the run that holds the disk tier has a key that neither accepts."""
    other_store = start({"upstreams.default.url": "memory://"})
    assert other_store.client.put(f"/{bucket}").status == 200
    other_wire, ours, theirs = Wire(other_store.port), seed(direct, path, 9 * MiB), blob(9 * MiB, "other")
    assert other_store.client.put(path, theirs).status == 200
    elsewhere = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{other_wire.port}"}
    runs = begin(AWS_ACCESS_KEY_ID="stranger"), begin(), begin(**elsewhere)
    assert (runs[1].client.get(path).body, runs[2].client.get(path).body) == (ours, theirs)
    assert all(ACCESS_KEY in each.headers["authorization"] for each in wire.take())
    assert [runs[0].client.get(path, wanted).status for wanted in ("", "100-199")] == [403, 403]
    together(Run.end, runs)
    assert fetched_by_a_later_run(begin, wire, {path: ours}) == 0
    assert fetched_by_a_later_run(begin, other_wire, {path: theirs}, **elsewhere) == 0


def test_a_run_without_the_right_gets_nothing_from_the_cache(direct, begin, path):
    data, first = seed(direct, path, MiB), begin()
    assert first.client.get(path).body == data
    refused = begin(AWS_SECRET_ACCESS_KEY=SECRET_KEY[::-1]).client
    assert [refused.get(path, wanted).status for wanted in ("", "100-199")] == [403, 403]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_read_outlasts_the_run_that_holds_the_disk(direct, wire, begin, bucket, path, how):
    data, first, second = seed(direct, path, 96 * MiB), begin(), begin("--memory", "32MiB")
    with second.client.stream(path) as body:
        got = body.read(MiB)
        os.kill(first.process.pid, how)
        assert got + body.read() == data
    if how != signal.SIGSTOP:
        first.process.wait(30)
        later = {f"/{bucket}/later": seed(direct, f"/{bucket}/later", 9 * MiB)}
        hit_share(second.client, later, later)
        second.end()
        assert fetched_by_a_later_run(begin, wire, later) == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_read_outlasts_the_run_that_was_fetching_its_bytes(direct, wire, begin, path, how):
    data, first, second = seed(direct, path, 6 * MiB), begin(), begin()
    wire.rate = 2 * MiB
    with second.client.stream(path) as theirs, first.client.stream(path) as ours:
        assert theirs.read(KiB) == data[:KiB]
        os.kill(second.process.pid, how)
        wire.rate = 0
        assert ours.read() == data


def test_a_store_that_fails_one_run_fails_no_other(direct, wire, begin, path):
    data, first, second = seed(direct, path, MiB), begin(), begin(AWS_ACCESS_KEY_ID="unlucky")
    wire.fault = lambda each: Fault(status=500, delay=0.2) if "unlucky" in each.headers["authorization"] else None
    failed, served = together(lambda each: each.client.get(path), [second, first])
    assert failed.status == 500 and served.body == data


def test_a_disk_that_cannot_be_reached_leaves_a_run_its_memory(direct, start, begin, path, tmp_path):
    """As when the folder is on NFS, and a run on another machine holds it."""
    start({"cache.disk_path": str(tmp_path / "disk")})
    data, alone = seed(direct, path, 9 * MiB), begin("--disk-path", tmp_path / "disk")
    assert alone.client.get(path).body == data
    assert alone.stats()["shared_cache"]["last_error"]["cause"].endswith("cannot be reached.")


def test_runs_that_cannot_meet_still_run(direct, begin, path, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/nearside-runs").touch()
    data, runs = seed(direct, path, MiB), [begin("--disk-path", tmp_path / "disk") for _ in range(2)]
    assert all(each.client.get(path).body == data for each in runs)


@pytest.mark.parametrize("first_ends", [False, True])
def test_a_purge_reaches_the_disk_from_any_run(direct, wire, begin, bucket, first_ends):
    objects, first, second = fill(direct, bucket, ["gone/a", "kept/a"], MiB), begin(), begin()
    hit_share(second.client, objects, objects)
    if first_ends:
        first.end()
    assert run("purge", f"s3://{bucket}/gone/", "--admin", second.admin.url)[0] == 0
    assert fetched_by_a_later_run(begin, wire, objects) // MiB == 1


def test_the_extra_tiers_of_earlier_releases_go(shell, tmp_path):  # noqa: F811
    home = tmp_path / ".cache/nearside"
    for number in range(4):
        (home / f"disk-{number}").mkdir(parents=True)
        (home / f"disk-{number}/kept").touch()
        (home / f"disk-{number}.lock").touch()
    assert run("run", "--", "true", env=shell)[0] == 0
    assert [each.parent.name for each in home.glob("disk-*/kept")] == ["disk-0"]
