"""What was measured of one candidate, as tables that the terminal and the report both show."""

from collections.abc import Sequence
from typing import NamedTuple

from ..evaluator.judge import stats
from ..evaluator.protocol import CaseTime, Comparison, Kernel, Result
from ..storage.records import Evaluation
from ..support.text import microseconds, time_shares

MODES = {"screen": "screening", "confirm": "confirmation", "sanitize": "compute-sanitizer", "profile": "ncu"}


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: list[list[str]]
    numeric: Sequence[int]  # The columns that align to the right.


def tables(evaluations: Sequence[Evaluation], gpu: str) -> list[Table]:
    """From a candidate's evaluations, oldest first."""
    results = [evaluation.result for evaluation in evaluations]
    timed = next((result for result in reversed(results) if result.time_us), Result("queued"))
    counters = {name: value for result in results for name, value in result.counters.items()}
    steps = [_evaluation(evaluation) for evaluation in evaluations]
    is_confirmed = any(each.mode == "confirm" and each.result is timed for each in evaluations)
    is_faster = is_confirmed and stats.confirmed_speed(timed, gpu) == "faster"
    cases = [_case(case, is_faster) for case in timed.cases]
    launches = [_launch(kernel) for kernel in dict.fromkeys(timed.kernels)]
    profiled = next((result.device_times for result in reversed(results) if result.device_times), [])
    shares = [[name, microseconds(time_us), f"{share:.0%}"] for name, time_us, share in time_shares(profiled)]
    resources = ("registers", "spilled bytes", "shared bytes", "threads", "occupancy limit")
    found = [
        Table("Evaluations", ("step", "status", "time", "samples", "checks", "finding"), steps, (2, 3, 4)),
        Table("Sizes", ("case", "time", "baseline", "speed-up", "GB/s"), cases, (1, 2, 3, 4)),
        Table("GPU time of one call", ("kernel", "time", "share"), shares, (1, 2)),
        Table("Launches", ("kernel", *resources), launches, (1, 2, 3, 4, 5)),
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


def _case(case: CaseTime, is_faster: bool) -> list[str]:
    speedup = (
        f"{case.baseline_us / case.time_us:.3f}x" if is_faster and case.baseline_us and case.time_us else "-"
    )
    rate = gigabytes_per_second(case.bytes_moved, case.time_us)
    times = microseconds(case.time_us), microseconds(case.baseline_us)
    return [case.case, *times, speedup, f"{rate:,.1f}" if rate else "-"]


def _launch(kernel: Kernel) -> list[str]:
    resources = kernel.registers, kernel.spill_bytes, kernel.shared_bytes, kernel.threads
    return [kernel.name[:60], *map(str, resources), f"{kernel.occupancy:.0%}"]
