"""Who gets the memory when it is short: stalled and slow readers, names with no object, and warmed data."""

import socket
import time
from contextlib import ExitStack

import pytest
from rig.process import wait_until
from rig.proxy import run
from rig.steps import MiB, delete_many, span, together


@pytest.fixture
def plant(tmp_path):
    """Makes an object of zeros in the bucket `lake`, and gives its path."""

    def plant(key, size):
        file = tmp_path / "files/lake" / key
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("wb") as sink:
            sink.truncate(size)
        return f"/lake/{key}"

    return plant


@pytest.fixture
def over_files(start, tmp_path):
    (tmp_path / "files/lake").mkdir(parents=True)
    return lambda settings: start({"upstreams.default.url": f"file://{tmp_path}/files"} | settings)


def fetched_by(proxy, paths):
    before = proxy.metric("upstream_bytes_total")
    assert all(proxy.client.get(path).status == 200 for path in paths)
    return proxy.metric("upstream_bytes_total") - before


def test_stalled_hits_leave_room_for_other_readers(over_files, plant):
    proxy = over_files({"cache.memory": "64MiB"})
    with ExitStack() as stalled:
        for number in range(24):
            path = plant(str(number), 16 * MiB)
            assert proxy.client.get(path).status == 200
            reader = stalled.enter_context(socket.create_connection(("127.0.0.1", proxy.port)))
            reader.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
            assert proxy.client.send("DELETE", path).status == 204


def test_stalled_relayed_reads_are_refused_before_memory_runs_out(over_files, plant):
    proxy = over_files({"cache.memory": "16MiB", "rules.off.match": "lake/**", "rules.off.cache": False})
    path, statuses = plant("large", 400 * MiB), []
    with ExitStack() as stalled:
        while len(statuses) < 500 and b"HTTP/1.1 503" not in statuses:
            reader = stalled.enter_context(socket.create_connection(("127.0.0.1", proxy.port)))
            reader.sendall(f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
            statuses.append(reader.recv(12))
    assert statuses[:64] == [b"HTTP/1.1 200"] * 64 and statuses[-1] == b"HTTP/1.1 503"
    assert proxy.process.peak_rss() < (1.1 * 16 + 256) * MiB
    wait_until(lambda: proxy.client.get(path, span(0, MiB)).status == 206, "room again")


def test_slow_readers_download_little_twice(over_files, plant):
    proxy = over_files({"cache.memory": "32MiB"})

    def read_slowly(path):
        with proxy.client.stream(path) as response:
            while response.read(MiB // 2):
                time.sleep(0.1)

    together(read_slowly, [plant(str(number), 48 * MiB) for number in range(4)])
    assert proxy.metric("upstream_bytes_total") < 1.25 * 4 * 48 * MiB


def test_deleted_names_do_not_push_data_out(over_files, plant):
    proxy, hot = over_files({"cache.memory": "16MiB"}), plant("hot", 10 * MiB)
    for batch in range(40):
        assert delete_many(proxy.client, "lake", (f"{batch}-{number:060}" for number in range(1000))).status == 200
    assert [fetched_by(proxy, [hot]) for _ in range(2)] == [10 * MiB, 0]


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_warm_finds_room_in_a_full_cache(over_files, plant, tier, tmp_path):
    on_disk = {"cache.memory": "4MiB", "cache.disk": "64MiB", "cache.disk_path": str(tmp_path / "disk")}
    proxy = over_files({"prefetch.enabled": False} | (on_disk if tier == "disk" else {"cache.memory": "64MiB"}))
    old, new = ([plant(f"{name}/{n}", MiB) for n in range(count)] for name, count in (("old", 64), ("new", 32)))
    fetched_by(proxy, old * 2)
    assert run("warm", "s3://lake/new/", "--admin", proxy.admin.url)[0] == 0
    assert fetched_by(proxy, new) <= 3 * MiB
