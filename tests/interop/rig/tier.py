"""The Helm chart's shared tier as processes: its own two configuration files, with loopback addresses and paths."""

from __future__ import annotations

import contextlib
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


def dotted(table: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in table.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


class Tier(contextlib.ExitStack):
    def start(self, home: Path, upstream_port: int, *values: str) -> None:
        self.home, rendered = home, chart("nodes.memoryGiB=1", "nodes.diskGiB=1", *values)
        home.mkdir()
        (home / "secret").write_text(SECRET)
        settings = dotted(tomllib.loads(config_file(rendered, "nearside.toml")))
        del settings["server.listen"], settings["server.admin_listen"]
        settings |= s3_upstream(upstream_port) | {f"auth.keys.{KEY}.secret_file": str(home / "secret")}
        self.nodes: list[Proxy] = []
        for folder in (home / f"node{number}" for number in range(3)):
            self.nodes.append(Proxy(folder, settings | {"cache.disk_path": str(folder / "blocks")}).start())
            self.callback(self.nodes[-1].process.kill)
        self._haproxy_cfg = config_file(rendered, "haproxy.cfg")
        self._names = self.enter_context(NameServer())
        self.client, self._router = self.add_router()

    def add_router(self) -> tuple[Client, Process]:
        port, nodes = free_port(), iter(self.nodes)

        def ports(_: re.Match[str]) -> str:
            node = next(nodes)
            return f":{node.port} port {node.admin.port}"

        text = re.sub(":9800 port 9801", ports, self._haproxy_cfg)
        router = start_router(self.home, text, "127.0.0.1", port, self._names)
        self.callback(router.kill)
        router.wait_for(lambda: all(is_up(router, number) for number in range(len(self.nodes))), "HAProxy")
        return Client(port, KEY, SECRET), router

    def wait_until_seen(self, number: int, up: bool) -> None:
        wait_until(lambda: is_up(self._router, number) == up, f"HAProxy sees node {number} as {up=}")


def start_router(home: Path, text: str, pod_ip: str, port: int, names: NameServer) -> Process:
    """HAProxy with the chart's configuration, in which the nodes' ports have been replaced already."""
    for old, new in {
        "${POD_IP}:9800": f"${{POD_IP}}:{port}",
        "127.0.0.1:9800": f"127.0.0.1:{free_port()}",
        "${POD_IP}:9801": f"${{POD_IP}}:{free_port()}",
        "parse-resolv-conf": f"nameserver test 127.0.0.1:{names.port}",
    }.items():
        assert old in text
        text = text.replace(old, new)
    config = home / f"haproxy-{port}.cfg"
    config.write_text(text)
    return Process(["haproxy", "-db", "-f", config], config.with_suffix(".log"), {"POD_IP": pod_ip})


def is_up(router: Process, number: int) -> bool:
    states = re.findall(rf"Server nodes/node-{number}\b.* is (UP|DOWN)", router.log.read_text())
    return states[-1:] == ["UP"]
