"""A program that stands in for the model: the prompt on its standard input, the reply on its output."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from typing import IO

from ...programs.replies import clean
from .client import MAX_BODY_BYTES, Reply, estimated_tokens
from .faults import Declined, Refused
from .prices import given_price

NAME = "the model command"  # The command's own text is never stored, since it may hold a key.
CANNOT_RUN = (126, 127)  # The shell's statuses for a program that is not executable, or not found.
POLL_SECONDS, GRACE_SECONDS = 0.05, 1.0
ERROR_BYTES = 400


class Command:
    """It is used as a `Client` is. Each call has a process group, so that its children end with it."""

    name, option = "", "--model-command"

    def __init__(self, command: str, timeout: float, price: tuple[float, float] | None = None) -> None:
        self._command, self._timeout, self._price = command, timeout, price
        self._running, self._lock, self._is_closed = set[subprocess.Popen[bytes]](), threading.Lock(), False
        self.last_sent = -math.inf

    def models(self) -> list[str]:
        return [NAME]

    def complete(self, model: str, prompt: str) -> Reply:
        """Files stand in for pipes, on which a program that reads or closes nothing would block."""
        with (
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
            tempfile.TemporaryFile() as errors,
        ):
            given.write(clean(prompt).encode())
            given.seek(0)
            if status := self._run(given, output, errors):
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                cause = f"{NAME} {how}: {_ending(errors) or _ending(output) or 'it printed nothing'}"
                if status in CANNOT_RUN:
                    raise Refused(f"{cause[0].upper()}{cause[1:]}\nCheck --model-command.")
                raise Declined(cause)
            output.seek(0)
            text = clean(output.read(MAX_BODY_BYTES).decode("utf-8-sig", errors="replace"))
        read, written = estimated_tokens(prompt), estimated_tokens(text)
        return Reply(
            text, NAME, read, written, self._price and given_price(self._price, read, written), False
        )

    def close(self) -> None:
        with self._lock:
            self._is_closed, running = True, list(self._running)
        _end(running)

    def _run(self, given: IO[bytes], output: IO[bytes], errors: IO[bytes]) -> int:
        with self._lock:
            if self._is_closed:
                raise Declined("the search has ended")
            process = subprocess.Popen(
                self._command, shell=True, stdin=given, stdout=output, stderr=errors, start_new_session=True
            )
            self._running.add(process)
        self.last_sent = started = time.monotonic()
        try:
            while (status := process.poll()) is None:
                if time.monotonic() > started + self._timeout:
                    raise Declined(f"{NAME} gave no reply in {self._timeout:,.0f} s")
                if max(map(_size, (output, errors))) > MAX_BODY_BYTES:
                    raise Declined(f"{NAME} printed over {MAX_BODY_BYTES:,} bytes")
                time.sleep(POLL_SECONDS)
            return status
        finally:
            _end([process])
            with self._lock:
                self._running.discard(process)


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    """Ask each group to end, and a moment later kill what is left of it."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _ending(file: IO[bytes]) -> str:
    file.seek(max(0, _size(file) - ERROR_BYTES))
    return " ".join(clean(file.read(ERROR_BYTES).decode(errors="replace")).split())
