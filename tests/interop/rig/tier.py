"""The Helm chart's shared tier as processes: its own two configuration files, with loopback addresses and paths."""

from __future__ import annotations

import contextlib
import itertools
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from .deploy import chart, config_file
from .dns import NameServer
from .process import Process, free_port, wait_until
from .proxy import Proxy, s3_upstream
from .s3 import Client

KEY, SECRET = "clients", "secret-of-the-tier"
SHARED_SECRET = "secret-of-the-shared-cache"


def dotted(table: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in table.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def write_secrets(folder: Path) -> None:
    """The chart's keysSecret, as a pod has it."""
    folder.mkdir(parents=True)
    (folder / KEY).write_text(SECRET)
    (folder / "shared").write_text(SHARED_SECRET)


class Tier(contextlib.ExitStack):
    def start(self, home: Path, upstream_port: int, *values: str) -> None:
        self.home, rendered = home, chart("nodes.memoryGiB=1", "nodes.diskGiB=1", *values)
        write_secrets(home / "keys")
        self.stripes = Client(free_port(), "shared", SHARED_SECRET)
        text = config_file(rendered, "nearside.toml").replace("/etc/nearside", str(home))
        settings = dotted(
            tomllib.loads(text.replace("http://nearside.default.svc.cluster.local:9810", self.stripes.url))
        )
        del settings["server.listen"], settings["server.admin_listen"]
        settings |= s3_upstream(upstream_port)
        self.nodes: list[Proxy] = []
        for folder in (home / f"node{number}" for number in range(3)):
            self.nodes.append(Proxy(folder, settings | {"cache.disk_path": str(folder / "blocks")}).start())
            self.callback(self.nodes[-1].process.kill)
        self._haproxy_cfg = config_file(rendered, "haproxy.cfg")
        self._names = self.enter_context(NameServer())
        self.client, self._router = self.add_router(self.stripes.port)

    def add_router(self, stripes_port: int = 0) -> tuple[Client, Process]:
        port, nodes = free_port(), itertools.cycle(self.nodes)

        def ports(_: re.Match[str]) -> str:
            node = next(nodes)
            return f":{node.port} port {node.admin.port}"

        text = re.sub(":9800 port 9801", ports, self._haproxy_cfg)
        router = start_router(self.home, text, "127.0.0.1", port, self._names, stripes_port)
        self.callback(router.kill)
        router.wait_for(lambda: all(is_up(router, number) for number in range(len(self.nodes))), "HAProxy")
        return Client(port, KEY, SECRET), router

    def wait_until_seen(self, number: int, up: bool) -> None:
        wanted = {"UP" if up else "DOWN"}
        wait_until(lambda: states(self._router, number) == wanted, f"HAProxy sees node {number} as {up=}")


def start_router(home: Path, text: str, pod_ip: str, port: int, names: NameServer, stripes_port: int = 0) -> Process:
    """HAProxy with the chart's configuration, in which the nodes' ports have been replaced already."""
    for old, new in {
        "${POD_IP}:9800": f"${{POD_IP}}:{port}",
        "127.0.0.1:9800": f"127.0.0.1:{free_port()}",
        "${POD_IP}:9810": f"${{POD_IP}}:{stripes_port or free_port()}",
        "127.0.0.1:9810": f"127.0.0.1:{free_port()}",
        "${POD_IP}:9801": f"${{POD_IP}}:{free_port()}",
        "parse-resolv-conf": f"nameserver test 127.0.0.1:{names.port}",
    }.items():
        assert old in text
        text = text.replace(old, new)
    config = home / f"haproxy-{port}.cfg"
    config.write_text(text)
    return Process(["haproxy", "-db", "-f", config], config.with_suffix(".log"), {"POD_IP": pod_ip})


def states(router: Process, number: int) -> set[str]:
    """What the router's two backends last said of a node."""
    last = dict(re.findall(rf"Server (\w+)/node-{number}\b.* is (UP|DOWN)", router.log.read_text()))
    return {last.get(backend, "DOWN") for backend in ("nodes", "stripes")}


def is_up(router: Process, number: int) -> bool:
    return states(router, number) == {"UP"}
