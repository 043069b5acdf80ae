"""Words for people: text that is safe to show, and the phrases that several commands share."""

import logging
import re
from collections.abc import Sequence

from ..evaluator import formats
from ..evaluator.protocol import Brief, Machine, Result

# Control codes other than tab and newline, bidirectional overrides, and a file name's undecodable bytes.
CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
TF32_MATTERS = 0.9  # TF32 is mentioned if it brings the baseline under this share of its time.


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
    floor = f", and the floor is estimated at {microseconds(machine.floor_us)}" if machine.floor_us else ""
    baseline = f"{brief.baseline_name} takes {microseconds(machine.baseline_us)}"
    return f"{brief.name} ({brief.ranked}) on the {machine.name}: {baseline}{floor}."


def against_baseline(result: Result, baseline_name: str) -> str:
    """A speed-up is given only with the verdict `faster`."""
    if result.verdict == "faster":
        return f"{result.speedup:.3f}x {baseline_name}"
    words = {
        "slower": "slower than",
        "too_close": "too close to call against",
        None: "with no verdict against",
    }
    return f"{words[result.verdict]} {baseline_name}"


def best_line(id: str, result: Result, baseline_name: str, floor_us: float | None, where: str = "") -> str:
    baseline = f"{against_baseline(result, baseline_name)} ({microseconds(result.baseline_us)})"
    line = f"{id} at {microseconds(result.time_us, result.error_us)}{where}, {baseline}"
    return f"{line}, {floor_gap(result.time_us, floor_us)}" if floor_us and result.time_us else line


def floor_gap(time_us: float, floor_us: float) -> str:
    """A good kernel can pass the floor."""
    gap = time_us / floor_us - 1
    if gap >= 9:
        return f"{gap + 1:,.0f} times the floor (an estimate)"
    return f"{abs(gap):.1%} {'below' if gap < 0 else 'above'} the floor (an estimate)"


def no_gain(result: Result, baseline_name: str) -> str | None:
    if result.verdict in ("faster", None):
        return None
    cause = "the best is slower" if result.verdict == "slower" else "the difference is within the noise"
    return f"There is no gain over {baseline_name}: {cause}."


def other_baselines(result: Result, baseline_name: str) -> list[str]:
    """The figures that a gain over the baseline should be read beside."""
    lines = [f"torch.compile takes {microseconds(result.compiled_us)}."] if result.compiled_us else []
    return [*lines, *filter(None, [tf32_note(result, baseline_name)]), *peak_memory(result)]


def tf32_note(result: Result, baseline_name: str) -> str | None:
    if not tf32_is_faster(result.tf32_us, result.baseline_us):
        return None
    return f"TF32 would make {baseline_name} faster: it then takes {microseconds(result.tf32_us)}."


def tf32_is_faster(tf32_us: float | None, baseline_us: float | None) -> bool:
    return bool(tf32_us and baseline_us and tf32_us < TF32_MATTERS * baseline_us)


def machine_warnings(machine: Machine) -> list[str]:
    lacks = [f"The sandbox is weaker here: {missing}" for missing in machine.missing]
    return lacks + [f"Warning: {warning}." for warning in machine.warnings]


def usual_file(brief: Brief, form: str | None = None) -> str:
    """Where an export goes if the user names no file."""
    suffix = "json" if (form or formats.get(brief.format).default_export(brief)) == "solution" else "py"
    return f"fast_{brief.name}.{suffix}" if brief.entry_point else "submission.py"


def peak_memory(result: Result) -> list[str]:
    if result.peak_bytes is None or result.baseline_peak_bytes is None:
        return []
    ours, theirs = (f"{size / 2**20:,.2f} MiB" for size in (result.peak_bytes, result.baseline_peak_bytes))
    return [
        f"Peak memory beyond the inputs, at {result.cases[-1].case}: {ours}, and {theirs} for the baseline."
    ]


def time_shares(times: Sequence[tuple[str, float]], limit: int = 12) -> list[tuple[str, float, float]]:
    """Each kernel's name, time and share of the total, in `limit` rows. The last may stand for several."""
    rows, total = [(name[:120], time_us) for name, time_us in times], sum(each for _, each in times)
    if len(rows) > limit:
        rest = rows[limit - 1 :]
        rows[limit - 1 :] = [(f"{len(rest)} other kernels", sum(time_us for _, time_us in rest))]
    return [(name, time_us, time_us / total) for name, time_us in rows] if total else []
