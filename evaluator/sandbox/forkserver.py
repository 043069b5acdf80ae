"""A process with the slow imports done and no CUDA context, which forks a supervisor for each candidate."""

import contextlib
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import psutil

from ..ipc.channel import Channel
from ..protocol import Json
from . import layers, supervisor, view


class Sandbox:
    """The judge's handle on one worker."""

    def __init__(self, channel: Channel, control: Channel, supervisor_pid: int) -> None:
        self.channel = channel
        self._control, self._supervisor_pid = control, supervisor_pid
        self._report: Json | None = None

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Outside this block the worker is stopped, so its threads take no core from others."""
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        yield
        self._signal(signal.SIGCONT)

    def cpu_usage(self) -> dict[int, tuple[float, float]]:
        """By process: the seconds that it has run, and those for which its main thread waited for a core."""
        usage = {}
        with contextlib.suppress(psutil.Error, OSError):  # A process has just ended.
            for process in psutil.Process(self._supervisor_pid).children(recursive=True):
                waited_ns = int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[1])
                usage[process.pid] = sum(process.cpu_times()[:2]), waited_ns / 1e9
        return usage

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):  # The supervisor has gone, and its report says why.
            self._control.send({"signal": number})

    def end(self, patience: float = 0) -> Json:
        """Kill the worker, unless it ends in `patience` seconds. Returns any report of its supervisor."""
        if self._report is None:
            self._report = {}
            with contextlib.suppress(EOFError, OSError):
                try:
                    self._report = self._control.receive(patience)
                except TimeoutError:
                    self._signal(signal.SIGKILL)
                    self._report = self._control.receive(60)
            self._control.close()
            self.channel.close()
        return self._report


class ForkServer:
    """Make it before CUDA starts and before any input exists: workers inherit the memory of this moment."""

    def __init__(
        self,
        work: Callable[[Channel], None],
        warm_up: Callable[[], None],
        hidden: Sequence[Path],
        private: Channel | None = None,
    ) -> None:
        self._requests, far = Channel.pair()
        self._lock = threading.Lock()
        self._layers: frozenset[str] | None = None

        def serve() -> None:
            for channel in filter(None, (self._requests, private)):
                channel.close()
            _serve(far, work, warm_up, view.readable(hidden))

        supervisor.fork(serve)
        far.close()

    @property
    def layers(self) -> frozenset[str]:
        with self._lock:
            if self._layers is None:
                self._layers = frozenset(self._requests.receive()["layers"])
            return self._layers

    def spawn(self, cache: Path | None, wrapper: Sequence[str] = ()) -> Sandbox:
        """With a `wrapper`, the worker is a new interpreter under that command."""
        (channel, far_channel), (control, far_control) = Channel.pair(), Channel.pair()
        request = {"cache": cache and str(cache), "wrapper": list(wrapper)}
        with self._lock:
            self._requests.send(request, [far_channel.fileno(), far_control.fileno()])
        far_channel.close()
        far_control.close()
        return Sandbox(channel, control, control.receive()["pid"])


def _serve(
    requests: Channel, work: Callable[[Channel], None], warm_up: Callable[[], None], readable: list[Path]
) -> None:
    with contextlib.suppress(ImportError, RuntimeError):  # The probe then finds that seccomp is missing.
        import pyseccomp  # noqa: F401
    present = _probe(readable)
    gc.disable()  # It would only slow the imports.
    warm_up()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def start_worker(fd: int, wrapper: list[str]) -> None:
        os.set_inheritable(fd, bool(wrapper))
        if wrapper:
            os.execv(wrapper[0], [*wrapper, *view.python_command(work.__module__), str(fd)])
        work(Channel(fd))

    def start_supervisor(request: Json, channel: int, control: int) -> None:
        requests.close()
        os.set_inheritable(channel, False)
        os.set_inheritable(control, False)
        body = partial(start_worker, channel, request["wrapper"])
        cache = request["cache"] and Path(request["cache"])
        to_judge = Channel(control)
        to_judge.send({"pid": os.getpid()})
        supervisor.supervise(body, to_judge, present, readable, cache, handed_over=[channel])

    with contextlib.suppress(EOFError, ConnectionError):
        requests.send({"layers": sorted(present)})
        while True:
            request = requests.receive(max_fds=2)
            supervisor.fork(partial(start_supervisor, request, *requests.fds))
            for fd in requests.fds:
                os.close(fd)


def _probe(readable: list[Path]) -> frozenset[str]:
    """The layers that work on this machine, found by trying them."""

    def works(present: frozenset[str]) -> bool:
        control, far = Channel.pair()

        def attempt() -> None:
            control.close()
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            supervisor.supervise(lambda: Path("probe").touch(), far, present, readable)

        pid = supervisor.fork(attempt)
        far.close()
        report = Sandbox(control, control, pid).end(patience=30)
        os.waitpid(pid, 0)
        return report.get("status") == 0

    wanted = [name for name in layers.LAYERS if name not in os.getenv("EVOLVE_SANDBOX_OFF", "").split(",")]
    if works(frozenset(wanted)):
        return frozenset(wanted)
    present: frozenset[str] = frozenset()
    for name in wanted:
        if works(present | {name}):
            present |= {name}
    return present
