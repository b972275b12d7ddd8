"""The nearside binary under test."""

from __future__ import annotations

import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from .process import Process, clean_env, free_port, listening
from .s3 import Client
from .store import ACCESS_KEY, SECRET_KEY

BINARY = Path(os.environ.get("PROXY_BINARY", "target/release/nearside")).absolute()
Settings = Mapping[str, object]  # dotted key to value; None removes a key


def s3_upstream(port: int, name: str = "default", **changes: object) -> dict[str, object]:
    table = {
        "url": "s3://",
        "endpoint": f"http://127.0.0.1:{port}",
        "region": "us-east-1",
        "access_key_id": ACCESS_KEY,
        "secret_access_key": SECRET_KEY,
    }
    return {f"upstreams.{name}.{key}": value for key, value in (table | changes).items()}


def toml(settings: Settings) -> str:
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value is not None)


def run(*args: str | Path, env: Mapping[str, str] | None = None, seconds: float = 60) -> tuple[int, str]:
    """Exit status and output of a command that is expected to end."""
    done = subprocess.run(
        [BINARY, *args],
        env=clean_env(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=seconds,
        check=False,
    )
    return done.returncode, done.stdout.decode(errors="replace")


class Proxy:
    def __init__(self, home: Path, settings: Settings, prefix: Sequence[str] = ()) -> None:
        home.mkdir(parents=True, exist_ok=True)
        self.config, self.prefix = home / "nearside.toml", prefix
        self.port, self.admin = free_port(), Client(free_port())
        self.client = Client(self.port, "any-key", "any-secret")
        self.settings = {
            "server.listen": f"127.0.0.1:{self.port}",
            "server.admin_listen": f"127.0.0.1:{self.admin.port}",
            **settings,
        }
        self.config.write_text(toml(self.settings))

    def start(self, *flags: str, env: Mapping[str, str] | None = None) -> Proxy:
        argv: list[str | Path] = [*self.prefix, BINARY, "serve", "--config", self.config, *flags]
        self.process = Process(argv, self.config.with_name("nearside.log"), env)
        admin = self.admin
        self.process.wait_for(lambda: listening(admin.port, admin.host) and admin.get("/readyz").status == 200, "proxy")
        return self

    def restart(self, changes: Settings | None = None) -> None:
        self.process.stop()
        self.settings |= changes or {}
        self.config.write_text(toml(self.settings))
        self.start()

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the series that have these labels."""
        text = self.admin.get("/metrics").body.decode()
        series = re.findall(rf"^nearside_{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE)
        return sum(float(value) for have, value in series if all(f'{k}="{v}"' in have for k, v in labels.items()))
