"""Long listings."""

from __future__ import annotations

import base64
import multiprocessing
import os
import random
import re
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median

from clients import Target
from rig.names import SHAPES, Names, digest
from rig.proxy import s3_upstream
from rig.store import ACCESS_KEY, SECRET_KEY
from rig.wire import Wire

from .engines import SETTINGS
from .harness import ROUNDS, SCALE, Bench, timed

COUNT = 200_000


def ulid(number: int) -> str:
    """A time and a random part, in base 32. Events come in bursts."""
    milliseconds = 1_700_000_000_000 + number // 300 * 60_000 + number % 300 * 7
    return base64.b32hexencode(milliseconds.to_bytes(6) + bytes.fromhex(digest(number))[:9]).decode()


def map_tile(number: int) -> str:
    """Each zoom level has four times the tiles of the one before."""
    zoom = 0
    while number >= 4**zoom:
        number -= 4**zoom
        zoom += 1
    return f"{zoom}/{number >> zoom}/{number % 2**zoom}.png"


def speech(number: int) -> str:
    """Speaker, chapter and utterance, as in LibriSpeech."""
    speaker = random.Random(number // 120).randrange(9000)
    chapter = random.Random(-1 - number // 40).randrange(300_000)
    return f"{speaker}/{chapter}/{speaker}-{chapter}-{number % 40:04}.flac"


# The splitting was not tuned on these.
HELD_OUT: dict[str, Callable[[int], str]] = {"ulids": ulid, "map_tiles": map_tile, "speech": speech}


def count_names(port: int) -> int:
    from clients.jobs import obstore_bucket

    bucket = obstore_bucket(Target(f"http://127.0.0.1:{port}", ACCESS_KEY, SECRET_KEY, "many"))
    return sum(map(len, bucket.list("set", chunk_size=1000)))


def listing(bench: Bench) -> None:
    """obstore lists 200,000 names, from a store that takes 100 ms for a page; default settings and a new proxy.

    Direct, each listing takes 21 to 22 s. The splitting was not tuned on the last three schemes. One round on the
    machine of docs/performance.md gave:

    | Names     | Times faster than direct | Requests, over direct |
    | hashed    | 16                       | 1.25                  |
    | numbered  | 16                       | 1.45                  |
    | by_day    | 5.7                      | 1.89                  |
    | by_class  | 6.7                      | 1.95                  |
    | ulids     | 13                       | 1.61                  |
    | map_tiles | 8.5                      | 1.89                  |
    | speech    | 11                       | 1.49                  |
    """
    print(f"{'names':16} {'direct s':>9} {'cold ×':>7} {'requests ×':>11}")
    # In this process, the client would share one interpreter with the store.
    engine = bench.enter_context(multiprocessing.get_context("spawn").Pool(1))
    gains = []
    for shape, name in (SHAPES | HELD_OUT).items():
        if not re.search(os.environ.get("ONLY", ""), shape):
            continue
        with Names({f"set/{name(number)}" for number in range(COUNT)}) as names:
            wire = Wire(names.port, latency=0.1)
            rounds = []
            for port in wire.port, *(bench.proxy(s3_upstream(wire.port) | SETTINGS).port for _ in range(ROUNDS)):
                seconds, count = timed(partial(engine.apply, count_names, [port]))
                assert count == len(names.keys)
                rounds.append((seconds, len(wire.take())))
            wire.close()
            names.shutdown()
        direct, asked = rounds[0]
        cold, sent = map(median, zip(*rounds[1:], strict=True))
        gains.append((direct / cold, sent / asked))
        print("{:16} {:9.2f} {:7.2f} {:11.2f}".format(shape, direct, *gains[-1]), flush=True)
    print("{:16} {:>9} {:7.2f} {:11.2f}".format("geometric_mean", "-", *map(geometric_mean, zip(*gains, strict=True))))


def folder_listing(bench: Bench) -> None:
    """What the proxy spends on listing one flat folder of a million empty files from file://."""
    files = [f"part-{number:07}.parquet" for number in range(int(1_000_000 * SCALE))]
    folder = bench.folder() / "flat"
    folder.mkdir()
    for file in files:
        (folder / file).touch()
    proxy = bench.proxy({"upstreams.default.url": f"file://{folder.parent}"})
    position = ""
    for listed in range(0, len(files), 1000):
        page = proxy.client.get(f"/flat?list-type=2{position}")
        if page.status == 503:  # as an SDK would; the pass over the folder goes on meanwhile
            print(f"{listed:>9} keys: a page timed out", flush=True)
            page = proxy.client.get(f"/flat?list-type=2{position}")
        assert page.fields("Key") == files[listed : listed + 1000]
        position = f"&continuation-token={page.field('NextContinuationToken')}"
        if (listed + 1000) % max(len(files) // 10, 1000) == 0:
            cpu, memory = proxy.process.cpu_seconds(), proxy.process.peak_rss() >> 20
            print(f"{listed + 1000:>9} keys {cpu:6.1f} s of CPU {memory:4} MiB at most", flush=True)
