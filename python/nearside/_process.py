"""One `nearside run`, whose command is a shell that does nothing but keep it running."""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.parse
import urllib.request
from typing import Any

from ._launch import Launch, StartError
from ._settings import variable

_TOLD = "ENDPOINT_URL", "ADMIN_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DUCKDB_SECRET"
# The keeper tells what `run` gave it: the values above, its whole environment, and an empty field to end on. An `env`
# that lacks -0 tells nothing, which only `environment=True` minds. The keeper then lasts until it gets a line, or
# until this process dies and so closes its stdin.
_KEEPER = (
    r"printf '%s\0' "
    + " ".join(f'"$NEARSIDE_{name}"' for name in _TOLD)
    + r"; /usr/bin/env -0 2>/dev/null; printf '\0'; read -r line || true"
)
_TIMEOUT = 30


class Process:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._parent = os.getpid()
        proposal = "--snapshot-command=" + launch.settings.as_python_with_snapshot()
        # sh ignores the last two, which give each script and store a trace of its own.
        keeper = ["sh", "-c", _KEEPER, *sys.argv[:1], *launch.flags]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until `end`)
        try:
            self._child = subprocess.Popen(
                [launch.program, "run", *launch.flags, proposal, "--", *keeper],
                bufsize=0,
                env=launch.variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                start_new_session=True,  # so that interrupting a cell leaves it running
            )
        except BaseException:
            self._log.close()
            raise
        try:
            fields = self._hear_keeper()
        except BaseException:
            # The start was interrupted, perhaps because a login hangs, so the login's program is ended too.
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGTERM)
            self.end()
            raise
        if not fields:
            raise StartError(self.end())
        self.endpoint, self.admin_url, self.key, self.secret, self.duckdb_secret = fields[: len(_TOLD)]
        self._keepers_variables = _variables(fields[len(_TOLD) :])
        self.notices = self._logged()

    def _hear_keeper(self) -> list[str]:
        """Gives no fields if the program ends before it has run the keeper."""
        told = b""
        while not told.endswith(b"\0\0"):
            piece = self._child.stdout.read(io.DEFAULT_BUFFER_SIZE) if self._child.stdout else b""
            if not piece:
                return []
            told += piece
        return _fields(told)

    def _logged(self) -> str:
        # The proxy writes at the file's position, so this must not move it.
        text = os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0)
        return text.decode(errors="replace").strip()

    def changes_to_environment(self) -> dict[str, str | None]:
        """What `run` has set for its command. `None` stands for a variable that it has removed."""
        # A shell sets and drops some variables by itself, so the keeper is compared with one that runs without `run`.
        alone = subprocess.run(
            ["sh", "-c", _KEEPER], env=self.launch.variables, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        before, after = _variables(_fields(alone.stdout)[len(_TOLD) :]), self._keepers_variables
        if not after:
            raise StartError("environment=True needs a /usr/bin/env that knows the option -0")
        return {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}

    def is_inherited(self) -> bool:
        """Whether this is a forked copy of the Python process that started the proxy."""
        return os.getpid() != self._parent

    def is_running(self) -> bool:
        """A forked copy cannot tell, and takes it that the proxy runs."""
        return self.is_inherited() or self._child.poll() is None

    def end(self) -> str:
        """Waits for the program to exit, and returns its log and its report."""
        with self._log:
            # Closing the pipe is not enough: a fork that Python was not told of may hold a copy of it.
            self._child.communicate(b"\n")
            return self._logged()

    def disown(self) -> None:
        """For a forked copy, whose descriptors would keep the proxy running after its parent's death."""
        for file in self._child.stdin, self._child.stdout, self._log:
            if file:
                file.close()
        # This makes `Popen` see that it has no such child, so it does not warn of one that was left running.
        self._child.poll()

    def data(self, what: str, name: str | None = None) -> Any:
        """What `nearside WHAT [NAME] --json` prints."""
        query = "?" + urllib.parse.urlencode({"name": name.removeprefix("s3://")}) if name else ""
        request = urllib.request.Request(f"{self.admin_url}/api/{what}{query}")
        if token := self.launch.variables.get(variable("auth.admin_token")):
            request.add_header("Authorization", f"Bearer {token}".encode().decode("latin-1"))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_TIMEOUT) as answer:
            return json.load(answer)

    def text(self, what: str, name: str | None = None) -> str:
        """What `nearside WHAT [NAME]` prints."""
        done = subprocess.run(
            [self.launch.program, what, f"--admin={self.admin_url}", *([name] if name else [])],
            env=self.launch.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT,
            check=False,
        )
        if done.returncode:
            raise OSError(done.stderr.strip())
        return done.stdout.rstrip()

    def report_so_far(self) -> str:
        return self.text("stats") + "\n\n" + self.text("explain")


def _fields(told: bytes) -> list[str]:
    return os.fsdecode(told).removesuffix("\0\0").split("\0")


def _variables(fields: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (field.partition("=") for field in fields)}
