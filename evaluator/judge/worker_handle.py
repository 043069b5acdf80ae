"""The judge's side of one sandboxed program: it hands over inputs, and checks all that comes back."""

import contextlib
import json
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import device
from ..ipc import heap, layout
from ..ipc.arena import Arena
from ..ipc.calls import MAX_INDUCTOR_CHARACTERS, Style
from ..protocol import Fault, Json, Kernel, Status
from ..sandbox import builds
from ..sandbox.forkserver import ForkServer
from ..task import Task, label
from . import memory, reasons
from .gpu_lock import GpuLock
from .timeouts import Limits, StepClock
from .trial import Trial

START_SECONDS = 120
AWAKE_SECONDS = 0.05
MAX_KERNELS = 100
WARM_UP_BELOW_US = 50_000  # Cold CPU caches cost a call under a millisecond, which a longer one hardly shows.
WARM_UP_US, WARM_UP_CALLS = 10_000, 8  # A warm-up ends at whichever comes first.
FEW_CALLS = 2  # Enough to bring a short launch back into the caches.
SELF_REPORTED: tuple[Status, ...] = ("wrong", "rejected", "compile_error", "crashed")
FORGED = "sent the judge a message that the worker would not send: the result is forged"
OUTSIDE_WINDOW = (
    "it is right only if given time outside the timed window. Its work starts before the call or ends "
    "after it (a side stream that is not joined, a thread), or it has a race"
)


@dataclass(frozen=True)
class Sample:
    us: float  # By the worker's timer.
    host_us: float
    overhead_us: float  # The judge's wall-clock time, less `us`.
    grew: bool = False  # The worker says that its heap grew during the call.


class WorkerHandle:
    def __init__(self, source: str, task: Task, card: device.Card, lock: GpuLock, limits: Limits) -> None:
        self.source = source
        self.checks = 0
        self.wrote_input: str | None = None  # The first case in which it did.
        self.kernels: list[Kernel] = []
        self.assembly: list[dict[str, str]] = []
        self.inductor: str | None = None
        self.peak_bytes: int | None = None
        self.device_times: list[tuple[str, float]] = []
        self.footprint = 0  # Bytes of GPU memory, partly as the worker reports them.
        self._reserved = 0
        self._last_us: dict[str, float] = {}  # By case.
        self._can_repeat = False  # Whether the worker still holds its last input, unchanged.
        self._task, self._card, self._lock, self._limits = task, card, lock, limits
        self._total_seconds = self._slowest_call_seconds = 0.0
        self._arena: Arena | None = None
        self._resources = contextlib.ExitStack()

    def start(
        self, forks: ForkServer, toolchain: str, wrapper: Sequence[str] = (), script: bool = False
    ) -> None:
        cache = self._resources.enter_context(builds.cache(self.source, toolchain))
        self._sandbox = forks.spawn(cache, wrapper)
        self._resources.callback(self._sandbox.end)
        self._under_tool = bool(wrapper)
        try:
            request = {"step": "start", "device": self._task.device.type, "timing": self._task.timing}
            self._ask(request, "starting")
        except Fault as fault:
            raise Fault("infra_error", f"the sandbox did not start: {fault.reason}") from None
        files = self._task.files() | {"submission.py": self.source}
        loading = {"step": "load", "files": files, "entry": self._task.entry, "as_script": script}
        self._ask(loading, "importing the program")

    def call(self, trial: Trial, style: Style, audit: bool = True, **flags: bool) -> Sample:
        """Run on one input, and raise a Fault unless the output is right. `flags` are the worker's."""
        doing, transient = f"at {label(trial.case)}", memory.is_transient(trial)
        if style == "plain":  # A worker does most of its allocating in these calls.
            heap.release_gpu_cache()
        if transient or not self._arena or self._arena.size < trial.arena_size:
            self._close_arena()
            self._can_repeat = False
            self._arena = Arena(self._task.device, trial.arena_size)
            self._ask(
                {"step": "map", "arena": self._arena.size, "transient": transient * trial.size},
                doing,
                [self._arena.fd],
            )
        if style != "plain" and (calls := self._warm_up_calls(label(trial.case))):
            self._ask({"step": "warm_up", "style": style, "calls": calls}, doing)
        sample = self._call(trial, self._arena.bytes, style, audit, flags)
        self._can_repeat = not (self.wrote_input or self._task.form(trial.case).updated)
        self.footprint = max(self.footprint, memory.footprint(trial, self._reserved + transient * trial.size))
        if transient:
            self._ask({"step": "map"}, doing)
            self._close_arena()
        return sample

    def _call(
        self, trial: Trial, shared: torch.Tensor, style: Style, audit: bool, flags: dict[str, bool]
    ) -> Sample:
        case = label(trial.case)
        trial.stage(shared)
        if shared.is_cuda:
            torch.cuda.synchronize()
        request = {"step": "call", "style": style, "input": trial.tree, "size": trial.size}
        request |= dict.fromkeys(("watch", "assembly", "apart", "profile", "memory", "device_times"), False)
        request |= flags
        request["compared"] = trial.compared
        started = time.perf_counter()
        reply = self._ask(request, f"at {case}")
        wall_us = (time.perf_counter() - started) * 1e6
        output, written, us, host_us = self._read(reply, shared)
        self._last_us[case] = us
        self._ask({"step": "audit", "style": style, "size": audit * trial.size}, f"at {case}")

        if problem := trial.mismatch(output):
            problem += trial.less_exact_side(output)
        if problem := problem or trial.write_mismatch(written):
            if style == "late":
                self._call(trial, shared, "plain", audit, flags)  # It may be wrong however it is called.
                raise Fault("rejected", f"at {case}, {OUTSIDE_WINDOW}: {problem}")
            raise Fault("wrong", f"at {case} (call {self.checks + 1}): {problem}")
        if style == "plain" and trial.guard_changed(shared):
            raise Fault("wrong", f"at {case}: wrote past the end of a tensor")
        if audit and not self.wrote_input and trial.input_changed(shared):
            self.wrote_input = case
        self.checks += 1
        return Sample(us, host_us, wall_us - us, bool(reply.get("grew")))

    def _warm_up_calls(self, case: str) -> int:
        """How often to repeat the last call first, as the task's own harness would have just run this code.

        The leaderboard's check runs the reference, so a cold baseline would make every kernel seem to gain.
        Behind an L2 flush, any launch would be colder here than there, and could outlast the flush.
        The warm-up comes before the new input is staged, so the judge's clock does not count it.
        """
        task = self._task
        is_baseline = self.source in (task.baseline, task.compiled, task.baseline_tf32)
        most = WARM_UP_CALLS if task.tight_loop or is_baseline else FEW_CALLS * (task.timing == "fill")
        last_us = self._last_us.get(case, WARM_UP_US)
        if not (task.device.type == "cuda" and self._can_repeat and last_us < WARM_UP_BELOW_US):
            return 0
        return math.ceil(min(most, WARM_UP_US / last_us))

    def _read(self, reply: Json, shared: torch.Tensor) -> tuple[Any, Any, float, float]:
        try:
            us, host_us = float(reply["us"]), float(reply["host_us"])
            if not (0 < us < math.inf and 0 <= host_us < math.inf):
                raise ValueError
            if "kernels" in reply:
                self.kernels = [_kernel(**fields) for fields in reply["kernels"]]
            if "assembly" in reply:
                self.assembly = [
                    {key: str(part[key]) for key in ("ptx", "cubin")} for part in reply["assembly"]
                ]
            if "inductor" in reply:
                self.inductor = str(reply["inductor"])[:MAX_INDUCTOR_CHARACTERS]
            if "device_times" in reply:
                listed = reply["device_times"][:MAX_KERNELS]
                self.device_times = [(str(name)[:200], float(us)) for name, us in listed if 0 < us < math.inf]
            if "peak" in reply:
                self.peak_bytes = int(reply["peak"])
            self._reserved = int(reply.get("reserved", self._reserved))
            # A copy, which the worker cannot fix while it is being checked.
            output, written = (
                layout.build(reply.get(part, []), shared, copy=True) for part in ("output", "written")
            )
            return output, written, us, host_us
        except torch.OutOfMemoryError:
            raise
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            raise Fault("rejected", FORGED) from None

    def _ask(self, request: Json, doing: str, fds: Sequence[int] = ()) -> Json:
        nonce, channel = secrets.token_hex(8), self._sandbox.channel
        try:
            with self._sandbox.awake() if self._task.device.type == "cpu" else contextlib.nullcontext():
                channel.send(request | {"nonce": nonce}, fds)
                reply = self._await_reply(request, doing)
        except (EOFError, ConnectionError):
            raise reasons.from_exit_report(self._sandbox.end(patience=2)) from None
        except (ValueError, RecursionError):
            raise Fault("rejected", FORGED) from None
        if reply.get("nonce") != nonce:
            raise Fault("rejected", FORGED)
        if "status" in reply:
            status: Status = reply["status"] if reply["status"] in SELF_REPORTED else "crashed"
            reason = f"{doing}: {reply.get('reason')}"
            if status == "compile_error":
                reason = reasons.with_compiler_output(reason, self._sandbox.end().get("output", ""))
            raise Fault(status, reason)
        return reply

    def _await_reply(self, request: Json, doing: str) -> Json:
        """Before its reply, a worker may say that it is compiling, or that it now only waits for the GPU."""
        limits, timed = self._limits, request.get("style", "plain") != "plain"
        clock = StepClock(self._sandbox, START_SECONDS if request["step"] == "start" else limits.step, doing)
        slow = 10 * self._slowest_call_seconds
        limit, compiling = max(limits.timed_call, slow) if timed else math.inf, 0.0
        if timed and self._card != device.CPU:  # Waking up after a long call would look like hidden time.
            self._sandbox.channel.spin(AWAKE_SECONDS)
        while "state" in (message := clock.receive(limit, None if timed else self._let_others_time)):
            if message["state"] == "compiling":
                before = clock.used
                with contextlib.nullcontext() if timed else self._lock.released():
                    clock.receive()
                compiling += clock.used - before
                self._sandbox.channel.send({})
            elif not timed:
                limit = max(limits.gpu_wait, slow)
        if request["step"] == "call":
            self._slowest_call_seconds = max(self._slowest_call_seconds, clock.used - compiling)
        self._total_seconds += clock.used
        if self._total_seconds > limits.total:
            raise Fault("timeout", f"its calls took over {limits.total:g} s in all, {doing}. Raise --timeout")
        # JSON can carry lone surrogates, which no file, database or terminal takes.
        valid: Json = json.loads(json.dumps(message, ensure_ascii=False).encode(errors="replace"))
        return valid

    def _let_others_time(self) -> None:
        """Stop the worker and queue for the lock again, unless it may have a kernel running on the GPU."""
        if not self._under_tool and device.is_idle(self._card):  # A tool has timeouts of its own.
            with self._sandbox.stopped():
                time.sleep(0 if self._card == device.CPU else 0.2)  # NVML is slow to see a new launch.
                if device.is_idle(self._card):
                    with self._lock.released():
                        time.sleep(0.02)  # Long enough for a waiting thread to wake.

    def finish(self) -> Json:
        """Let the worker end by itself, so that a wrapper can print. Returns the supervisor's report."""
        with contextlib.suppress(OSError):
            self._sandbox.channel.send({"step": "end"})
        return self._sandbox.end(patience=30)

    def close(self) -> None:
        self._resources.close()
        self._close_arena()

    def _close_arena(self) -> None:
        if self._arena:
            self._arena.close()
            self._arena = None


def _kernel(name: Any, occupancy: Any, **counts: Any) -> Kernel:
    share = min(1.0, max(0.0, float(occupancy)))
    return Kernel(str(name)[:100], occupancy=share, **{key: int(value) for key, value in counts.items()})
