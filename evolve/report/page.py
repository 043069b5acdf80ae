"""The report: one HTML file. Jinja writes what can be read at once, and the scripts draw the rest."""

import base64
import bisect
import hashlib
import math
import time
from importlib.util import find_spec
from pathlib import Path

import jinja2
from markupsafe import Markup

from ..evaluator.protocol import Json, UsageError
from ..search.archive import Archive
from ..storage import reading
from ..storage.records import FAILURES, Candidate
from ..support.text import CONTROL, machine_warnings, microseconds, plain
from . import findings, knobs, packs
from .evidence import gigabytes_per_second
from .history import History
from .standings import caption, dollars

HERE = Path(__file__).parent
SCRIPTS = ("common.js", "charts.js", "lineage.js", "candidate.js", "navigation.js", "main.js")


def render(archive: Archive) -> str:
    run, plotly = History(archive), _plotly()
    script = "\n".join((HERE / name).read_text(encoding="utf-8") for name in SCRIPTS)
    best_first = (*reversed(run.best_lineage), *run.seeds, *run.candidates)
    notable = list({each.id: each for each in best_first}.values())
    template = _templates().get_template("report.html.j2")
    return template.render(
        run=run,
        headline=findings.headline(run),
        story=findings.story(run),
        grid=findings.grid(run),
        tunings=knobs.tunings(run.ok, run.leader),
        yields=findings.yields(run),
        failures=findings.failures(run, FAILURES),
        machine_faults=findings.failures(run, ["infra_error"]),
        warnings=machine_warnings(run.machine) if run.machine else [],
        packs={
            "overview": packs.pack([_overview(run)]),
            "programs": packs.pack(packs.programs(run, notable), packs.PROGRAM_BYTES),
            "conversations": packs.pack(packs.conversations(archive, notable), packs.CONVERSATION_BYTES),
            "plotly": packs.pack([plotly]),
        },
        style=Markup((HERE / "report.css").read_text(encoding="utf-8")),
        script=Markup(script),
        hashes=[_hash(script), _hash(plotly)],  # The page may run these two scripts, and no other.
    )


def _overview(run: History) -> Json:
    """What the charts and the list of candidates need."""
    machine, result = run.machine, run.result
    scale = (run.time(run.leader) or 0) / (result.time_us or 1) if run.leader else 1
    return {
        "name": run.name,
        "gpu": run.gpu,
        "best": run.leader and run.leader.id,
        "baselineName": run.baseline_name,
        "baseline": result.baseline_us * scale if result.baseline_us else machine and machine.baseline_us,
        "floor": machine and machine.floor_us,
        "peakRate": machine and machine.peak_bytes_per_us and machine.peak_bytes_per_us / 1000,
        "candidates": [_candidate(run, candidate) for candidate in run.candidates],
        "origins": reading.origins(run.store),
        "failures": FAILURES,
        "gains": [each.candidate for each in run.promotions],
        "end": _moment(run, run.seconds),
        "sweep": findings.is_sweep(result.cases),
        "sizes": [
            {
                "case": case.case,
                "bytes": case.bytes_moved,
                "time": case.time_us,
                "baselineTime": case.baseline_us,
                "rate": gigabytes_per_second(case.bytes_moved, case.time_us),
                "baselineRate": gigabytes_per_second(case.bytes_moved, case.baseline_us),
            }
            for case in result.cases
        ],
        "control": CONTROL.pattern,
    }


def _candidate(run: History, candidate: Candidate) -> Json:
    request, scaled = run.request(candidate), run.time(candidate)
    scale = scaled / candidate.time_us if scaled and candidate.time_us else 1
    fields = {
        "id": candidate.id,
        "number": candidate.number,
        "parent": candidate.parent,
        "origin": candidate.origin,
        "standing": run.standing(candidate),
        "rank": run.ranks.get(candidate.id),
        "time": scaled and round(scaled, 4),
        "error": candidate.error_us and round(candidate.error_us * scale, 4),
        "measured": microseconds(candidate.time_us, candidate.error_us) if candidate.time_us else None,
        "gpu": run.other_gpu(candidate),
        "remark": run.remark(candidate) or None,
        "gist": findings.gist(caption(candidate)),
        "request": request and request._asdict(),
    }
    moment = _moment(run, candidate.finished) if candidate.finished is not None else {}
    return {name: value for name, value in fields.items() if value is not None} | moment


def _moment(run: History, seconds: float) -> Json:
    return {"seconds": round(seconds, 2), "evaluations": bisect.bisect_right(run.screenings, seconds)}


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    templates.filters |= {
        "us": microseconds,
        "gist": findings.gist,
        "dollars": dollars,
        "count": "{:,.0f}".format,
        "share": lambda share, digits=1: f"{share:.{digits}%}",
        "change": lambda share: f"{share:+.2%}".replace("-", "\N{MINUS SIGN}"),
        "date": lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds)),
        "duration": _duration,
        "heat": _heat,
    }
    return templates


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _heat(candidate: Candidate, fastest: Candidate) -> str:
    """1 for the fastest, and 0 for twice its time: on a log scale, since the first percents matter most."""
    behind = max(0.0, (candidate.score or 1) / (fastest.score or 1) - 1)
    return f"{max(0.0, 1 - math.log1p(200 * behind) / math.log1p(200)):.2f}"


def _plotly() -> str:
    package = find_spec("plotly")
    if not (package and package.origin):
        raise UsageError("A report needs Plotly, which is not installed: pip install plotly")
    return (Path(package.origin).parent / "package_data/plotly.min.js").read_text(encoding="utf-8")


def _hash(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
