"""Runs the `evolve` command as a user does, with a compile cache that starts empty."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evolve.evaluator.protocol import Json, UsageError

from .programs import ROOT


@dataclass(frozen=True)
class Finished:
    shown: Json  # As `evolve show --json` has it.
    seconds: float
    cut_off: bool

    @property
    def statuses(self) -> str:
        counts = Counter(candidate["status"] for candidate in self.shown["candidates"])
        return ", ".join(f"{n} {status}" for status, n in counts.most_common()) + " (cut off)" * self.cut_off


class Evolve:
    def __init__(self, gpu: str, folder: Path) -> None:
        self._target, self._folder = ["--task", "vectorsum", "--gpu", gpu], folder

    def check(self, path: Path) -> tuple[Json, float]:
        """The verdict, and the command's wall time."""
        started = time.monotonic()
        output, errors = self._start(
            "check", str(path), *self._target, "--no-compile", "--json"
        ).communicate()
        verdict = json.loads(output) if output else {"status": "no verdict", "reason": errors[-300:]}
        return verdict, time.monotonic() - started

    def run(self, seeds: Sequence[str], seconds: float) -> Finished:
        """Evaluate these programs and no others. After `seconds`, the run gets a Ctrl-C."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        place = ["--runs-dir", str(folder / "runs")]
        arguments = ["run", *self._target, *place, "--iterations", "0", "--proposers", "tuner"]
        for number, source in enumerate(seeds):
            (path := folder / f"seed_{number}.py").write_text(source, encoding="utf-8")
            arguments += ["--seed-file", str(path)]
        started, process, cut_off = time.monotonic(), self._start(*arguments), False
        try:
            log = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            log, cut_off = process.communicate(), True
        wall = time.monotonic() - started
        if process.returncode == 2:  # What it finished before the fault is still worth a table.
            print("".join(log)[-1500:], file=sys.stderr)
        shown, errors = self._start("show", *place, "--json").communicate()
        if not shown:
            raise UsageError(f"The run left nothing to show:\n{''.join(log)[-1000:]}{errors[-1000:]}")
        return Finished(json.loads(shown), wall, cut_off or process.returncode == 2)

    def _start(self, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, "-m", "evolve", *arguments],
            cwd=ROOT,
            env=os.environ | {"XDG_CACHE_HOME": str(self._folder / "cache")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
