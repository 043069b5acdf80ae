"""Taking turns on a card: many may prepare at once, but one that times has it alone.

The locks are files, so they hold between threads and between runs alike, and die with their holder.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


class Turn:
    """One thread's place at a card. Inner blocks change what is held, and put it back when they end."""

    def __init__(self, card: str, urgent: bool = False) -> None:
        """An `urgent` one does not queue. It suits a job that takes many turns, and that others wait for."""
        # Not TMPDIR, which a scheduler gives each job afresh.
        folder = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir())
        self._gate, self._card = (_open(folder / f"evolve-{card}.{name}") for name in ("gate", "lock"))
        self._held, self._urgent = fcntl.LOCK_UN, urgent

    def shared(self) -> contextlib.AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_EX if self._held == fcntl.LOCK_EX else fcntl.LOCK_SH)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_EX)

    def away(self) -> contextlib.AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_UN)

    @contextlib.contextmanager
    def _hold(self, kind: int) -> Iterator[None]:
        before = self._held
        self._change(kind)
        try:
            yield
        finally:
            self._change(before)

    def _change(self, kind: int) -> None:
        if kind == self._held:
            return
        fcntl.flock(self._card, fcntl.LOCK_UN)
        if self._urgent:
            fcntl.flock(self._card, kind)
        elif kind != fcntl.LOCK_UN:
            fcntl.flock(self._gate, fcntl.LOCK_EX)  # Who waits holds the gate, so sharers cannot starve it.
            fcntl.flock(self._card, kind)
            fcntl.flock(self._gate, fcntl.LOCK_UN)
        self._held = kind

    def close(self) -> None:
        os.close(self._gate)
        os.close(self._card)


def _open(path: Path) -> int:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:  # Perhaps another user's, which O_CREAT may not touch.
        return os.open(path, os.O_RDONLY)
    os.fchmod(fd, 0o444)
    return fd
