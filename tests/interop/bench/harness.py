"""What every benchmark starts from: a folder, a store, and servers that end with it."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

from rig.peers import Nginx, Varnish
from rig.proxy import Proxy, Settings
from rig.store import Store

T = TypeVar("T")
ROUNDS = int(os.environ.get("ROUNDS", "3"))
SCALE = float(os.environ.get("SCALE", "1"))
CORES = sorted(os.sched_getaffinity(0))


def pinned(*cores: int) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores))]


SERVER_CORE, CLIENT_CORE = (pinned(core) for core in CORES[:2])


class Bench(contextlib.ExitStack):
    def __enter__(self) -> Self:
        self.home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.store = Store(self.home / "store")
        self.callback(self.store.process.kill)
        self.bucket = self.store.new_bucket(public=True)
        return self

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.home))

    def proxy(self, settings: Settings, prefix: Sequence[str] = ()) -> Proxy:
        proxy = Proxy(self.folder(), settings, prefix).start()
        self.callback(lambda: proxy.process.kill())  # a restart replaces the process
        return proxy

    def nginx(self, sendfile: bool) -> Nginx:
        nginx = Nginx(self.folder(), self.store.port, SERVER_CORE, sendfile)
        self.callback(nginx.process.stop)
        return nginx

    def varnish(self) -> Varnish:
        varnish = Varnish(self.folder(), self.store.port, SERVER_CORE)
        self.callback(varnish.process.stop)
        return varnish


def timed(job: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = job()
    return time.perf_counter() - began, result
