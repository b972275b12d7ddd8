"""Lays one proxy's variables over `os.environ`, and remembers what lies beneath. The caller holds a lock."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

# `None` stands for a variable that is not set.
Changes = Mapping[str, "str | None"]

_laid: Changes = {}
_beneath: Changes = {}


def of_the_user() -> dict[str, str]:
    """The environment as it would be without any proxy. A variable that the user has set again since is the user's."""
    covered = {name: value for name, value in _beneath.items() if os.environ.get(name) == _laid[name]}
    return {name: value for name, value in {**os.environ, **covered}.items() if value is not None}


def lay(changes: Changes, *, keep_edits: bool) -> None:
    """Puts these changes in place of the present ones, with no moment between in which a thread would see neither.

    With `keep_edits`, what the user has since assigned to a covered variable counts as lying beneath.
    """
    global _laid, _beneath
    if changes == _laid and not keep_edits:
        return
    users: Changes = of_the_user() if keep_edits else {**os.environ, **_beneath}
    wanted = {name: users.get(name) for name in _laid} | dict(changes)
    _laid, _beneath = changes, {name: users.get(name) for name in changes}
    for name, value in wanted.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    _forget_file_systems()


def _forget_file_systems() -> None:
    """pandas, Dask and xarray reuse one s3fs object, which would stay with the endpoint that it found first."""
    if file_system := getattr(sys.modules.get("s3fs"), "S3FileSystem", None):
        file_system.clear_instance_cache()
