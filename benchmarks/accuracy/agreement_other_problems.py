"""Does our time agree with a problem's own harness, outside pmpp_v2? The bar is 3% on the ranked score.

Name each problem by its path among the checkout's problems, as PROBLEM or PROBLEM=FILE. With no file, the
program is the problem's reference. Ours is what `evolve check` reports. The harness runs several times in
leaderboard mode, whose median gives the score, and once in benchmark mode if that leaves cases out
(`harness.py` has the method).

TriMul draws its Cauchy inputs on the CPU, for seconds a sample, so under its harness the program gets a
preamble that has them drawn on the GPU. helion's harness sleeps 10 s a case, so it has only the run in
benchmark mode, which times a case in the same way, on one input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean, median

from evolve.evaluator import device
from evolve.evaluator.protocol import Result
from evolve.programs import program

from ..helpers import cli, harness
from ..helpers.harness import Entry
from ..helpers.harness_runs import Outcome
from ..helpers.judges import Judges

PROBLEMS = ("pmpp/grayscale_py", "pmpp/prefixsum_py", "bioml/trimul")
SLOW_SETS = ("helion",)
DRAW_ON_THE_CARD = """\
import torch

_Cauchy = torch.distributions.Cauchy
torch.distributions.Cauchy = lambda loc, scale: _Cauchy(torch.tensor(float(loc), device="cuda"), scale)
"""
REFERENCE = "from reference import ref_kernel as custom_kernel\n"
BAR = 0.03


@dataclass
class Subject:
    label: str
    folder: Path
    ranking: str
    source: str
    runs: list[tuple[str, Outcome]] = field(default_factory=list)  # With their modes.

    def entries(self, repeats: int) -> list[Entry]:
        source = self.source
        if self.folder.parent.name == "bioml":
            source, repeats = DRAW_ON_THE_CARD + source, 1  # A run takes half a minute.
        ranked = [Entry(source, str(self.folder))] * repeats * (self.folder.parent.name not in SLOW_SETS)
        unranked = self.ranking == "last" or not ranked
        return [Entry(source, str(self.folder), "benchmark", every_case=True)] * unranked + ranked

    def timed(self, mode: str) -> list[tuple[float, ...]]:
        return [outcome.cases for each, outcome in self.runs if each == mode and outcome.cases]

    def score(self, times: Sequence[float]) -> float:
        if self.ranking == "last":
            return times[-1]
        return geometric_mean(times) if self.ranking == "geom" else fmean(times)


def subject(argument: str, official: harness.Harness) -> Subject:
    problem, _, file = argument.partition("=")
    source = program.read(Path(file), "program") if file else REFERENCE
    label = f"{problem}, {Path(file).name}" if file else problem
    return Subject(label, official.folder(problem), official.task(problem).get("ranking_by", "last"), source)


def percent(ours: float, theirs: float) -> str:
    return f"{100 * (ours / theirs - 1):+.2f}"


def compare(table: cli.Tables, subject: Subject, ours: Result) -> bool:
    """Adds the subject's rows. True if its score is within the bar."""
    mode = subject.runs[-1][0]
    scores = sorted(map(subject.score, subject.timed(mode)))
    for times in subject.timed(first := subject.runs[0][0])[:1]:
        for case, theirs in zip(ours.cases, times, strict=True) if len(ours.cases) == len(times) else ():
            us = case.time_us
            table.row(subject.label, case.case, us, theirs, first, percent(us, theirs), None)
    theirs_us, difference, verdict, agrees = median(scores) if scores else None, None, "yes", False
    if ours.status != "ok" or not ours.time_us:
        verdict = f"no: ours is {ours.status}: {ours.reason}"
    elif not theirs_us:
        verdict = f"no: the harness fails: {subject.runs[-1][1].failure}"
    else:
        difference, agrees = percent(ours.time_us, theirs_us), abs(ours.time_us / theirs_us - 1) <= BAR
        verdict = cli.cell(agrees)
    runs = f"{mode}: {', '.join(map(cli.cell, scores))}"
    cells = ours.time_us, theirs_us, runs, difference, verdict
    table.row(subject.label, f"**The score** ({subject.ranking})", *cells, ours=asdict(ours))
    return agrees


def run_harness(table: cli.Tables, official: harness.Harness, subjects: list[Subject], repeats: int) -> None:
    table.table("Each problem's own harness", "Problem", "Mode", "µs, case by case", "Check")
    entries = [(each, entry) for each in subjects for entry in each.entries(repeats)]
    outcomes = official.outcomes([entry for _, entry in entries])
    for (each, entry), outcome in zip(entries, outcomes, strict=True):
        each.runs.append((entry.mode, outcome))
        times = ", ".join(map(cli.cell, outcome.cases))
        table.row(each.label, entry.mode, times, outcome.failure or "passes", **asdict(outcome))
    table.note(f"{harness.METHOD} Benchmark mode times one input a case, and leaderboard mode fresh ones.")


def main() -> None:
    parser = harness.options(__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS, metavar="PROBLEM[=FILE]")
    given = parser.parse_intermixed_args()
    card = device.find(given.gpu)
    with harness.Harness(given.reference_kernels, card, given.cache) as official:
        subjects = [subject(argument, official) for argument in given.problems]
        table, agreeing = cli.Tables(card.name, given.json), 0
        judges = official.enter_context(Judges([each.folder for each in subjects], card))
        run_harness(table, official, subjects, given.repeats)
        columns = (
            "Problem",
            "Case",
            "Ours µs",
            "Harness µs",
            "Its mode, and runs",
            "Difference %",
            "Within 3%",
        )
        table.table("Our time against the harness's", *columns)
        for folder in dict.fromkeys(each.folder for each in subjects):
            same = [each for each in subjects if each.folder == folder]
            for each, ours in zip(same, judges.check(folder, [each.source for each in same]), strict=True):
                agreeing += compare(table, each, ours)
        table.note(f"{agreeing} of {len(subjects)} scores agree within 3%.")


if __name__ == "__main__":
    cli.run(main)
