"""Words for people: text that is safe to show, and the phrases that several commands share."""

import logging
import re

from ..evaluator.judge import stats
from ..evaluator.protocol import Brief, Machine, Result

# Control codes other than tab and newline, bidirectional overrides, and a file name's undecodable bytes.
CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Later lines are indented, so that a candidate's text cannot pass for an entry."""
        return plain(super().format(record)).replace("\n", "\n    ")


def microseconds(time_us: float | None, error_us: float | None = None) -> str:
    if time_us is None:
        return "-"
    digits = 2 if time_us < 1000 or 0 < (error_us or 0) < 1 else 0  # Never "± 0".
    return f"{time_us:,.{digits}f}" + (f" ± {error_us:,.{digits}f}" if error_us is not None else "") + " µs"


def machine_line(machine: Machine, brief: Brief) -> str:
    floor = f", and the floor is {microseconds(machine.floor_us)}" if machine.floor_us else ""
    baseline = f"{brief.baseline_name} takes {microseconds(machine.baseline_us)}"
    return f"{brief.name} ({brief.ranked}) on the {machine.name}: {baseline}{floor}."


def best_line(id: str, result: Result, baseline_name: str, floor_us: float | None, where: str = "") -> str:
    baseline = f"{result.speedup:.3f}x {baseline_name} ({microseconds(result.baseline_us)})"
    line = f"{id} at {microseconds(result.time_us, result.error_us)}{where}, {baseline}"
    return f"{line}, {floor_gap(result.time_us, floor_us)}" if floor_us and result.time_us else line


def floor_gap(time_us: float, floor_us: float) -> str:
    """The floor is an estimate, which a good kernel can pass."""
    gap = time_us / floor_us - 1
    return f"{abs(gap):.1%} {'below' if gap < 0 else 'above'} the floor"


def no_gain(result: Result, baseline_name: str, gpu: str) -> str | None:
    """Uses the same margin as promotion, and assumes that the baseline is as noisy as the kernel."""
    if not (result.score and result.time_us):
        return None
    noise = (stats.CPU if gpu == "cpu" else stats.GPU).margin + 2 * (result.error_us or 0) / result.time_us
    if result.score < 1 - noise:
        return None
    cause = "the best is slower" if result.score > 1 + noise else "the difference is within the noise"
    return f"There is no gain over {baseline_name}: {cause}."


def machine_warnings(machine: Machine) -> list[str]:
    lacks = [f"The sandbox is weaker here: {missing}" for missing in machine.missing]
    return lacks + [f"Warning: {warning}." for warning in machine.warnings]
