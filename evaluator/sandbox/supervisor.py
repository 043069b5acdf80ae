"""The process outside one sandbox, which enforces the worker's limits and cleans up after it."""

import contextlib
import os
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from ..ipc.channel import Channel
from . import layers, linux

MEMORY_SHARE = 0.5
MAX_PROCESSES = 64
MAX_THREADS = 2048
MAX_OUTPUT_BYTES = 16 << 20
TAIL_BYTES = 8 << 10
POLL_SECONDS = 0.1
SETUP_FAILED = 113


def fork(body: Callable[[], object], failure: int = 1) -> int:
    """Run `body` in a child, which never returns into the caller's code."""
    if pid := os.fork():
        return pid
    status = failure
    try:
        body()
        status = 0
    except Exception:  # noqa: BLE001 - the child must not return to the caller
        traceback.print_exc()
    finally:
        os._exit(status)


def supervise(
    body: Callable[[], object],
    control: Channel,
    present: frozenset[str],
    readable: Sequence[Path],
    cache: Path | None = None,
    handed_over: Sequence[int] = (),
) -> None:
    """Run `body` in a sandbox until it ends, breaks a limit, or `control` ends it. Then report."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    linux.prctl(linux.SET_CHILD_SUBREAPER, 1)
    folder = Path(tempfile.mkdtemp(prefix="evolve-"))
    confinement = layers.Confinement(
        present, readable, folder, cache, int(MEMORY_SHARE * psutil.virtual_memory().total)
    )
    try:
        layers.isolate(present)
        lifeline = [_start_init()] if "mounts" in present else []
        output, inlet = os.pipe()

        def work() -> None:
            linux.prctl(linux.SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            os.setsid()
            os.dup2(inlet, 1)
            os.dup2(inlet, 2)
            for fd in (*lifeline, output, inlet, control.socket.detach()):
                os.close(fd)
            confinement.enter()
            tempfile.tempdir = None
            body()
            sys.stdout.flush()

        worker = fork(work, SETUP_FAILED)
        for fd in (inlet, *handed_over):
            os.close(fd)
        report = _watch(worker, output, control, confinement.memory_bytes)
    finally:
        _kill_descendants()
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        control.send(report)


def _start_init() -> int:
    """Make `cat` the first process of the namespace. If the supervisor dies, `cat` ends, and so all do."""
    outlet, lifeline = os.pipe()
    os.posix_spawnp("cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, outlet, 0)])
    os.close(outlet)
    return lifeline


def _watch(worker: int, output: int, control: Channel, memory_bytes: int) -> dict[str, object]:
    tail, written, limit, status = b"", 0, None, None
    watched, next_check = [output, control.fileno()], time.monotonic() + POLL_SECONDS
    while limit is None:
        ready, _, _ = select.select(watched, [], [], POLL_SECONDS if output in watched else 0.002)
        if output in ready:
            if not (chunk := os.read(output, 1 << 16)):
                watched.remove(output)
            tail, written = (tail + chunk)[-TAIL_BYTES:], written + len(chunk)
        elif (ended := os.waitpid(worker, os.WNOHANG))[0]:
            status = os.waitstatus_to_exitcode(ended[1])
            break
        if control.fileno() in ready and not _relay(control, worker):
            break
        if written > MAX_OUTPUT_BYTES:
            limit = f"printed more than {MAX_OUTPUT_BYTES >> 20} MiB; print less"
        elif time.monotonic() > next_check:
            limit, next_check = _broken_limit(memory_bytes), time.monotonic() + POLL_SECONDS
    return {"status": status, "limit": limit, "output": tail.decode(errors="replace")}


def _relay(control: Channel, worker: int) -> bool:
    """Pass on a signal from the judge. False if the worker is to end."""
    try:
        number = control.receive()["signal"]
    except EOFError:
        return False
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, number)
    return bool(number != signal.SIGKILL)


def _broken_limit(memory_bytes: int) -> str | None:
    processes = psutil.Process().children(recursive=True)
    memory = threads = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory += process.memory_info().rss
            threads += process.num_threads()
    if len(processes) > MAX_PROCESSES or threads > MAX_THREADS:
        return f"started more than {MAX_PROCESSES} processes or {MAX_THREADS} threads"
    return (
        f"ran out of memory: the limit is {memory_bytes / 2**30:.1f} GiB" if memory > memory_bytes else None
    )


def _kill_descendants() -> None:
    """Orphans come back to the supervisor, so when it has no child left, nothing is left."""
    while True:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        try:
            os.wait()
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
