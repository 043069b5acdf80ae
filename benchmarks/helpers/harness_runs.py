"""One run of GPU MODE's `eval.py`, and what its runs say of a program."""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

RUN_SECONDS = 150  # The harness gives up on a case after 120.


@dataclass(frozen=True)
class Outcome:
    """One run. The times are in µs, and but for `cases` they are the last case's."""

    failure: str | None = None
    mean: float | None = None
    std: float | None = None
    err: float | None = None
    runs: int | None = None
    cases: tuple[float, ...] = ()  # The mean of each.

    @classmethod
    def parse(cls, result: str, log: str) -> Outcome:
        fields = dict(re.findall(r"^([\w.-]+): (.*)$", result, re.MULTILINE))
        if fields.get("check") != "pass":
            errors = [value for key, value in fields.items() if key.endswith(".error")]
            raised = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log, re.MULTILINE)
            return cls((errors or raised[::-1] or ["it hung, or ended with no verdict"])[0][:300])
        timed = [key.removesuffix("mean") for key in fields if re.fullmatch(r"benchmark\.\d+\.mean", key)]
        if not timed:
            return cls()
        mean, std, err = (float(fields[timed[-1] + name]) / 1e3 for name in ("mean", "std", "err"))
        cases = tuple(float(fields[case + "mean"]) / 1e3 for case in timed)
        return cls(None, mean, std, err, int(fields[timed[-1] + "runs"]), cases)


@dataclass(frozen=True)
class Score:
    """One program's timed runs, and its run in test mode if that was asked for."""

    ranked: list[Outcome]
    test: Outcome | None = None

    @property
    def means(self) -> list[float]:
        return sorted(each.mean for each in self.ranked if each.mean)

    @property
    def us(self) -> float | None:
        return median(self.means) if self.means else None

    @property
    def range(self) -> str | None:
        return f"{self.means[0]:.2f} to {self.means[-1]:.2f}" if self.means else None

    @property
    def interval(self) -> tuple[float, float]:
        """From the lowest mean to the highest, each widened by two standard errors."""
        ends = [run.mean + side * (run.err or 0) for run in self.ranked if run.mean for side in (-2, 2)]
        return min(ends), max(ends)

    @property
    def check(self) -> str:
        failures = [each.failure for each in self.ranked if each.failure]
        ranked = f"fails {len(failures)} of {len(self.ranked)}: {failures[0]}" if failures else "passes"
        if not self.test:
            return ranked
        return f"{ranked}; test " + (f"fails: {self.test.failure}" if self.test.failure else "passes")


class Run:
    """A command in a process group of its own, whose descriptor 3 is `result.txt`."""

    def __init__(self, folder: Path, arguments: Sequence[str], environment: dict[str, str]) -> None:
        self._folder = folder
        self._line: socket.socket | None = None
        self._gate = socket.socket(socket.AF_UNIX)
        self._gate.bind(str(folder / "gate"))
        self._gate.listen()
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3>result.txt >log.txt 2>&1', "sh", sys.executable, *arguments],
            cwd=folder,
            env=environment | {"POPCORN_FD": "3"},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def reach_gate(self, deadline: float) -> None:
        while not select.select([self._gate], [], [], 0.05)[0]:
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.close()
                return
        self._line = self._gate.accept()[0]

    def release(self) -> None:
        if self._line:
            with contextlib.suppress(OSError):
                self._line.send(b"!")

    def verdict(self) -> Outcome:
        if self._line:
            with contextlib.suppress(OSError):
                self._line.settimeout(RUN_SECONDS)
                self._line.recv(1)  # Returns when the worker ends, by which time any verdict is written.
        return self.finish(0 if "\ncheck: " in self._text("result.txt") else 3)

    def finish(self, seconds: float) -> Outcome:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.close()
        return Outcome.parse(self._text("result.txt"), self._text("log.txt"))

    def close(self) -> None:
        if self._gate.fileno() < 0:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for each in filter(None, (self._gate, self._line)):
            each.close()

    @property
    def succeeded(self) -> bool:
        return self._process.returncode == 0

    def _text(self, name: str) -> str:
        return (self._folder / name).read_text(errors="replace")
