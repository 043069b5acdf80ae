"""Judges exports with the evaluators of SOL-ExecBench and FlashInfer-Bench, beside their rivals.

A PROBLEM is a SOL-ExecBench folder, or a definition in a FlashInfer-Bench trace set. Add `=FILE` to name its
export. The rivals are the reference, `torch.compile` of it, and each solution that comes with the problem.
Each is checked and timed by its project's own code, whose packages must be installed. The settings are the
projects' defaults, except that FlashInfer-Bench takes one trial of five samples for the reference and for
`torch.compile`, since its references are loops in Python. The clocks are left alone.
All solutions start at once, each in its own process, and take turns on the GPU to be timed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from evolve.evaluator import device
from evolve.evaluator.formats.sol_execbench.workloads import FLASHINFER, SOL
from evolve.evaluator.protocol import Json, UsageError

from ..helpers import cli, definition_evaluators
from ..helpers.definition_evaluators import Job
from ..helpers.programs import ROOT

REFERENCE, COMPILED = "Reference", "torch.compile"
COMPILE = """

import torch

torch._dynamo.config.recompile_limit = 512
_compiled = torch.compile(run, dynamic=False)


def run(*inputs):
    return _compiled(*inputs)
"""


@dataclass(frozen=True)
class Problem:
    project: str
    root: Path
    definition: Json
    workloads: int
    export: Path | None

    def solutions(self) -> Iterator[tuple[str, Json]]:
        if self.export:
            yield "Export", read(self.export)
        yield REFERENCE, self._solution("reference", self.definition["reference"])
        yield COMPILED, self._solution("compiled", self.definition["reference"] + COMPILE)
        for path in sorted(
            self.root.glob("solution*.json" if self.project == SOL else "solutions/**/*.json")
        ):
            if (solution := read(path)).get("definition") == self.definition["name"]:
                yield solution["name"], solution

    def _solution(self, name: str, source: str) -> Json:
        language = {"languages": ["pytorch"]} if self.project == SOL else {"language": "python"}
        call = {"entry_point": "kernel.py::run", "destination_passing_style": False}
        return {
            "name": name,
            "definition": self.definition["name"],
            "author": "evolve",
            "spec": language | call | {"target_hardware": ["LOCAL"]},
            "sources": [{"path": "kernel.py", "content": source}],
        }


@dataclass(frozen=True)
class Outcome:
    evaluations: list[Json]
    remark: str

    @property
    def times_us(self) -> list[float]:
        """Those of the workloads that passed."""
        passed = (each for each in self.evaluations if each["status"] == "PASSED")
        return [1e3 * each["performance"]["latency_ms"] for each in passed]


def read(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None


def find(argument: str) -> Problem:
    name, _, exported = argument.partition("=")
    path, export = Path(name).absolute(), Path(exported) if exported else None
    if (path / "workload.jsonl").is_file():
        count = len(json_lines(path / "workload.jsonl"))
        return Problem(SOL, path, read(path / "definition.json"), count, export)
    root = next((each.parent for each in path.parents if each.name == "definitions"), None)
    if root is None:
        raise UsageError(f"{name} is neither a folder with workload.jsonl nor a definition in a trace set.")
    definition = read(path)
    traces = [trace for file in root.glob("workloads/**/*.jsonl") for trace in json_lines(file)]
    if not (count := sum(trace["definition"] == definition["name"] for trace in traces)):
        raise UsageError(f"{root / 'workloads'} has no workload for {definition['name']}.")
    return Problem(FLASHINFER, root, definition, count, export)


def json_lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text().splitlines() if line.strip().startswith("{")]


def last_line(text: str) -> str:
    """The last line that names an error, or else the last of all."""
    lines = text.strip().splitlines() or [""]
    return next((line for line in reversed(lines) if "Error: " in line), lines[-1])[:200]


class Judge:
    def __init__(self, options: argparse.Namespace, gpu: device.Card, scratch: Path) -> None:
        self._options, self._gpu, self._scratch = options, gpu, scratch
        self._sources = {
            SOL: options.sol_execbench and options.sol_execbench / "src",
            FLASHINFER: options.flashinfer_bench,
        }

    def require(self, project: str) -> None:
        option = f"--{project.lower()}"
        source, package = self._sources[project], project.lower().replace("-", "_")
        if not source or not (source / package).is_dir():
            raise UsageError(f"Give {option} a checkout of {project}.")

    def judge(self, problem: Problem, label: str, solution: Json) -> Outcome:
        options, folder = self._options, Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "given.json").write_text(json.dumps(solution))
        job = Job(
            problem.project,
            str(problem.root),
            problem.definition["name"],
            str(folder / "given.json"),
            self._gpu.key,
            options.step_timeout,
            options.cuda_events,
            options.first,
            slow=label in (REFERENCE, COMPILED),
            compiles=label == COMPILED,
        )
        traces, log = folder / "traces.jsonl", folder / "log.txt"
        ending = self._run(job, folder, traces, log)
        lines, said = json_lines(traces), log.read_text(errors="replace")
        evaluations = [line["evaluation"] for line in lines if "evaluation" in line]
        remarks = [line["remark"] for line in lines if "remark" in line]
        if failed := next((each for each in evaluations if each["status"] != "PASSED"), None):
            cause = last_line(failed["log"] or said) if failed["status"].endswith("ERROR") else ""
            remarks.append(f"{failed['status']} {cause or failed['correctness'] or ''}")
        if options.logs:
            for file in (traces, log):
                cli.write(
                    options.logs / job.definition / f"{label}.{file.name}", file.read_text(errors="replace")
                )
        return Outcome(evaluations, " ".join([*remarks, ending]).strip())

    def _run(self, job: Job, folder: Path, traces: Path, log: Path) -> str:
        """Returns what went wrong with the process, if anything did."""
        inherited = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))
        paths = ROOT, self._sources[job.project], *map(Path, inherited)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path.absolute()) for path in paths),
            "CUDA_VISIBLE_DEVICES": self._gpu.uuid,
            "FIB_CACHE_PATH": str(folder),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # A pool of compilers takes longer to start than it saves.
        }
        if job.project == SOL:
            environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # As its own command sets it.
        program = f"from {definition_evaluators.__name__} import work; work()"
        command = [sys.executable, "-c", program, json.dumps(asdict(job))]
        with traces.open("w") as out, log.open("w") as err, contextlib.suppress(subprocess.TimeoutExpired):
            code = subprocess.run(
                command, cwd=folder, env=environment, stdout=out, stderr=err, timeout=self._options.timeout
            ).returncode
            if code == -signal.SIGALRM:
                return f"One step took over {job.seconds} s."
            return f"It ended with {code}: {last_line(log.read_text(errors='replace'))}" if code else ""
        return f"It took over {self._options.timeout} s."


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("problems", nargs="+", metavar="PROBLEM[=FILE]")
    parser.add_argument("--sol-execbench", type=Path, metavar="CHECKOUT")
    parser.add_argument("--flashinfer-bench", type=Path, metavar="CHECKOUT")
    parser.add_argument("--only", nargs="+", metavar="ROW", help="such as Export, in place of all rows")
    parser.add_argument("--first", type=cli.count, metavar="N", help="take only the first N workloads")
    parser.add_argument("--cuda-events", action="store_true", help="use the projects' timers without CUPTI")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep each row's traces and log here")
    parser.add_argument("--timeout", type=cli.count, default=900, help="seconds for a row, with its waits")
    parser.add_argument(
        "--step-timeout", type=cli.count, default=180, help="seconds for one compilation, check or timing"
    )
    options = parser.parse_args()
    problems = [find(each) for each in options.problems]
    rows = [[row for row in each.solutions() if row[0] in (options.only or row[:1])] for each in problems]
    if not any(rows):
        raise UsageError("No row has such a name. Give --only Export, Reference or torch.compile.")
    if (gpu := device.find("auto")) == device.CPU:
        raise UsageError("Both evaluators time on a GPU. Run this on a machine with one.")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(sum(map(len, rows))) as pool:
        judge, tables = Judge(options, gpu, Path(scratch)), cli.Tables(gpu.name, options.json)
        for problem in problems:
            judge.require(problem.project)
        jobs = [
            [(label, pool.submit(judge.judge, problem, label, solution)) for label, solution in solutions]
            for problem, solutions in zip(problems, rows, strict=True)
        ]
        timer = "CUDA events" if options.cuda_events else "CUPTI"
        for problem, started in zip(problems, jobs, strict=True):
            title = f"{problem.definition['name']}, under {problem.project} with {timer}"
            tables.table(title, "Solution", "Passed", "Geometric mean, µs", "Each, µs", "Remark")
            count = min(problem.workloads, options.first or problem.workloads)
            for label, job in started:
                times = (outcome := job.result()).times_us
                mean = geometric_mean(times) if len(times) == count else None
                each = ", ".join(map(cli.cell, times))
                tables.row(label, f"{len(times)} of {count}", mean, each, outcome.remark, times_us=times)


if __name__ == "__main__":
    cli.run(main)
