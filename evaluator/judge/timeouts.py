"""How long the judge waits for a worker. Time in which it waits for the GPU lock or for a core is free."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from ..protocol import Fault, Json
from ..sandbox import builds
from ..sandbox.forkserver import Sandbox

BUILD_SECONDS = 400  # `load_inline` takes about 90.
COMPILE_SECONDS = 150
HANG_SECONDS = 5.0
POLL_SECONDS = 0.25
HOLD_SECONDS = 2.0  # How long a worker that is not being timed may keep others from timing.
MAX_STRETCH = 4  # A step that lasts this many times its limit, for want of a core, is the machine's fault.


@dataclass(frozen=True)
class Limits:
    """In seconds. The last two grow to ten times the program's slowest call so far."""

    step: float  # The import, or one call, with any compiling.
    gpu_wait: float = math.inf  # For the GPU to finish, once an untimed call has returned.
    timed_call: float = math.inf

    @property
    def total(self) -> float:
        return max(10 * self.step, 300)

    @classmethod
    def of(cls, source: str, task_timeout: float, given: float | None, baseline_us: float) -> Limits:
        """`given` is the user's `--timeout`."""
        compiles_slowly = bool(re.search(r"torch\.compile|autotune|\bnvcc\b", source))
        compiling = BUILD_SECONDS * builds.builds_extension(source) + COMPILE_SECONDS * compiles_slowly
        hang = max(HANG_SECONDS, 1000 * baseline_us / 1e6, (given or 0) / 4)
        return cls(given or task_timeout + compiling, gpu_wait=given or hang, timed_call=hang)


class StepClock:
    """Receives a worker's messages during one step, and raises a Fault when its time is up."""

    def __init__(self, sandbox: Sandbox, limit: float, doing: str) -> None:
        self._sandbox, self._limit, self._doing = sandbox, limit, doing
        self._elapsed = self._ran = self._starved = 0.0
        self._usage: dict[int, tuple[float, float]] = {}

    @property
    def used(self) -> float:
        """A program that keeps a core busy all the time is not starved, even if its own threads queue."""
        return self._elapsed - max(0, min(self._starved, self._elapsed - self._ran))

    def receive(self, limit: float = math.inf, let_others_time: Callable[[], None] | None = None) -> Json:
        """`limit` is for this message alone. `let_others_time` is called now and then during a long wait."""
        used_before, elapsed_before = self.used, self._elapsed
        next_break = self._elapsed + HOLD_SECONDS
        while True:
            self._enforce(self._limit, self.used, self._elapsed)
            self._enforce(limit, self.used - used_before, self._elapsed - elapsed_before)
            if let_others_time and self._elapsed > next_break:
                let_others_time()
                next_break = self._elapsed + HOLD_SECONDS
            started = time.monotonic()
            try:
                if self._sandbox.channel.poll(POLL_SECONDS):
                    return self._sandbox.channel.receive(min(limit, self._limit))
                self._read_usage()
            except TimeoutError:
                raise Fault("timeout", f"{self._doing}: it sent only part of a message") from None
            finally:
                self._elapsed += time.monotonic() - started

    def _enforce(self, limit: float, used: float, elapsed: float) -> None:
        late = f"not done after {limit:.4g} s, {self._doing}"
        if used > limit:
            raise Fault("timeout", f"{late}. If it is slow and not stuck, raise --timeout")
        if elapsed > MAX_STRETCH * limit:
            raise Fault("infra_error", f"{late}, but the machine was too busy to give it a core")

    def _read_usage(self) -> None:
        for pid, (ran, starved) in self._sandbox.cpu_usage().items():
            ran_before, starved_before = self._usage.get(pid, (ran, starved))
            self._ran += ran - ran_before
            self._starved += starved - starved_before
            self._usage[pid] = ran, starved
