"""What comes from a drive, and what from the page cache."""

import os
from pathlib import Path

from .proxy import Proxy


def leave_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_drives(proxy: Proxy) -> int:
    return int(Path(f"/proc/{proxy.process.child.pid}/io").read_text().split("read_bytes:")[1].split()[0])
