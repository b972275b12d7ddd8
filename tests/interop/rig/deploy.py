"""The files under deploy/, rendered as their tools render them."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from .process import clean_env
from .proxy import Proxy
from .steps import MiB

ROOT = Path(__file__).resolve().parents[3]
CHART = ROOT / "deploy/helm/nearside"
Manifest = dict[str, Any]
GiB = 1024 * MiB


def tool(*argv: str | Path, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    """The output of a command that must succeed."""
    done = subprocess.run(argv, input=stdin, env=clean_env(env), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{argv[0]} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def manifests(text: str) -> list[Manifest]:
    return [each for each in yaml.safe_load_all(text) if each]


def chart_flags(*values: str) -> list[str]:
    return [f"--set={value}" for value in ("image.repository=registry.example.com/nearside", *values)]


def chart(*values: str) -> list[Manifest]:
    return manifests(tool("helm", "template", "nearside", CHART, *chart_flags(*values)))


def kustomize(folder: Path) -> list[Manifest]:
    return manifests(tool("kubectl", "kustomize", folder))


def only(rendered: list[Manifest], kind: str) -> Manifest:
    (found,) = (each for each in rendered if each["kind"] == kind)
    return found


def config_file(rendered: list[Manifest], name: str) -> str:
    (text,) = (each["data"][name] for each in rendered if name in each.get("data", {}))
    return str(text)


def size(text: str) -> int:
    """The bytes in `2Gi` or `512MiB`."""
    text = text.removesuffix("B")
    return int(text[:-2]) * {"Mi": MiB, "Gi": GiB}[text[-2:]]


def resident_bound(memory: str, disk: str) -> float:
    return 1.1 * size(memory) + 256 * MiB + size(disk) / GiB * 8 * MiB


@contextlib.contextmanager
def serving(home: Path, variables: Mapping[str, str], *flags: str) -> Iterator[Proxy]:
    """A proxy that has a container's variables, with loopback addresses and the cache's volume under `home`."""
    proxy = Proxy(home, {})
    (home / "volume").mkdir()
    env = {name: value.replace("/var/cache/nearside", str(home / "volume")) for name, value in variables.items()}
    listeners = "--listen", f"127.0.0.1:{proxy.port}", "--admin-listen", f"127.0.0.1:{proxy.admin.port}"
    proxy.start(*listeners, *flags, env=env)
    try:
        yield proxy
    finally:
        proxy.process.kill()
