"""What a proxy is started from. Two starts are compared by this."""

from __future__ import annotations

import hashlib
import os
import shutil
import sysconfig
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from ._settings import Settings

_VARIABLES_OF_THE_STORE = "AWS_", "AZURE_", "GOOGLE_", "NEARSIDE_UPSTREAMS__"
# People paste new temporary keys into these and run the cell again, and mean the same store by it.
_VARIABLES_OF_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_CREDENTIAL_EXPIRATION"


class StartError(RuntimeError):
    """The proxy did not start. The message is its own."""

    __module__ = "nearside"


@dataclass(frozen=True, repr=False)
class Launch:
    """Equal launches give proxies that behave alike. All variables count, since a `credential_process` may read any."""

    program: str
    flags: list[str]
    variables: dict[str, str]
    directory: tuple[int, int]
    file_digests: list[bytes | None]
    settings: Settings = field(compare=False)

    @classmethod
    def of(cls, settings: Settings, environment: dict[str, str]) -> Launch:
        # Unlike its path, the identity of the working directory can be had even after it was removed.
        here = os.stat(".")
        digests = [_digest(path) for path in (*settings.config_files, *_usual_files(environment))]
        variables = environment | settings.variables
        return cls(_program(), settings.flags, variables, (here.st_dev, here.st_ino), digests, settings)

    def store(self) -> tuple[list[str], dict[str, str]]:
        """What chooses the store and the profile, as opposed to what tunes the proxy."""
        names = [name for name in self.variables if name.startswith(_VARIABLES_OF_THE_STORE)]
        variables = {name: self.variables[name] for name in names if name not in _VARIABLES_OF_KEYS}
        return self.settings.flags_of_the_store, variables


def _usual_files(environment: dict[str, str]) -> list[str]:
    """The files that `run` reads when it starts. Whoever edits one and starts again expects the edit to count."""
    return [
        environment.get("AWS_CONFIG_FILE") or "~/.aws/config",
        environment.get("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
        (environment.get("XDG_CONFIG_HOME") or "~/.config") + "/nearside/nearside.toml",
    ]


def _digest(name: str) -> bytes | None:
    path = Path(os.path.expanduser(name))
    try:
        # Reading a pipe would take its text away from the program.
        return hashlib.sha256(path.read_bytes()).digest() if path.is_file() else None
    except OSError:
        return None


def _program() -> str:
    """The one that was installed with this package, even if its environment is not activated."""
    try:
        files = metadata.files("nearside") or []
    except metadata.PackageNotFoundError:
        files = []
    installed = [str(file.locate()) for file in files if file.name == "nearside"]
    path = os.pathsep.join([*map(os.path.dirname, installed), sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("nearside", path=path)
    if program is None:
        raise StartError("the program nearside is not installed")
    return os.path.abspath(program)
