"""Turns what a dead or failed worker left behind into a reason that a person or a model can act on."""

import re
import signal
from collections.abc import Sequence

from ..protocol import Fault, Json, Result
from ..sandbox import imports
from ..task import Case, label

MAX_CHARACTERS = 1500
CASES_NAMED = 4
NOISE = re.compile(
    r"CUDA kernel errors might be|For debugging consider|Compile with `TORCH_USE|Search for `cuda"
    r"|^\[\d+/\d+\]|^FAILED:|^ninja:|^\S*(nvcc|c\+\+) .* -o "
)
ERROR_LINE = re.compile(r"\berror\b", re.IGNORECASE)
GPU_OUT_OF_MEMORY = re.compile(r"CUDA.{0,200}out.of.memory|CU\w{1,40}_ALLOC_FAILED", re.IGNORECASE)


def shorten(text: str) -> str:
    """Drop advice that does not apply, start a long text at its first error, and explain a failed import."""
    text = re.sub(r"(?<![\w./-])/[\w./-]*/(?=submission\.py|cuda\.cu|main\.cpp)", "", text)
    lines = [line[:300] for line in text.splitlines() if not NOISE.search(line)]
    if sum(map(len, lines)) > MAX_CHARACTERS:
        first = next((i for i, line in enumerate(lines) if i and ERROR_LINE.search(line)), 1)
        lines = lines[:1] + lines[first:]
    short = "\n".join(lines).strip()[:MAX_CHARACTERS]
    return f"{short}\n{imports.explain(module)}" if (module := imports.missing(short)) else short


def passed_before(cases: Sequence[Case]) -> str:
    """Which cases a wrong program got right tells as much as the one that it failed."""
    more = f"; and {len(cases) - CASES_NAMED} more" * (len(cases) > CASES_NAMED)
    return f"\nIt was right at: {'; '.join(map(label, cases[:CASES_NAMED]))}{more}."


def with_compiler_output(reason: str, output: str) -> str:
    """A build that prints its errors raises only that it failed."""
    lines = [line for line in output.splitlines() if not NOISE.search(line)]
    first = next((i for i, line in enumerate(lines) if ERROR_LINE.search(line)), None)
    return (
        reason if first is None or lines[first] in reason else "\n".join([reason, *lines[first : first + 12]])
    )


def from_exit_report(report: Json) -> Fault:
    if not report:
        return Fault("infra_error", "the sandbox ended without a report")
    if report["limit"]:
        return Fault("crashed", report["limit"])
    status = report["status"]
    if status is None:
        how = "closed its connection to the judge"
    elif status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    else:
        how = f"exited with status {status}"
    return Fault("crashed", f"the process {how}\n{report['output'][-600:]}")


def judge_failure(error: Exception) -> Result:
    return Result("infra_error", f"the judge failed: {type(error).__name__}: {error}"[:500])


def ran_out_of_gpu_memory(result: Result) -> bool:
    rival_reason = result.comparison and result.comparison.rival_reason
    return bool(GPU_OUT_OF_MEMORY.search(f"{result.reason}\n{rival_reason}"))


def architecture_hint(source: str, architecture: str | None) -> str:
    """Code for another GPU often fails in silence, or with an error that does not say so."""
    named = sorted({f"sm_{number}" for number in re.findall(r"\b(?:sm|compute)_(\d{1,4})", source)})
    if not named or not architecture or not architecture.startswith("sm_") or architecture in named:
        return ""
    listed = ", ".join(named[:8])
    return f"\nThe program names {listed}, and this GPU is {architecture}: build for {architecture}."
