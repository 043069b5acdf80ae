"""How long `show` and `report` take on a long run, how large its report is, and how soon that opens.

The run is made up, by `tests/synthetic.py`: full-size programs, prompts and replies, but no real times.
Building 10,000 candidates takes a few minutes, so --folder keeps them for the next time.

With --hostile it instead times the report and the diff of programs that are made to be slow to colour, search
and compare, at a quarter of the largest allowed size and at all of it. Linear work gives a ratio near 4.
"""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from evolve.programs.program import MAX_BYTES
from evolve.report import diffs, packs

from ..helpers import cli
from ..helpers.browser import chromium
from ..helpers.programs import ROOT

# The nth line of a program, and of its child.
HOSTILE: dict[str, Callable[[int], tuple[str, str]]] = {
    "every other line differs": lambda n: (f"a{n}", f"{'ab'[n % 2]}{n}"),
    "200 lines, reordered": lambda n: (f"a{n % 200}", f"a{n * 7 % 200}"),
    "blank lines": lambda n: ("", "" if n % 1000 else "a"),
    "a technique on each line": lambda n: (f"asm {n}", f"asm {n} "),
    "unfinished declarations": lambda n: (f"{'a ' * 120}{'(a)' * 80}{n};",) * 2,
    "unfinished sums": lambda n: (f"{'+=  ' * 120}{n};",) * 2,
    "spaces": lambda n: (f"+={' ' * 480}{n};",) * 2,
    "quotes and comments": lambda n: ("/*" * 100 + "'''" + '"' * 99 + f"{n};",) * 2,
}


def command(scratch: str, *arguments: str) -> tuple[float, float]:
    """Wall time, and processor time, which a busy machine disturbs less."""
    # With bytecode, as an installed package has it.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": scratch}
    started, before = time.monotonic(), os.times()
    subprocess.run(
        [sys.executable, "-m", "evolve", *arguments], cwd=ROOT, env=env, check=True, capture_output=True
    )
    after = os.times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    return time.monotonic() - started, used


def browse(report: Path, repeats: int) -> dict[str, list[tuple[float, float]]]:
    """Processor time is that of the page's main thread."""
    steps: dict[str, list[tuple[float, float]]] = {}
    with chromium() as browser:
        for _ in range(repeats):
            page = browser.new_page()
            session, used = page.context.new_cdp_session(page), 0.0
            session.send("Performance.enable")
            for name, anchor, sign in (
                ("open the report, to its first chart", "", "#progress-chart[data-drawn]"),
                ("open a first candidate's page", "best", "#candidate .code"),
            ):
                started = time.monotonic()
                if anchor:
                    page.dispatch_event("#headline a.id", "click")
                else:
                    page.goto(report.as_uri())
                page.wait_for_selector(sign, timeout=120_000)
                wall, metrics = time.monotonic() - started, session.send("Performance.getMetrics")["metrics"]
                total = next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")
                steps.setdefault(name, []).append((wall, total - used))
                used = total
            page.close()
    return steps


def read_hostile(line: Callable[[int], tuple[str, str]], size: int) -> tuple[float, float]:
    """Processor time to pack a parent and its child with their diff, and to make the terminal's diff."""
    pairs: list[tuple[str, str]] = []
    length = 0
    while (length := length + 1 + len((pair := line(len(pairs)))[1])) < size:
        pairs.append(pair)
    old, new = (['CUDA = """', "__global__", *side, '"""'] for side in zip(*pairs, strict=True))
    started, lines = time.process_time(), packs.Lines()
    before, after = lines.number("\n".join(old)), lines.number(child := "\n".join(new))
    packs.pack([diffs.hunks(before, after), lines.techniques_in(child, after), after, lines.new])
    packed = time.process_time()
    list(diffs.unified(old, new))
    return packed - started, time.process_time() - packed


def hostile(table: cli.Tables) -> None:
    table.table("Processor time at the largest size", "program", "report s", "ratio", "diff s", "diff ratio")
    for name, line in HOSTILE.items():
        quarter, whole = (read_hostile(line, size) for size in (MAX_BYTES // 4, MAX_BYTES))
        table.row(name, whole[0], whole[0] / quarter[0], whole[1], whole[1] / quarter[1])


def main() -> None:
    parser = cli.options(__doc__)
    parser.add_argument("--candidates", type=cli.count, default=10_000)
    parser.add_argument("--repeats", type=cli.count, default=3)
    parser.add_argument(
        "--models", type=float, default=1 / 3, help="the share of candidates that have a prompt"
    )
    parser.add_argument("--folder", type=Path, help="a run to measure; built here if there is none")
    parser.add_argument("--hostile", action="store_true", help="time programs that are made to be slow")
    given = parser.parse_args()
    if given.hostile:
        hostile(cli.Tables(f"{os.cpu_count()} cores", given.json))
        return
    with tempfile.TemporaryDirectory() as scratch:
        run, report = (given.folder or Path(scratch, "run")).resolve(), Path(scratch, "report.html")
        if not run.exists():
            runpy.run_path(str(ROOT / "tests/synthetic.py"))["search"](run, given.candidates, given.models)
        commands = {
            "evolve --help": ["--help"],
            "evolve show": ["show", str(run)],
            "evolve report": ["report", str(run), "-o", str(report)],
        }
        times = {
            name: [command(scratch, *words) for _ in range(given.repeats)] for name, words in commands.items()
        }
        table = cli.Tables(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}", given.json)
        table.table(f"Medians of {given.repeats}", "step", "wall s", "processor s")
        for name, samples in (times | browse(report, given.repeats)).items():
            table.row(name, *map(median, zip(*samples, strict=True)))
        table.note(f"The report has {report.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    cli.run(main)
