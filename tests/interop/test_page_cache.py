"""Disk hits from the page cache, under a memory tier that is full."""

import contextlib
import http.client
import os
import random
import socket
import time
from pathlib import Path

import pytest
from rig.drive import leave_page_cache
from rig.process import wait_until
from rig.steps import KiB, MiB, seed, span, together

SIZE = 96 * MiB + 12_345


@pytest.fixture
def on_disk(direct, start, path, disk):
    """A proxy that has read most of the object from its disk, the object's bytes, and the disk's folder."""
    proxy, data, folder = start(disk), seed(direct, path, SIZE), Path(disk["cache.disk_path"])
    assert proxy.client.get(path).body == data
    proxy.restart()
    assert proxy.client.get(path).body == data
    return proxy, data, folder


def test_any_ranges_follow_each_other_on_one_connection(on_disk, path):
    proxy, data, _ = on_disk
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
    assert proxy.metric("served_bytes_total") - before == total


@pytest.mark.parametrize("event", ["flipped", "truncated", "deleted", "left the page cache"])
def test_a_reader_that_has_paused_gets_the_right_bytes_whatever_became_of_the_files(on_disk, path, event):
    proxy, data, folder = on_disk
    with proxy.client.stream(path) as paused:
        start = paused.read(MiB)
        time.sleep(0.2)
        for file in list(folder.rglob("*.data")):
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


def test_readers_that_hang_up_leave_nothing_behind(on_disk, path):
    proxy, data, _ = on_disk
    for _ in range(100):
        with proxy.client.stream(path) as reply:
            assert reply.read(MiB) == data[:MiB]
    wait_until(lambda: proxy.metric("connections") == 0, "the connections have ended")
    assert proxy.client.get(path).body == data


def test_requests_that_come_during_an_answer_are_answered_in_turn(on_disk, path):
    proxy, data, _ = on_disk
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


def test_a_hot_range_on_disk_gets_a_place_in_a_full_memory_tier(on_disk, path):
    proxy, data, _ = on_disk
    first, length = 60 * MiB, 20 * KiB
    for turn in range(700):
        if turn == 600:
            before = proxy.metric("served_bytes_total", source="memory")
        assert proxy.client.get(path, span(first, length)).body == data[first : first + length]
    assert proxy.metric("served_bytes_total", source="memory") - before == 100 * length
