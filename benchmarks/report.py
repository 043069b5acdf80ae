"""How long `show` and `report` take on a long run, how large its report is, and how soon that opens.

The run is made up, by `tests/synthetic.py`: full-size programs, prompts and replies, but no real times.
Building 10,000 candidates takes a few minutes, so --folder keeps them for the next time.
"""

from __future__ import annotations

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from evolve.evaluator.protocol import UsageError

from . import sheet
from .programs import ROOT

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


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
    if not (chromium := shutil.which("chromium")):
        raise UsageError("There is no chromium on the PATH. Install it.")
    steps: dict[str, list[tuple[float, float]]] = {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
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


def main() -> None:
    parser = sheet.options(__doc__)
    parser.add_argument("--candidates", type=sheet.count, default=10_000)
    parser.add_argument("--repeats", type=sheet.count, default=3)
    parser.add_argument(
        "--models", type=float, default=1 / 3, help="the share of candidates that have a prompt"
    )
    parser.add_argument("--folder", type=Path, help="a run to measure; built here if there is none")
    given = parser.parse_args()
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
        table = sheet.Sheet(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}", given.json)
        table.table(f"Medians of {given.repeats}", "step", "wall s", "processor s")
        for name, samples in (times | browse(report, given.repeats)).items():
            table.row(name, *map(median, zip(*samples, strict=True)))
        table.note(f"The report has {report.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    sheet.run(main)
