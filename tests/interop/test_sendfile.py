"""Disk hits that are sent from the page cache with no copy."""

import contextlib
import http.client
import os
import random
import re
import socket
import time
from pathlib import Path

import pytest
from rig.drive import leave_page_cache
from rig.process import wait_until
from rig.steps import KiB, MiB, seed, span, together
from rig.wire import body_bytes

SIZE = 96 * MiB + 12_345
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


def can_send(folder):
    """Whether the kernel has cachestat, and tells it of this filesystem's pages."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    kind = max((each for each in mounts if folder.is_relative_to(each[1])), key=lambda each: len(each[1]))[2]
    return KERNEL >= (6, 5) and kind in ("ext4", "xfs")


@pytest.fixture
def verified(direct, start, wire, path, disk):
    """A proxy that has read most of the object from its disk, the object's bytes, and the disk's folder."""
    proxy, data, folder = start(disk), seed(direct, path, SIZE), Path(disk["cache.disk_path"])
    assert proxy.client.get(path).body == data
    proxy.restart()
    for _ in range(3):
        assert proxy.client.get(path).body == data
    wire.take()
    return proxy, data, folder


def test_any_ranges_follow_each_other_on_one_connection(verified, wire, path):
    proxy, data, folder = verified
    before = proxy.metric("served_bytes_total")

    def read_at_random(number):
        source, total = random.Random(number), 0
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=30)) as connection:
            for _ in range(40):
                length = source.choice([1, 20 * KiB, 256 * KiB, 300 * KiB, MiB + 1, 5 * MiB])
                first = source.randrange(SIZE - length)
                connection.request("GET", path, headers={"range": f"bytes={span(first, length)}"})
                assert connection.getresponse().read() == data[first : first + length]
                total += length
        return total

    total = sum(together(read_at_random, range(4)))
    assert proxy.metric("served_bytes_total") - before == total and body_bytes(wire.take()) == 0
    assert proxy.metric("sendfile_bytes_total") > 0 or not can_send(folder)


@pytest.mark.parametrize("event", ["flipped", "truncated", "deleted", "left the page cache"])
def test_a_reader_that_has_paused_gets_the_right_bytes_whatever_became_of_the_files(verified, path, event):
    proxy, data, folder = verified
    with proxy.client.stream(path) as paused:
        start = paused.read(MiB)
        time.sleep(0.2)
        # Not the first, of which the socket may hold pages already.
        for file in sorted(folder.rglob("*.data"))[2:]:
            size = file.stat().st_size
            if event == "flipped":
                with file.open("r+b") as damaged:
                    for at in range(1000, size, 1_000_003):
                        os.pwrite(damaged.fileno(), b"damage", at)
            elif event == "truncated":
                os.truncate(file, size // 3)
            elif event == "deleted":
                file.unlink()
        if event == "left the page cache":
            leave_page_cache(folder)
        assert start + paused.read() == data
    assert proxy.client.get(path).body == data


def test_readers_that_hang_up_leave_nothing_behind(verified, path):
    proxy, data, _ = verified
    for _ in range(100):
        with proxy.client.stream(path) as reply:
            assert reply.read(MiB) == data[:MiB]
    wait_until(lambda: proxy.metric("connections") == 0, "the connections have ended")
    assert proxy.client.get(path).body == data


def test_requests_that_come_during_an_answer_are_answered_in_turn(verified, path):
    proxy, data, _ = verified
    spans = [(7, 40 * MiB), (50 * MiB, 100), (MiB + 1, 3 * MiB)]
    with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as connection:
        for first, length in spans:
            head = f"GET {path} HTTP/1.1\r\nHost: localhost\r\nRange: bytes={span(first, length)}\r\n\r\n"
            connection.sendall(head.encode())
            time.sleep(0.1)
        with connection.makefile("rb") as replies:
            for first, length in spans:
                assert replies.readline().split()[1] == b"206"
                assert http.client.parse_headers(replies)["content-length"] == str(length)
                assert replies.read(length) == data[first : first + length]


def test_a_hot_range_on_disk_gets_a_place_in_a_full_memory_tier(verified, path):
    proxy, data, _ = verified
    first, length = 60 * MiB, 20 * KiB
    for turn in range(700):
        if turn == 600:
            before = proxy.metric("served_bytes_total", source="memory")
        assert proxy.client.get(path, span(first, length)).body == data[first : first + length]
    assert proxy.metric("served_bytes_total", source="memory") - before == 100 * length
