"""The files under deploy/, rendered as their tools render them."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from .process import clean_env

ROOT = Path(__file__).resolve().parents[3]
CHART = ROOT / "deploy/helm/nearside"
Manifest = dict[str, Any]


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
