"""The GPU lock: many jobs may share it to run their tests, but a job that is timing holds it exclusively.

The locks are files, so they hold between threads and between runs alike, and die with their holder.

A job that shares the lock mostly waits for the driver, and many can do that at once. So the jobs that want to
time close a gate together, and go one after another. Then all that have gathered at the gate go in together.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

NOTICE_SECONDS = 2.0
REPEAT_SECONDS = 60.0
log = logging.getLogger("evolve")
_holders: dict[GpuLock, str] = {}  # Those of this process that hold a lock, with its name.
_last_notice = -REPEAT_SECONDS


class GpuLock:
    """One thread's hold on a GPU. Inner blocks change what is held, and put it back when they end."""

    def __init__(self, card: str, urgent: bool = False) -> None:
        """An `urgent` one does not queue. It suits a job that locks often, and that others wait for."""
        # Not TMPDIR, which a scheduler gives each job afresh.
        shared = os.getenv("EVOLVE_LOCK_DIR", "/tmp")
        folder = Path(shared if os.access(shared, os.W_OK) else tempfile.gettempdir())
        files = (_open(folder / f"evolve-{card}.{name}") for name in ("gate", "queue", "lock"))
        self._gate, self._queue, self._file = files
        self._name, self._held, self._urgent = card, fcntl.LOCK_UN, urgent

    def shared(self) -> contextlib.AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_EX if self._held == fcntl.LOCK_EX else fcntl.LOCK_SH)

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_EX)

    def released(self) -> contextlib.AbstractContextManager[None]:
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
        fcntl.flock(self._file, fcntl.LOCK_UN)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        _holders.pop(self, None)
        if kind == fcntl.LOCK_EX:
            self._acquire(self._gate, fcntl.LOCK_SH)
        if kind != fcntl.LOCK_UN:
            line = self._queue if kind == fcntl.LOCK_EX else self._gate
            if not self._urgent:
                self._acquire(line, fcntl.LOCK_EX)
            self._acquire(self._file, kind)
            fcntl.flock(line, fcntl.LOCK_UN)
            _holders[self] = self._name
        self._held = kind

    def _acquire(self, fd: int, kind: int) -> None:
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            notice = threading.Timer(NOTICE_SECONDS, self._report_wait)
            notice.daemon = True
            notice.start()
            fcntl.flock(fd, kind)
            notice.cancel()

    def _report_wait(self) -> None:
        global _last_notice
        if self._name not in _holders.copy().values() and time.monotonic() > _last_notice + REPEAT_SECONDS:
            _last_notice = time.monotonic()
            device = "CPU" if self._name.startswith("cpu") else "GPU"
            log.warning(f"Waiting for another evolve run to let go of the {device}: only one times at once.")

    def close(self) -> None:
        for fd in (self._gate, self._queue, self._file):
            os.close(fd)


def _open(path: Path) -> int:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
    except FileExistsError:  # Perhaps another user's, which O_CREAT may not touch.
        return os.open(path, os.O_RDONLY)
    os.fchmod(fd, 0o444)
    return fd
