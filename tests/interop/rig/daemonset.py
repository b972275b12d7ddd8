"""The Helm chart's cache on every node as processes: its own files and commands, with a loopback address for a pod."""

from __future__ import annotations

import contextlib
import itertools
import os
import random
import re
import signal
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from .deploy import chart, only
from .process import Process, free_port, listening, wait_until
from .proxy import Proxy, Settings, s3_upstream
from .s3 import Client
from .tier import KEY, SECRET, SHARED_SECRET, dotted, write_secrets
from .wire import Wire, body_bytes

# The cluster's DNS. As CoreDNS does, it answers in another order each time, and it fails if it has no address.
GETENT = """#!/bin/sh
[ "$*" = "hosts nearside-nodes.default.svc.cluster.local." ] && shuf "$(dirname "$0")/hosts" | grep .
"""


class Machine:
    """A name, a disk and a wire to the store, which outlive the pods that run on it."""

    def __init__(self, name: str, home: Path, wire: Wire) -> None:
        self.name, self.home, self.wire = name, home, wire
        self.address = ""
        self.proxy: Proxy
        self.balancer: Process
        self.client: Client

    def kill(self) -> None:
        self.proxy.process.kill()
        self.balancer.kill_tree()

    def hang(self) -> None:
        self.proxy.process.child.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.proxy.process.child.send_signal(signal.SIGCONT)


class DaemonSet(contextlib.ExitStack):
    def __init__(self, home: Path, wire: Callable[[], Wire], settings: Settings, *values: str) -> None:
        """`wire` makes each machine's way to the store, and `settings` replace the chart's."""
        super().__init__()
        rendered = chart("everyNode.enabled=true", "nodes.memoryGiB=1", "nodes.diskGiB=1", *values)
        self.home, self.machines = home, list[Machine]()
        self.ports = {port: free_port() for port in (9800, 9801, 9810, 9811)}
        self._wire, self._settings = wire, settings
        self._files: dict[str, str] = only(rendered, "ConfigMap")["data"]
        self._command: list[str] = only(rendered, "DaemonSet")["spec"]["template"]["spec"]["initContainers"][-1][
            "command"
        ]
        network = random.SystemRandom().randrange(1, 255)
        self._addresses = (f"127.{network}.0.{number}" for number in itertools.count(1))
        (home / "bin").mkdir(parents=True)
        (home / "bin/getent").write_text(GETENT)
        (home / "bin/getent").chmod(0o755)
        write_secrets(home / "keys")

    def start(self, count: int) -> DaemonSet:
        for _ in range(count):
            self.add()
        self.wait_until_agreed()
        return self

    def add(self) -> Machine:
        name = f"machine-{len(self.machines)}.example"
        machine = Machine(name, self.home / name, self._wire())
        self.callback(machine.wire.close)
        self.machines.append(machine)
        self.start_pod(machine)
        return machine

    def start_pod(self, machine: Machine) -> None:
        """A new pod, with a new address."""
        address = machine.address = next(self._addresses)
        self.publish(self.machines)
        pod = self.home / address
        (pod / "run").mkdir(parents=True)
        places = {
            "/etc/nearside/config": pod,
            "/etc/nearside/keys": self.home / "keys",
            "/var/cache/nearside": machine.home,
            "/run/balancer": pod / "run",
            # The pods have no network namespaces here, so each one's address also stands for its loopback.
            "  bind 127.0.0.1:9810\n": "",
            "127.0.0.1": address,
            "[::]": address,
        }

        def here(text: str) -> str:
            text = re.sub("|".join(map(re.escape, places)), lambda found: str(places[found[0]]), text)
            return re.sub(r"(?<=[ :/])98[01][01]\b", lambda port: str(self.ports[int(port[0])]), text)

        for name, text in self._files.items():
            (pod / name).write_text(here(text))
        env = {"POD_IP": address, "NODE_NAME": machine.name, "PATH": f"{self.home}/bin:{os.environ['PATH']}"}
        machine.balancer = Process([here(word) for word in self._command], pod / "haproxy.log", env)
        self.callback(machine.balancer.kill_tree)
        machine.balancer.wait_for(lambda: listening(self.ports[9811], address), "HAProxy")

        settings = dotted(tomllib.loads((pod / "nearside.toml").read_text()))
        machine.proxy = Proxy(pod, settings | s3_upstream(machine.wire.port) | dict(self._settings))
        machine.proxy.admin = Client(self.ports[9801], host=address)
        machine.client = Client(self.ports[9800], KEY, SECRET, host=address)
        self.callback(machine.proxy.start().process.kill)

    def publish(self, machines: Sequence[Machine]) -> None:
        """Makes these the addresses of the headless Service."""
        (self.home / "bin/next").write_text("".join(f"{each.address} nearside-nodes\n" for each in machines))
        (self.home / "bin/next").replace(self.home / "bin/hosts")

    def stripes(self, machine: Machine) -> Client:
        """What a sidecar on this machine has as its shared cache."""
        return Client(self.ports[9810], "shared", SHARED_SECRET, host=machine.address)

    def servers(self, machine: Machine) -> dict[str, str]:
        """The names and addresses that this machine's balancer was last given."""
        text = (self.home / machine.address / "run/haproxy.cfg").read_text()
        return dict(re.findall(r"^  server (\S+) ([\d.]+)", text, re.MULTILINE))

    def wait_until_agreed(self, machines: Sequence[Machine] = ()) -> None:
        """Until each of these machines, or of all, has a balancer that runs with just them and takes all for up."""
        machines = machines or self.machines
        wanted = {each.name: each.address for each in machines}

        def has_loaded(machine: Machine) -> bool:
            config, log = self.home / machine.address / "run/haproxy.cfg", machine.balancer.log
            if self.servers(machine) != wanted or log.stat().st_mtime < config.stat().st_mtime:
                return False
            _, loaded, since = log.read_text().rpartition("New worker")
            states = dict(re.findall(r"Server stripes/(\S+) is (UP|DOWN)", since))
            return bool(loaded) and "Reloading" not in since and "DOWN" not in states.values()

        wait_until(lambda: all(map(has_loaded, machines)), "the balancers agree", 60)

    def fetched(self) -> list[int]:
        """Body bytes that the store has sent to each machine since the last call."""
        first = [body_bytes(each.wire.take()) for each in self.machines]  # one node's fetch may start another's
        return [sent + body_bytes(each.wire.take()) for sent, each in zip(first, self.machines, strict=True)]
