"""The judge's side of one sandboxed program: it hands over inputs, and checks all that comes back."""

from __future__ import annotations

import contextlib
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..ipc import layout
from ..ipc.arena import Arena, Spare
from ..protocol import Fault, Json, Kernel, Status
from ..sandbox import builds
from ..sandbox.forkserver import ForkServer
from ..task import Task, label
from ..worker import inductor
from ..worker.timer import Style
from . import memory, reasons
from .gpu_lock import GpuLock
from .trial import Trial

START_SECONDS = 120
REHEARSED_US = 10_000  # A cold start on the host costs about 300 µs, which a longer call loses in the rest.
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
    lag_us: float  # What the judge's own clock saw beyond `us`.
    grew: bool = False  # The call paid for fresh pages, by the worker's own word.


class WorkerHandle:
    def __init__(self, source: str, task: Task, turn: GpuLock, spare: Spare, timeout: float) -> None:
        self.source = source
        self.checks = 0
        self.wrote_input: str | None = None  # The first case in which it did.
        self.kernels: list[Kernel] = []
        self.assembly: list[dict[str, str]] = []
        self.inductor: str | None = None
        self.footprint = 0  # Bytes of the card, in part by the worker's own word.
        self._reserved = 0
        self._last_us: dict[str, float] = {}  # By case.
        self._can_repeat = False  # Whether the worker still holds its last input, unchanged.
        self._task, self._turn, self._spare, self._timeout = task, turn, spare, timeout
        self._left = timeout  # Only the worker's own time counts, not its waiting for the card.
        self._arena: Arena | None = None
        self._resources = contextlib.ExitStack()

    def start(
        self, forks: ForkServer, toolchain: str, wrapper: Sequence[str] = (), script: bool = False
    ) -> None:
        cache = self._resources.enter_context(builds.cache(self.source, toolchain))
        self._sandbox = forks.spawn(cache, wrapper)
        self._resources.callback(self._sandbox.end)
        self._left = START_SECONDS
        try:
            request = {"step": "start", "device": self._task.device.type, "timing": self._task.timing}
            self._ask(request, "starting")
        except Fault as fault:
            raise Fault("infra_error", f"the sandbox did not start: {fault.reason}") from None
        self._left = self._timeout
        files = self._task.files() | {"submission.py": self.source}
        loading = {"step": "load", "files": files, "entry": self._task.entry, "as_script": script}
        self._ask(loading, "importing the program")

    def call(self, trial: Trial, style: Style, audit: bool = True, **flags: bool) -> Sample:
        """Run on one input, and raise a Fault unless the output is right. `flags` are the worker's."""
        doing, lent = f"at {label(trial.case)}", memory.is_lent(trial)
        if style == "plain":  # In these calls a worker comes to its full size.
            memory.give_back()
        if lent or not self._arena or self._arena.size < trial.arena_size:
            self._close_arena()
            self._can_repeat = False
            self._arena = self._spare.take(self._task.device, trial.arena_size)
            self._ask(
                {"step": "map", "arena": self._arena.size, "lent": lent * trial.size}, doing, [self._arena.fd]
            )
        if style != "plain" and self._rehearses(label(trial.case)):
            self._ask({"step": "rehearse", "style": style}, doing)
        sample = self._call(trial, self._arena.bytes, style, audit, flags)
        self._can_repeat = not (self.wrote_input or self._task.form(trial.case).updated)
        self.footprint = max(self.footprint, memory.footprint(trial, self._reserved + lent * trial.size))
        if lent:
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
        request = {"step": "call", "style": style, "input": trial.tree, "size": trial.size, "audit": audit}
        request |= dict.fromkeys(("watch", "assembly", "apart", "profile"), False) | flags
        started = time.perf_counter()
        reply = self._ask(request, f"at {case}")
        wall_us = (time.perf_counter() - started) * 1e6
        output, us, host_us = self._read(reply, shared)
        self._last_us[case] = us

        if problem := trial.mismatch(output):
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

    def _rehearses(self, case: str) -> bool:
        """Whether the task's own harness would have just run this code, so that the host has it in cache.

        The leaderboard's check runs the reference. Were ours cold, every kernel would seem to gain.
        A rehearsal comes before the new input is staged, and so outside what the judge's clock sees.
        """
        task = self._task
        is_warm = task.device.type == "cuda" and (task.tight_loop or self.source == task.baseline)
        return is_warm and self._can_repeat and self._last_us.get(case, 0) < REHEARSED_US

    def _read(self, reply: Json, shared: torch.Tensor) -> tuple[Any, float, float]:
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
                self.inductor = str(reply["inductor"])[: inductor.MAX_CHARACTERS]
            self._reserved = int(reply.get("reserved", self._reserved))
            # A copy, which the worker cannot mend while it is being checked.
            return layout.build(reply["output"], shared, copy=True), us, host_us
        except torch.OutOfMemoryError:
            raise
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError):
            raise Fault("rejected", FORGED) from None

    def _ask(self, request: Json, doing: str, fds: Sequence[int] = ()) -> Json:
        nonce, channel = secrets.token_hex(8), self._sandbox.channel
        may_compile = request.get("style", "plain") == "plain"
        try:
            with self._sandbox.awake() if self._task.device.type == "cpu" else contextlib.nullcontext():
                channel.send(request | {"nonce": nonce}, fds)
                while (reply := self._receive()).get("compiling") and may_compile:
                    with self._turn.away():
                        self._receive()
                    channel.send({})
        except TimeoutError:
            reason = (
                f"not done after {self._timeout:g} s, {doing}. If it is slow and not stuck, raise --timeout"
            )
            raise Fault("timeout", reason) from None
        except (EOFError, ConnectionError):
            raise reasons.death(self._sandbox.end(patience=2)) from None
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

    def _receive(self) -> Json:
        started = time.monotonic()
        try:
            return self._sandbox.channel.receive(self._left)
        finally:
            self._left -= time.monotonic() - started

    def finish(self) -> Json:
        """Let the worker end by itself, so that a wrapper has its say. Returns the keeper's report."""
        with contextlib.suppress(OSError):
            self._sandbox.channel.send({"step": "end"})
        return self._sandbox.end(patience=30)

    def close(self) -> None:
        self._resources.close()
        if self._arena and self._sandbox.end():  # With a report, nothing is left that could write to it.
            self._spare.keep(self._arena)
            self._arena = None
        self._close_arena()

    def _close_arena(self) -> None:
        if self._arena:
            self._arena.close()
            self._arena = None


def _kernel(name: Any, occupancy: Any, **counts: Any) -> Kernel:
    share = min(1.0, max(0.0, float(occupancy)))
    return Kernel(str(name)[:100], occupancy=share, **{key: int(value) for key, value in counts.items()})
