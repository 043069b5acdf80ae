"""Runs submissions under GPU MODE's own `eval.py`, unchanged, from a reference-kernels checkout.

Each run has a flat folder and processes of its own, as on the server, and takes the ranked case only. Nearly
all of a run is start-up, so many start side by side. Each is then held (see `gate.py`) until all are ready
and every build and test has ended, and they go on one at a time, on a quiet card and a quiet CPU. A host's
hiccup moves the harness's mean, so a figure is the median of several runs' means, with their range.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib.util
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import psutil
import yaml

from evolve import program
from evolve.evaluator import device
from evolve.evaluator.protocol import UsageError

from . import sheet

PROBLEM = "pmpp_v2/vectorsum_py"
BUILD_SECONDS, START_SECONDS, RUN_SECONDS = 400, 180, 60
MOST_AT_ONCE, RUN_BYTES = 36, 2 << 30
SLOW_BUILD = re.compile(r"load_inline|nvcc")


@dataclass(frozen=True)
class Outcome:
    """One run. The times are in µs."""

    failure: str | None = None
    mean: float | None = None
    std: float | None = None
    err: float | None = None
    runs: int | None = None

    @classmethod
    def parse(cls, result: str, log: str) -> Outcome:
        fields = dict(re.findall(r"^([\w.-]+): (.*)$", result, re.MULTILINE))
        if fields.get("check") != "pass":
            errors = [value for key, value in fields.items() if key.endswith(".error")]
            raised = re.findall(r"^[\w.]*(?:Error|Exception)\b.*", log, re.MULTILINE)
            return cls((errors or raised[::-1] or ["it hung, or ended with no verdict"])[0][:300])
        if "benchmark.0.mean" not in fields:
            return cls()
        mean, std, err = (float(fields[f"benchmark.0.{name}"]) / 1e3 for name in ("mean", "std", "err"))
        return cls(None, mean, std, err, int(fields["benchmark.0.runs"]))


@dataclass(frozen=True)
class Score:
    """One program's runs in leaderboard mode, and in test mode if that was asked for."""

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

    def take_turn(self) -> Outcome:
        if self._line:
            with contextlib.suppress(OSError):
                self._line.settimeout(RUN_SECONDS)
                self._line.send(b"!")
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


class Harness(contextlib.ExitStack):
    def __init__(self, checkout: Path, card: device.Card, cache: Path | None = None) -> None:
        super().__init__()
        found = [path for path in (checkout / "problems", checkout) if (path / PROBLEM / "task.yml").exists()]
        if not found:
            raise UsageError(f"{checkout} holds no {PROBLEM}. Give a checkout of gpu-mode/reference-kernels.")
        self._problem, self._card = found[0] / PROBLEM, card
        self._task = yaml.safe_load((self._problem / "task.yml").read_text())
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._cache = (cache or self._scratch).resolve()

    def scores(self, sources: Sequence[str], repeats: int, tested: Sequence[str] = ()) -> Iterator[Score]:
        """In order, each as soon as it is known."""
        at_once = min(MOST_AT_ONCE, psutil.virtual_memory().available // RUN_BYTES)
        step = max(1, at_once // repeats)
        for first in range(0, len(sources), step):
            wave = sources[first : first + step]
            held = [
                [self._start(source, "leaderboard", gated=True) for _ in range(repeats)] for source in wave
            ]
            tests = {source: self._start(source, "test") for source in wave if source in tested}
            unbuilt = self.build([s for s in wave if SLOW_BUILD.search(s) or "import triton" in s])
            outcomes = {source: run.finish(START_SECONDS) for source, run in tests.items()}
            deadline = time.monotonic() + START_SECONDS
            for runs in held:
                for run in runs:
                    run.reach_gate(deadline)
            for source, runs in zip(wave, held, strict=True):
                ranked = [unbuilt[source]] * repeats if source in unbuilt else [r.take_turn() for r in runs]
                yield Score(ranked, outcomes.get(source))

    def plain(self, source: str) -> tuple[Outcome, float]:
        """One run in leaderboard mode, alone and never held, with its wall time."""
        started = time.monotonic()
        return self._start(source, "leaderboard").finish(BUILD_SECONDS), time.monotonic() - started

    def build(self, sources: Sequence[str]) -> dict[str, Outcome]:
        """Import the programs side by side, which fills their caches. Returns those that fail."""
        pool = ThreadPoolExecutor(len(sources) or 1)
        outcomes = pool.map(self._build, sources)
        pool.shutdown(wait=False)  # After Ctrl-C, the builds end when the harness is closed.
        return {source: failed for source, failed in zip(sources, outcomes, strict=True) if failed}

    def _build(self, source: str) -> Outcome | None:
        folder = self._extensions(source)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "building").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for stale in folder.glob("*/lock"):  # Left by a killed build. torch would wait for ever.
                stale.unlink()
            run = Run(self._lay_out(source), ["-c", "import submission"], self._environment(source))
            self.callback(run.close)
            outcome = run.finish(BUILD_SECONDS)
        return None if run.succeeded else outcome

    def _start(self, source: str, mode: str, gated: bool = False) -> Run:
        folder, environment = self._lay_out(source), self._environment(source)
        cases = self._task["tests"] if mode == "test" else self._task["benchmarks"][-1:]
        lines = ["; ".join(f"{key}: {value}" for key, value in case.items()) for case in cases]
        (folder / "cases.txt").write_text("\n".join(lines))
        if gated:
            shutil.copy(Path(__file__).with_name("gate.py"), folder / "sitecustomize.py")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
            environment["GATE_CASE"] = json.dumps(self._task["tests"][0])
            environment["GATE_TRITON"] = "1" * ("import triton" in source)
        run = Run(folder, ["eval.py", mode, "cases.txt"], environment)
        self.callback(run.close)
        return run

    def _lay_out(self, source: str) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for file in self._task["files"]:
            if file["source"] == "@SUBMISSION@":
                (folder / file["name"]).write_text(source, encoding="utf-8")
            else:
                shutil.copyfile(self._problem / file["source"], folder / file["name"])
        return folder

    def _extensions(self, source: str) -> Path:
        return self._cache / "extensions" / program.digest(self._card.name + source)

    def _environment(self, source: str) -> dict[str, str]:
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": "" if self._card == device.CPU else self._card.uuid,
            "TORCH_EXTENSIONS_DIR": str(self._extensions(source)),
            "TRITON_CACHE_DIR": str(self._cache / "triton"),
        }
        torch = importlib.util.find_spec("torch")
        if torch and torch.cached and not Path(torch.cached).exists():  # Each import would compile it again.
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
            environment["PYTHONPYCACHEPREFIX"] = str(self._cache / "bytecode")
        return environment


def options(doc: str | None) -> argparse.ArgumentParser:
    parser = sheet.options(doc)
    parser.add_argument("--reference-kernels", type=Path, required=True, metavar="PATH", help="a checkout")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--repeats", type=sheet.count, default=3, help="harness runs for each program")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep builds here")
    return parser


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    given = parser.parse_args()
    card, sources = device.find(given.gpu), [program.read(path, "submission") for path in given.files]
    with Harness(given.reference_kernels, card, given.cache) as harness:
        table = sheet.Sheet(card.name, given.json)
        table.table("The official harness", "Program", "µs", "Range", "Check")
        for path, score in zip(given.files, harness.scores(sources, given.repeats, sources), strict=True):
            table.row(str(path), score.us, score.range, score.check, **asdict(score))


if __name__ == "__main__":
    sheet.run(main)
