"""Runs submissions under GPU MODE's own `eval.py`, unchanged, from a reference-kernels checkout.

Each run has its own folder and processes, as on the leaderboard's server, and times only the ranked cases.
Nearly all of a run is start-up, so many start at once. Each then waits (see `harness_gate.py`) until all are
ready and every build and test has ended, and they are timed one at a time on an otherwise idle machine. One
stall of the CPU can move the harness's mean, so a figure is the median of several runs' means.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import importlib.util
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import psutil
import yaml

from evolve.evaluator import device
from evolve.evaluator.protocol import Json, UsageError
from evolve.export.launcher import inline
from evolve.programs import program

from . import cli
from .harness_runs import Outcome, Run, Score

PROBLEM = "pmpp_v2/vectorsum_py"
BUILD_SECONDS, START_SECONDS = 400, 180
MOST_AT_ONCE, RUN_BYTES = 40, 2 << 30
SLOW_BUILD = re.compile(r"load_inline|nvcc")
NO_CHECK = '\n\ndef check_implementation(data, output):\n    return True, ""\n'
METHOD = (
    "Each eval.py is unchanged. Its runs start side by side, check the reference once on the first test, and "
    "wait to import the submission until they have the GPU alone."
)


@dataclass(frozen=True)
class Entry:
    """One run to make."""

    source: str
    problem: str = PROBLEM
    mode: Literal["test", "benchmark", "leaderboard"] = "leaderboard"
    every_case: bool = False  # Time the benchmarks that do not rank, too.
    checked: bool = True  # False for a point of comparison, such as a plain copy, that gives no answer.


class Harness(contextlib.ExitStack):
    def __init__(self, checkout: Path, card: device.Card, cache: Path | None = None) -> None:
        super().__init__()
        self._problems, self._card = problems_in(checkout), card
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._cache = (cache or self._scratch).resolve()
        self._built: set[str] = set()

    def folder(self, problem: str) -> Path:
        """`problem` is a path within the checkout's problems, or an absolute one."""
        if not (self._problems / problem / "task.yml").is_file():
            raise UsageError(f"{self._problems / problem} has no task.yml. Name a problem like {PROBLEM}.")
        return self._problems / problem

    def task(self, problem: str) -> Json:
        return dict(yaml.safe_load((self.folder(problem) / "task.yml").read_text(encoding="utf-8")))

    def scores(
        self, sources: Sequence[str], repeats: int, tested: Sequence[str] = (), problem: str = PROBLEM
    ) -> Iterator[Score]:
        """In order, each as soon as it is known."""
        entries = []
        for source in sources:
            entries += [Entry(source, problem)] * repeats + [Entry(source, problem, "test")] * (
                source in tested
            )
        outcomes = self.outcomes(entries)
        for source in sources:
            ranked = [next(outcomes) for _ in range(repeats)]
            yield Score(ranked, next(outcomes) if source in tested else None)

    def outcomes(self, entries: Sequence[Entry]) -> Iterator[Outcome]:
        """In order, each as soon as it is known."""
        at_once = max(1, min(MOST_AT_ONCE, psutil.virtual_memory().available // RUN_BYTES))
        for first in range(0, len(entries), at_once):
            yield from self._wave(entries[first : first + at_once])

    def _wave(self, entries: Sequence[Entry]) -> Iterator[Outcome]:
        held = [(entry, self._start(entry, gated=True)) for entry in entries]
        slow = {e.source: e for e in entries if SLOW_BUILD.search(e.source) or "import triton" in e.source}
        unbuilt = self.build(list(slow.values()))
        deadline = time.monotonic() + START_SECONDS
        for entry, run in held:
            run.reach_gate(deadline)
            if entry.source in unbuilt:
                run.close()
            elif entry.mode == "test":
                run.release()
        tests = {run: run.verdict() for entry, run in held if entry.mode == "test"}
        for entry, run in held:
            run.release()
            yield unbuilt.get(entry.source) or tests.get(run) or run.verdict()

    def plain(self, source: str) -> tuple[Outcome, float]:
        """One run in leaderboard mode, alone and never held, with its wall time."""
        started = time.monotonic()
        return self._start(Entry(source)).finish(BUILD_SECONDS), time.monotonic() - started

    def build(self, entries: Sequence[Entry]) -> dict[str, Outcome]:
        """Import the programs side by side, which fills their caches. Returns those that fail."""
        pool = ThreadPoolExecutor(len(entries) or 1)
        outcomes = pool.map(self._build, entries)
        pool.shutdown(wait=False)  # After Ctrl-C, the builds end when the harness is closed.
        return {entry.source: failed for entry, failed in zip(entries, outcomes, strict=True) if failed}

    def _build(self, entry: Entry) -> Outcome | None:
        if entry.source in self._built:
            return None
        folder = self._extensions(entry.source)
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "building").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for stale in folder.glob("*/lock"):  # Left by a killed build. torch would wait for ever.
                stale.unlink()
            run = Run(self._lay_out(entry), ["-c", "import submission"], self._environment(entry.source))
            self.callback(run.close)
            outcome = run.finish(BUILD_SECONDS)
        if not run.succeeded:
            return outcome
        self._built.add(entry.source)
        return None

    def _start(self, entry: Entry, gated: bool = False) -> Run:
        task = self.task(entry.problem)
        folder, environment = self._lay_out(entry), self._environment(entry.source)
        cases = task["tests" if entry.mode == "test" else "benchmarks"]
        if entry.mode != "test" and not entry.every_case and task.get("ranking_by", "last") == "last":
            cases = cases[-1:]
        lines = ["; ".join(f"{key}: {value}" for key, value in case.items()) for case in cases]
        (folder / "cases.txt").write_text("\n".join(lines))
        if gated:
            shutil.copy(Path(__file__).with_name("harness_gate.py"), folder / "sitecustomize.py")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
            environment["GATE_CASE"] = json.dumps(task["tests"][0])
            environment["GATE_TRITON"] = "1" * ("import triton" in entry.source)
        run = Run(folder, ["eval.py", entry.mode, "cases.txt"], environment)
        self.callback(run.close)
        return run

    def _lay_out(self, entry: Entry) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for file in self.task(entry.problem)["files"]:
            if file["source"] == "@SUBMISSION@":
                (folder / file["name"]).write_text(
                    inline(entry.source, current_stream=False), encoding="utf-8"
                )
            else:
                shutil.copyfile(self.folder(entry.problem) / file["source"], folder / file["name"])
        if not entry.checked:
            with (folder / "reference.py").open("a") as reference:
                reference.write(NO_CHECK)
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


def problems_in(checkout: Path) -> Path:
    folder = checkout / "problems" if (checkout / "problems").is_dir() else checkout
    if not any(folder.glob("*/*/task.yml")):
        raise UsageError(f"{checkout} holds no problems. Give a checkout of gpu-mode/reference-kernels.")
    return folder.resolve()


def options(doc: str | None) -> argparse.ArgumentParser:
    parser = cli.options(doc)
    parser.add_argument("--reference-kernels", type=Path, required=True, metavar="PATH", help="a checkout")
    parser.add_argument("--gpu", default="auto")
    parser.add_argument("--repeats", type=cli.count, default=3, help="harness runs for each program")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep builds here")
    return parser


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--problem", default=PROBLEM, help="its path among the checkout's problems")
    given = parser.parse_args()
    card, sources = device.find(given.gpu), [program.read(path, "submission") for path in given.files]
    with Harness(given.reference_kernels, card, given.cache) as harness:
        table = cli.Tables(card.name, given.json)
        table.table("The official harness", "Program", "µs", "Range", "Check")
        scores = harness.scores(sources, given.repeats, sources, given.problem)
        for path, score in zip(given.files, scores, strict=True):
            table.row(str(path), score.us, score.range, score.check, **asdict(score))


if __name__ == "__main__":
    cli.run(main)
