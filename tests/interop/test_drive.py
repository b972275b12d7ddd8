"""The disk tier, and a folder as the store, when the page cache does not hold their files."""

import os
import random
import struct
import time
from itertools import pairwise
from pathlib import Path

import pytest
from rig.drive import bytes_from_drives, leave_page_cache
from rig.proxy import s3_upstream
from rig.steps import KiB, MiB, blob, seed, span, together
from rig.wire import Fault, body_bytes

SIZE = 24 * MiB + 12_345


@pytest.fixture
def cold(direct, start, wire, path, disk):
    """A stopped proxy that has the object on its disk, the object's bytes, and the largest file that holds some."""
    proxy, data = start(disk), seed(direct, path, SIZE)
    assert proxy.client.get(path).body == data
    assert proxy.process.stop() == 0
    folder = Path(disk["cache.disk_path"])
    leave_page_cache(folder)
    wire.take()
    return proxy, data, max(folder.rglob("*.data"), key=lambda file: file.stat().st_size)


def test_any_range_comes_from_the_drive(cold, wire, path):
    (proxy, data, _), source = cold, random.Random(1)
    via = proxy.start().client
    for _ in range(30):
        length = source.choice([1, 20 * KiB, 300 * KiB, MiB + 1])
        first = source.randrange(SIZE - length)
        assert via.get(path, span(first, length)).body == data[first : first + length]
    assert via.get(path).body == data
    assert body_bytes(wire.take()) == proxy.metric("disk_errors_total") == 0


def test_what_is_read_again_settles_in_the_page_cache(cold, path):
    proxy, data, file = cold

    def read_from_drives():
        assert proxy.start().client.get(path).body == data
        count = bytes_from_drives(proxy)
        assert proxy.process.stop() == 0
        return count

    def third_read():
        leave_page_cache(file.parent)
        return [read_from_drives() for _ in range(3)][-1]

    # The kernel may drop pages whenever it likes.
    assert any(third_read() < SIZE / 4 for _ in range(3))


@pytest.mark.parametrize("damage", ["flipped", "truncated"])
def test_damage_on_the_drive_costs_only_its_blocks(cold, wire, path, damage):
    proxy, data, file = cold
    via = proxy.start().client
    with file.open("r+b") as damaged:
        if damage == "flipped":
            os.pwrite(damaged.fileno(), b"damage", 3 * MiB)
        else:
            damaged.truncate(file.stat().st_size - 1000)
    leave_page_cache(file.parent)
    assert via.get(path).body == data
    assert 0 < body_bytes(wire.take()) <= 512 * KiB and proxy.metric("disk_errors_total", kind="damaged") > 0


@pytest.mark.parametrize("drive", ["disk tier", "folder"])
def test_memory_is_bounded_while_many_readers_wait_for_the_drive(direct, store, start, path, disk, tmp_path, drive):
    folder = Path(disk["cache.disk_path"])
    if drive == "disk tier":
        proxy, data = start(disk | s3_upstream(store.port)), seed(direct, path, 256 * MiB)
        assert proxy.client.get(path).body == data
        proxy.restart()
    else:
        folder, data, path = tmp_path / "store", blob(256 * MiB), "/lake/data"
        (folder / "lake").mkdir(parents=True)
        (folder / "lake/data").write_bytes(data)
        proxy = start({"cache.memory": "32MiB", "upstreams.default.url": f"file://{folder}"})

    def read_at_random(number):
        source = random.Random(number)
        for _ in range(10):
            length = source.randrange(1, 220 * KiB)
            first = source.randrange(len(data) - length)
            assert proxy.client.get(path, span(first, length)).body == data[first : first + length]

    for first in range(0, 640, 64):
        leave_page_cache(folder)
        together(read_at_random, range(first, first + 64))
    assert proxy.process.peak_rss() < 1.1 * 32 * MiB + 256 * MiB


def test_parallel_fetches_lie_side_by_side_in_the_log(direct, start, wire, path, disk):
    wire.latency, wire.rate = 0.02, 20e6
    proxy, data = start(disk), seed(direct, path, 48 * MiB)
    assert proxy.client.get(path).body == data
    assert proxy.process.stop() == 0
    indexes = sorted(Path(disk["cache.disk_path"]).rglob("*.index"))
    blocks = [entry for file in indexes for entry in struct.iter_unpack("<16xQ4xI4x", file.read_bytes()[1:])]
    jumps = sum(offset + length != following for (offset, length), (following, _) in pairwise(blocks))
    assert len(blocks) == 192 and jumps < len(blocks) / 2


def test_a_refusal_while_the_drive_hangs_holds_after_a_restart(direct, start, wire, bucket, path, disk):
    refused, neighbour = f"/{bucket}/refused", f"/{bucket}/neighbour"
    for each, size in (path, MiB), (refused, 10), (neighbour, 10):
        seed(direct, each, size)
    time.sleep(1.1)  # only a head from after its Last-Modified second is stored
    proxy, folder = start(disk | {"freshness.max_age": "1h"}), Path(disk["cache.disk_path"])
    assert proxy.client.get(path).status == proxy.client.get(refused).status == 200
    proxy.restart()
    # A read around the page cache opens its file anew, and so hangs on a pipe.
    (file,) = folder.rglob("*.data")
    leave_page_cache(folder)
    os.mkfifo(folder / "pipe")
    (folder / "pipe").replace(file)
    assert proxy.client.get(path).status == 200
    if not proxy.metric("disk_errors_total", kind="timeout"):
        pytest.skip("the read went through the page cache")
    wire.fault = lambda exchange: Fault(status=403) if exchange.target == refused else None
    assert proxy.client.get(refused, headers={"cache-control": "no-cache"}).status == 403
    assert proxy.process.stop() == 0
    file.unlink()
    via = proxy.start().client
    assert [via.get(each).status for each in (neighbour, f"/{bucket}?list-type=2", refused)] == [200, 200, 403]
