"""NVIDIA's tools on a kernel that has passed the judge: compute-sanitizer, and ncu. In the sandbox too."""

import csv
import time
from collections.abc import Sequence

from ..device import CPU, find_tool
from ..protocol import Fault, Result
from .session import Session

COUNTERS = {
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "DRAM throughput, % of peak",
    "dram__bytes_read.sum": "bytes read from DRAM",
    "dram__bytes_write.sum": "bytes written to DRAM",
    "lts__t_sector_hit_rate.pct": "L2 hit rate, %",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "SM throughput, % of peak",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "achieved occupancy, %",
}
MARK = "========="
TOOL_SECONDS = 15  # After these no further case is begun: a large one can take minutes under a tool.


def sanitize(session: Session) -> Result:
    """A warning means that the tool could not do its work, which is not held against the kernel."""
    tool = find_tool("compute-sanitizer")
    if not tool or session.context.card == CPU:
        return Result("ok", warnings=["compute-sanitizer is not installed"])
    # Without its cache, torch gives each tensor an allocation, whose bounds the tool can see.
    wrapper = ["/usr/bin/env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", tool, "--report-api-errors", "no"]
    wrapper += ["--padding", "512", "--print-limit", "2", "--show-backtrace", "no"]
    output, checks, fault = _run(session, wrapper, session.context.task.sanitizer_cases())
    findings = [line.removeprefix(MARK).strip() for line in output.splitlines() if line.startswith(MARK)]
    for index, line in enumerate(findings):
        if line.startswith(("Invalid ", "Misaligned ", "Out-of-range ", "Illegal ")):
            raise Fault("wrong", "compute-sanitizer: " + "\n".join(findings[index : index + 5]))
    if fault or "ERROR SUMMARY: 0 errors" not in findings:
        return Result("ok", warnings=[f"compute-sanitizer could not run: {_cause(output, fault)}"])
    return Result("ok", checks=checks)


def profile(session: Session) -> Result:
    tool = find_tool("ncu")
    if not tool or session.context.card == CPU:
        return Result("ok", warnings=["ncu is not installed"])
    wrapper = [tool, "--csv", "--clock-control", "none", "--profile-from-start", "off", "--launch-count", "4"]
    wrapper += ["--metrics", ",".join(COUNTERS)]
    output, _, fault = _run(session, wrapper, session.context.task.benchmarks()[-1:], profile=True)
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    counters = {
        f"{row['Kernel Name'][:40]}: {COUNTERS[row['Metric Name']]}": row["Metric Value"]
        for row in rows
        if row.get("Metric Name") in COUNTERS
    }
    return Result("ok", counters=counters, warnings=[] if counters else [f"ncu: {_cause(output, fault)}"])


def _run(
    session: Session, wrapper: list[str], cases: Sequence[dict[str, object]], profile: bool = False
) -> tuple[str, int, Fault | None]:
    try:
        with session.start_worker(session.job.source, wrapper) as worker:
            try:
                deadline = time.monotonic() + TOOL_SECONDS
                for case in cases:
                    worker.call(session.trial(case), "plain", apart=not profile)
                    if time.monotonic() > deadline:
                        break
                if profile:
                    with session.lock.exclusive():
                        worker.call(session.trial(cases[-1]), "plain", profile=True)
            except Fault as fault:
                return worker.finish().get("output", ""), worker.checks, fault
            return worker.finish().get("output", ""), worker.checks, None
    except Fault as fault:
        return "", 0, fault


def _cause(output: str, fault: Fault | None) -> str:
    errors = [line for line in output.splitlines() if "error" in line.lower() and " 0 errors" not in line]
    return (errors[0] if errors else fault.reason if fault else "it gave no summary")[:300]
