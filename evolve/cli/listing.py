"""The runs of a folder, with the geometric mean of their speed-ups: as a table, as CSV and as JSON."""

import contextlib
import shlex
import sqlite3
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from ..evaluator.protocol import Json, UsageError
from ..report.standings import Standings
from ..search.archive import Archive
from ..storage import folders, reading, suites
from ..storage.store import Store
from ..storage.suites import Record
from ..support.text import microseconds, tf32_is_faster
from . import layout, terminal

FIGURES = ("time_us", "baseline_us", "compiled_us", "tf32_us", "verdict", "speedup")
NO_RUN: Json = dict.fromkeys(("name", "path", "task", "gpu", "made", "peak_bytes", *FIGURES)) | {
    "candidates": 0,
    "unevaluated": 0,
    "cases": [],
}


def of_folder(runs_dir: Path) -> list[Json]:
    """Every run, and after them each task of a suite that has none."""
    return _summaries(folders.runs(runs_dir), suites.suites(runs_dir))


def of_suite(folder: Path, record: Record) -> list[Json]:
    runs = (suites.run_of(folder, member) for member in record.members)
    return _summaries([run for run in runs if run], {folder: record})


def _summaries(runs: list[Path], records: dict[Path, Record]) -> list[Json]:
    found, missing = {folder.name: _summary(folder) for folder in runs}, []
    for suite, record in records.items():
        for member in record.members:
            if not suites.run_of(suite, member):
                error = member.error or f"It has no run. `evolve resume {shlex.quote(str(suite))}` makes one."
                missing.append(NO_RUN | {"name": Path(member.task).name, "task": member.task, "error": error})
            elif member.error and (run := found.get(str(member.run))) and not run["time_us"]:
                run.setdefault("error", member.error)
    return [*found.values(), *missing]


def _summary(folder: Path) -> Json:
    """One run that cannot be read does not hide the others."""
    place = {"name": folder.name, "path": str(folder)}
    try:
        with contextlib.closing(Store(folder)) as store, reading.snapshot(store):
            standings = Standings(archive := Archive(store))
            return place | {
                "task": standings.task,
                "gpu": archive.gpu,
                "made": store.get("made"),
                "candidates": sum(standings.counts.values()),
                "unevaluated": standings.unevaluated,
                **{name: getattr(standings.result, name) for name in FIGURES},
                "cases": [asdict(case) for case in standings.result.cases],
                "peak_bytes": standings.result.peak_bytes,
            }
    except (UsageError, sqlite3.DatabaseError) as error:
        return NO_RUN | place | {"error": str(error)}


def as_table(runs: list[Json]) -> None:
    titles = ["name", "started", "GPU", "candidates", "best", "speed-up", "torch.compile", "task"]
    rows = [titles, *map(_row, runs)]
    if not any(run["compiled_us"] for run in runs):
        rows = [[*row[:-2], row[-1]] for row in rows]
    terminal.say(layout.table(rows, right=range(3, len(rows[0]) - 1)))
    if sum(run["task"] is not None for run in runs) > 1:
        terminal.say(f"\nGeometric mean: {_mean(runs):.3f}x {_what_counts(runs)}")
        if timed := [run for run in runs if run["compiled_us"]]:
            mean = geometric_mean(run["compiled_us"] * _counted(run) / run["baseline_us"] for run in timed)
            terminal.say(f"Against torch.compile: {mean:.3f}x, over the {len(timed):,} that have timed it.")


def as_csv(runs: list[Json]) -> None:
    fields = ("name", "task", "gpu", "candidates", "unevaluated", *FIGURES)
    rows: list[list[object]] = [[*fields, "counted_speedup", "note"]]
    rows += [[*(run[field] for field in fields), _counted(run), run.get("error")] for run in runs]
    if runs:
        rows.append(["geometric mean", *[None] * (len(fields) - 1), _mean(runs), _what_counts(runs)])
    layout.say_csv(rows)


def _row(run: Json) -> list[str]:
    if "error" in run:
        return [run["name"], "", "", "", "", "", "", run["error"]]
    tf32 = f" (with TF32, the baseline takes {microseconds(run['tf32_us'])})"
    return [
        run["name"],
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run["made"])),
        run["gpu"],
        f"{run['candidates']:,}" + (f" ({run['unevaluated']:,} waiting)" if run["unevaluated"] else ""),
        microseconds(run["time_us"]),
        f"{run['speedup']:.3f}x" if run["verdict"] == "faster" else (run["verdict"] or "-").replace("_", " "),
        microseconds(run["compiled_us"]),
        run["task"] + (tf32 if tf32_is_faster(run["tf32_us"], run["baseline_us"]) else ""),
    ]


def _counted(run: Json) -> float:
    """Without a confirmed gain, a user keeps the baseline."""
    return float(run["speedup"]) if run["verdict"] == "faster" else 1.0


def _mean(runs: list[Json]) -> float:
    return geometric_mean(map(_counted, runs))


def _what_counts(runs: list[Json]) -> str:
    verdicts = Counter(run["verdict"] for run in runs)
    others = {"too_close": "too close to call", "slower": "slower", None: "with no result"}
    parts = [f"{verdicts[verdict]:,} {words}" for verdict, words in others.items() if verdicts[verdict]]
    text = f"over each task's baseline, for all {len(runs):,} rows. Faster: {verdicts['faster']:,}."
    text += f" Counted as 1x: {', '.join(parts)}." if parts else ""
    tasks = [run["task"] for run in runs if run["task"]]
    return text + (" A task with several runs counts once for each." if len(set(tasks)) < len(tasks) else "")
