"""`check`: one file's verdict and time, with no run."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from ..evaluator.protocol import Brief, Comparison, Job, Machine, Result
from ..support.files import user_path
from ..support.text import against_baseline, floor_gap, machine_warnings, microseconds, other_baselines
from . import layout, options, terminal
from .options import TARGET, TIMEOUT, AsJson

File = Annotated[
    Path,
    Argument(
        metavar="FILE",
        parser=user_path,
        help="A Python file with the task's entry point, or a solution file.",
    ),
]
Against = Annotated[
    Path | None,
    Option(metavar="OTHER", parser=user_path, help="Also time this file, and say which is faster."),
]
FailIf = Annotated[
    Literal["slower"] | None,
    Option(metavar="slower", help="Exit 1 if it is slower than --against, or else than the baseline."),
]


@options.taking(TARGET, TIMEOUT)
def check(
    file: File,
    against: Against = None,
    fail_if: FailIf = None,
    as_json: AsJson = False,
    **given: Any,
) -> None:
    """Check one kernel, and time it against the baseline.

    Example: evolve check mine.py --task vectorsum --against submission.py
    """
    from ..evaluator import formats
    from ..executors.local import Local
    from ..search.creation import find_card, find_task, read_program
    from ..settings import Settings

    settings = Settings().with_(options.gather(given))
    task = find_task(settings)
    job = Job(
        read_program(file, "file", task),
        "compare",
        rival=read_program(against, "file", task) if against else None,
        timeout=settings.timeout,
        allow_input_writes=settings.allow_input_writes,
        submission_rules=settings.submission_rules,
        with_compiled=settings.compile is not False,
    )
    card = find_card(settings.gpu)
    formats.require(task)
    formats.get(task.format).try_out(task, card.short_name)
    with Local(task, card) as executor:
        for warning in machine_warnings(executor.machine):
            terminal.remark(warning)
        result = executor.submit(job).result()
    if as_json:
        left_out = ("assembly", "counters", "inductor", "machine")
        fields = {key: value for key, value in asdict(result).items() if key not in left_out}
        terminal.say_json(fields | {"speedup": result.speedup, "gpu": executor.machine.gpu})
    else:
        terminal.say(_verdict(result, executor.machine, executor.brief))
        if result.comparison:
            terminal.say(_comparison(result.comparison, str(file), str(against)))
    verdict = result.comparison.verdict if result.comparison else result.verdict
    failed = result.status != "ok" or verdict == "rival_failed" or (fail_if and verdict == fail_if)
    raise Exit(2 if result.status == "infra_error" else 1 if failed else 0)


def _verdict(result: Result, machine: Machine, brief: Brief) -> str:
    lines = [f"{result.status}: {result.reason}" if result.reason else result.status]
    if result.time_us:
        lines.append(
            f"{microseconds(result.time_us, result.error_us)} on the {machine.name}, "
            f"{against_baseline(result, brief.baseline_name)} ({microseconds(result.baseline_us)}), "
            f"from {result.samples} samples"
        )
        lines += other_baselines(result, brief.baseline_name)
        if machine.floor_us:
            lines.append(
                f"{floor_gap(result.time_us, machine.floor_us)}, which is {microseconds(machine.floor_us)}"
            )
    lines += layout.case_times(result)
    for kernel in dict.fromkeys(result.kernels):  # An autotuner launches each many times.
        lines.append(
            f"  {kernel.name[:50]}: {kernel.registers} registers, {kernel.spill_bytes} bytes spilled, "
            f"occupancy up to {kernel.occupancy:.0%}"
        )
    return "\n".join([*lines, *(f"Warning: {warning}." for warning in result.warnings)])


def _comparison(comparison: Comparison, ours: str, theirs: str) -> str:
    if comparison.verdict == "rival_failed":
        return f"No comparison: {theirs} is {comparison.rival_status}: {comparison.rival_reason}"
    figures = (
        f"{theirs} takes {microseconds(comparison.rival_us)}; the gain over it is {comparison.gain:+.2%}"
    )
    verdicts = {
        "faster": f"{ours} is faster",
        "slower": f"{theirs} is faster",
        "too_close": "Too close to call",
    }
    return f"{verdicts[comparison.verdict]}: {figures} ± {comparison.error:.2%}."
