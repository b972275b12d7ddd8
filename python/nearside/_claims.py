"""Which processes run, and whose variables are in the environment.

Each start makes a claim on a process, and a process ends with its last claim. A `with` block has a process of its own.
Starts from equal launches share one, so running a cell again changes nothing for the clients that exist.

A claim ends with `stop`, or once it is both outdated by a later start and no longer referred to. Neither would do alone.
Two proxies may be meant to run side by side, and a client copies its options, so it may use a proxy that no Python
object refers to.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from . import _environment
from ._launch import Launch
from ._process import Process
from ._settings import Settings


class Ticket:
    """A `Proxy` and its options hold this, which is how its claim knows that it is referred to."""

    claim: Claim


class Claim:
    def __init__(self, process: Process, owner: object, ticket: Ticket, is_block: bool) -> None:
        self.process = process
        self.is_block = is_block
        self.is_outdated = False
        self.changes: _environment.Changes = {}
        self.owner = weakref.ref(owner, _on_collection)
        self.ticket = weakref.ref(ticket, _on_collection)

    def can_serve(self, launch: Launch) -> bool:
        # A notice may have told the user to log in and start again, which must then be a real start.
        is_reusable = not (self.is_block or launch.settings.is_snapshot or self.process.notices)
        return is_reusable and self._is_from(launch) and self.process.is_running()

    def is_outdated_by(self, launch: Launch) -> bool:
        """Whether a start from this launch may be the same cell, run again."""
        if self.is_block:
            return False
        if self._is_from(launch) or (self.changes and launch.settings.sets_environment):
            return True
        # A cell assigns to its variable after the start. What is unreferenced before it was never kept in one.
        return self.ticket() is not None and self.process.launch.store() == launch.store()

    def _is_from(self, launch: Launch) -> bool:
        return self.process.launch == launch and not self.process.is_inherited()


# The oldest comes first. The lock also guards `_environment`.
_claims: list[Claim] = []
_lock = threading.Lock()
_needs_tidying = False


def take(settings: Settings, owner: object, *, is_block: bool) -> Ticket:
    with _locked():
        launch = Launch.of(settings, _environment.of_the_user())
        shared = [] if is_block else [each.process for each in _claims if each.can_serve(launch)]
        process = shared[0] if shared else Process(launch)
        ticket = Ticket()
        claim = ticket.claim = Claim(process, owner, ticket, is_block)
        try:
            if settings.sets_environment:
                claim.changes = process.changes_to_environment()
        except BaseException:
            if not shared:
                process.end()
            raise
        if not is_block:
            for each in _claims:
                each.is_outdated = each.is_outdated or each.is_outdated_by(launch)
        _claims.append(claim)
        if claim.changes:
            _environment.lay(claim.changes, keep_edits=True)
    return ticket


def release(claim: Claim) -> str | None:
    """Returns the log and the report of the process, if it has ended with this claim."""
    with _locked():
        unclaimed = _remove([claim])
    return claim.process.end() if unclaimed else None


def _remove(ended: list[Claim]) -> set[Process]:
    """Returns the processes that the caller must end. That takes a while, so it is done without the lock."""
    before = {each.process for each in _claims}
    _claims[:] = [each for each in _claims if each not in ended]
    newest = next((each.changes for each in reversed(_claims) if each.changes), {})
    _environment.lay(newest, keep_edits=False)
    return {each for each in before - {each.process for each in _claims} if not each.is_inherited()}


def _tidy() -> None:
    """Ends what is outdated and unreferenced.

    The garbage collector may call this at any point, even in the thread that holds the lock. So it never waits for the
    lock, and leaves the work to whoever has it.
    """
    global _needs_tidying
    _needs_tidying = True
    while _needs_tidying and _lock.acquire(blocking=False):
        try:
            _needs_tidying = False
            outdated = [each for each in _claims if each.is_outdated]
            for each in outdated:
                # Options keep a process running, but only a `Proxy` could ever take its variables back.
                if each.owner() is None:
                    each.changes = {}
            unclaimed = _remove([each for each in outdated if each.ticket() is None])
        finally:
            _lock.release()
        for process in unclaimed:
            process.end()


@contextmanager
def _locked() -> Iterator[None]:
    """Holds the lock, and then tidies up after what was outdated or collected meanwhile."""
    try:
        with _lock:
            yield
    finally:
        _tidy()


def _on_collection(_: object) -> None:
    # When Python exits, each proxy ends by itself.
    if not sys.is_finalizing():
        _tidy()


def _after_fork() -> None:
    """The claims stay, since the child has their variables too. Their processes remain the parent's."""
    global _lock
    _lock = threading.Lock()
    for each in _claims:
        each.process.disown()


os.register_at_fork(after_in_child=_after_fork)
