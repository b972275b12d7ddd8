"""What was written and when, and so what a read may return."""

from __future__ import annotations

import math
import random
import time
from dataclasses import dataclass, field

from rig.steps import KiB, MiB, blob

SIZES = (100, 20 * KiB, 300 * KiB, MiB, 3 * MiB, 6 * MiB)
POOL = blob(16 * MiB)


def content(path: str, number: int) -> bytes:
    """A version's bytes follow from its name and number, so any range of it can be checked."""
    source = random.Random(f"{path} {number}")
    size = source.randint(1, source.choice(SIZES))
    start = source.randrange(len(POOL) - size)
    return POOL[start : start + size]


@dataclass
class Write:
    number: int
    deletes: bool
    through_proxy: bool
    landed_by: float = math.inf  # stays so for a write that is under way, or that never landed


@dataclass
class History:
    """One name's writes, which never overlap."""

    path: str
    writes: list[Write] = field(default_factory=lambda: [Write(0, True, False, -math.inf)])

    def begin(self, deletes: bool, through_proxy: bool) -> Write:
        self.writes.append(Write(len(self.writes), deletes, through_proxy))
        return self.writes[-1]

    def oldest_allowed(self, asked: float, max_age: float) -> Write:
        """For a read that began at `asked`: the proxy's own writes count at once, all others after `max_age`."""
        counting = (w for w in reversed(self.writes) if w.landed_by < asked - (0 if w.through_proxy else max_age))
        return next(counting)

    def allows(self, number: int | None, asked: float, max_age: float) -> bool:
        """Whether a read may find this version; None stands for a 404."""
        candidates = self.writes[self.oldest_allowed(asked, max_age).number :]
        return any(write.deletes if number is None else write.number == number for write in candidates)

    def describe(self) -> str:
        return f"{self.path} at {time.monotonic():.3f}, after {self.writes[-4:]}"
