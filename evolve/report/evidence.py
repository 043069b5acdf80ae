"""What was measured of one candidate, as tables that the terminal and the report both show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..evaluator.protocol import Comparison, Result
from ..storage.records import Evaluation
from ..support.text import microseconds

MODES = {"screen": "screening", "confirm": "confirmation", "sanitize": "compute-sanitizer", "profile": "ncu"}


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: list[list[str]]
    numeric: Sequence[int]  # The columns that align to the right.


def tables(evaluations: Sequence[Evaluation]) -> list[Table]:
    """From a candidate's evaluations, oldest first."""
    results = [evaluation.result for evaluation in evaluations]
    timed = next((result for result in reversed(results) if result.time_us), Result("queued"))
    counters = {name: value for result in results for name, value in result.counters.items()}
    found = [
        Table(
            "Evaluations",
            ("step", "status", "time", "samples", "checks", "finding"),
            [_evaluation(evaluation) for evaluation in evaluations],
            (2, 3, 4),
        ),
        Table("Sizes", ("case", "time", "baseline", "speed-up", "GB/s"), _cases(timed), (1, 2, 3, 4)),
        Table(
            "Launches",
            ("kernel", "registers", "spilled bytes", "shared bytes", "threads", "occupancy limit"),
            _kernels(timed),
            (1, 2, 3, 4, 5),
        ),
        Table("Counters", ("counter", "value"), [list(counter) for counter in counters.items()], (1,)),
    ]
    return [table for table in found if table.rows]


def gigabytes_per_second(bytes_moved: int | None, time_us: float | None) -> float | None:
    return bytes_moved / time_us / 1000 if bytes_moved and time_us else None


def _evaluation(evaluation: Evaluation) -> list[str]:
    result = evaluation.result
    findings = [_comparison(result.comparison, evaluation.rival)] if result.comparison else []
    findings += ["became the best"] * evaluation.promoted + result.warnings
    if evaluation.mode == "sanitize" and result.status == "ok" and not result.warnings:
        findings.append("no memory error")
    if result.host_us:
        findings.append(f"launching takes {result.host_us:,.0f} µs of CPU time")
    return [
        MODES.get(evaluation.mode, evaluation.mode),
        result.status,
        microseconds(result.time_us, result.error_us),
        str(result.samples or "-"),
        str(result.checks or "-"),
        "; ".join(findings),
    ]


def _comparison(comparison: Comparison, rival: str | None) -> str:
    if comparison.verdict == "rival_failed":
        return f"its rival {rival} was {comparison.rival_status}"
    verdict = {"faster": "faster than", "slower": "slower than", "too_close": "too close to call against"}
    return f"{verdict[comparison.verdict]} {rival} ({-comparison.gain:+.2%} ± {comparison.error:.2%} in time)"


def _cases(result: Result) -> list[list[str]]:
    return [
        [
            case.case,
            microseconds(case.time_us),
            microseconds(case.baseline_us),
            f"{case.baseline_us / case.time_us:.3f}x" if case.baseline_us and case.time_us else "-",
            f"{rate:,.1f}" if (rate := gigabytes_per_second(case.bytes_moved, case.time_us)) else "-",
        ]
        for case in result.cases
    ]


def _kernels(result: Result) -> list[list[str]]:
    return [
        [
            kernel.name[:60],
            *map(str, (kernel.registers, kernel.spill_bytes, kernel.shared_bytes, kernel.threads)),
            f"{kernel.occupancy:.0%}",
        ]
        for kernel in dict.fromkeys(result.kernels)
    ]
