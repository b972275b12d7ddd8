"""Load from wrk, on one thread."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

from rig.peers import Nginx, Varnish
from rig.proxy import Proxy

from .harness import CLIENT_CORE, timed

Server = Proxy | Nginx | Varnish
CONNECTIONS = 32
REPORT = """
function done(all, latency)
  local failed = 0
  for _, count in pairs(all.errors) do failed = failed + count end
  print(all.requests, all.duration, failed, latency:percentile(50), latency:percentile(99), latency:percentile(99.9))
end
"""


@dataclass(frozen=True)
class Load:
    rate: float  # requests a second
    cpu: float  # the server's seconds for each
    failed: float  # share of requests
    p50: float  # milliseconds, to the last byte
    p99: float
    p999: float

    @staticmethod
    def median(loads: Iterable[Load]) -> Load:
        return Load(*map(median, zip(*map(astuple, loads), strict=True)))


def ranges(prefix: str, objects: int, object_size: int, size: int) -> str:
    """A script that goes round 8,192 random ranges."""
    return f"""
local requests, turn = {{}}, 0
function init()
  for n = 1, 8192 do
    local at, path = math.random(0, {object_size - size}), "{prefix}" .. math.random(0, {objects - 1})
    requests[n] = wrk.format("GET", path, {{Range = "bytes=" .. at .. "-" .. (at + {size} - 1)}})
  end
end
function request() turn = turn % #requests + 1 return requests[turn] end
"""


def verbatim(requests: Iterable[str]) -> str:
    """A script that goes round these requests, which are ASCII."""
    return f"""
local requests, turn = {{{", ".join(map(repr, requests))}}}, 0
function request() turn = turn % #requests + 1 return requests[turn] end
"""


def load(
    home: Path,
    server: Server,
    script: str,
    connections: int = CONNECTIONS,
    prefix: Sequence[str] = CLIENT_CORE,
    seconds: int = 2,
    may_fail: bool = False,
) -> Load:
    argv = _command(home, server, script + REPORT, connections, seconds)
    before = server.process.cpu_seconds()
    report = subprocess.check_output([*prefix, *argv], text=True)
    cpu = server.process.cpu_seconds() - before
    count, microseconds, failed, *latencies = map(float, report.splitlines()[-1].split())
    assert count and (may_fail or not failed), f"{type(server).__name__}: {report}"
    return Load(count / microseconds * 1e6, cpu / count, failed / count, *(each / 1000 for each in latencies))


def once_each(home: Path, server: Proxy, count: int, request: str, connections: int = CONNECTIONS) -> float:
    """Seconds until `count` answers are in. `request` is a Lua expression of `n`, which counts from 0."""
    # wrk builds one request to check the script, then one for each connection, then one after each answer.
    script = f"""
local built = -1
function request()
  local n = built % {count}
  built = built + 1
  if built >= {count + connections} then os.exit(0) end
  if built > {count} then return "" end
  return {request}
end
"""

    def failures() -> float:
        good = sum(server.metric("requests_total", status=status) for status in ("200", "206"))
        return server.metric("requests_total") - good

    argv, before = [*CLIENT_CORE, *_command(home, server, script, connections, 3600)], failures()
    seconds, _ = timed(lambda: subprocess.check_output(argv))
    assert failures() == before, "the proxy refused requests"
    return seconds


def _command(home: Path, server: Server, script: str, connections: int, seconds: int) -> list[str]:
    path = home / f"load-{server.port}.lua"
    path.write_text(script)
    # Past its timeout, wrk would count a slow answer as a failure and leave it out of the percentiles.
    flags = f"-t1 -c{connections} -d{seconds}s --timeout 10s".split()
    return ["wrk", *flags, "-s", str(path), f"http://127.0.0.1:{server.port}"]
