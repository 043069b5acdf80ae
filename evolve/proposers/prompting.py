"""From a plan to a prompt: gathers what the archive knows, and renders the templates."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..evaluator.protocol import Result, UsageError
from ..programs import features, program
from ..search import lessons
from ..search.archive import Archive
from ..search.selection import Plan, is_plain
from ..storage import structures, tickets
from ..storage.records import FAILURES, Candidate, Ticket
from ..support.text import floor_gap, time_shares

BUILT_IN = Path(__file__).parents[1] / "prompts"
FASTEST, RECENT = 10, 20  # Ideas in a prompt's history.
VARIANTS = 200  # The fastest settings of a program's knobs, from which its table of knobs is made.
OUTGROWN = 0.8  # Of the time of `torch.compile`. A faster parent has little to learn from Inductor's code.
REFUSED_SCORE = 0.5  # Stands in for the time of a `torch.compile` that the check refused, and so never timed.
MAX_ASIDE = 16_000  # Characters of a program or a reply that is shown beside the parent.


@dataclass(frozen=True)
class Exhibit:
    """A program as a template sees it."""

    id: str
    note: str
    source: str
    language: str
    result: Result
    counters: dict[str, list[str]]  # By kernel.
    knobs: dict[str, dict[str, float]]  # The best time at each value that has been tried.
    knob_warnings: list[str]
    is_plain: bool  # Whether it is a seed that only calls PyTorch.


@dataclass(frozen=True)
class Attempt:
    idea: str
    status: str
    reason: str | None
    time_us: float | None  # After any tuning.
    parent_us: float | None
    settings: int


def read_overrides(folder: Path) -> dict[str, str]:
    names = sorted(path.name for path in BUILT_IN.glob("*.j2"))
    files = sorted(folder.glob("*.j2"))
    if not files:
        raise UsageError(
            f"There is no .j2 template in {folder}. Copy those you want to change from {BUILT_IN}."
        )
    overrides = {file.name: program.read(file, "template") for file in files}
    for name, text in overrides.items():
        if name not in names and not any(name in other for other in overrides.values()):
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise UsageError(
                f"{folder / name} overrides nothing, and none includes it. Did you mean {nearest}?"
            )
        try:
            jinja2.Environment().parse(text)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{folder / name}, line {error.lineno}: {error.message} Fix the template."
            ) from None
    return overrides


class Prompter:
    def __init__(self, archive: Archive, overrides: Mapping[str, str], hint: str | None) -> None:
        self.archive, self.hint = archive, hint
        self.templates = ImmutableSandboxedEnvironment(
            loader=jinja2.ChoiceLoader([jinja2.DictLoader(overrides), jinja2.FileSystemLoader(BUILT_IN)]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
            auto_reload=False,
        )
        self.templates.filters |= {"fenced": _fenced, "floor_gap": floor_gap, "time_shares": time_shares}

    def render(self, plan: Plan, number: int, lean: bool) -> str:
        """A `lean` prompt holds the parent and little else, for a model with a short context."""
        archive, failure = self.archive, plan.failure
        others = [self._exhibit(other) for other in plan.others]
        is_brief = lean or failure is not None  # A repair needs only the task, the program and the error.
        leader, compiled = archive.leader(), None if is_brief else self._compiled(plan.parent)
        learnt = [] if is_brief else lessons.load(archive.store)
        winners = [
            each for each in learnt if not each.is_same_task and 0 < len(each.source or "") < MAX_ASIDE
        ]
        facts = {
            "number": number,
            "operator": "rewrite" if lean and plan.operator == "crossover" else plan.operator,
            "misses": plan.misses,
            "is_behind": plan.is_behind,
            "task": archive.brief,
            "rules": archive.store.get("settings"),
            "gpu": archive.gpu,
            "card": archive.machine,
            "best_us": leader.time_us if leader else None,
            "parent": self._exhibit(plan.parent),
            "others": [
                other
                for other in others
                if not lean and (len(other.source) < MAX_ASIDE or plan.operator == "crossover")
            ],
            "failure": failure and replace(failure, note=self._idea(failure)),
            "failed_reply": self._reply(failure) if failure and not failure.digest and not lean else None,
            "compiled": compiled if compiled and compiled.status == "ok" else None,
            "refused_compiled": compiled if compiled and compiled.status != "ok" else None,
            "history": [] if is_brief else self._history(),
            "lessons": learnt,
            "lesson": winners[(number - 1) % len(winners)] if winners else None,  # They take turns.
            "hint": self.hint,
            "lean": lean,
        }
        try:
            return self.templates.get_template("prompt.j2").render(facts).strip() + "\n"
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            raise UsageError(f"A prompt template fails: {error}. Fix it, and give --prompts again.") from None

    def _exhibit(self, candidate: Candidate) -> Exhibit:
        source, profile = self.archive.source(candidate), self.archive.latest(candidate, "profile")
        knobs: dict[str, dict[str, float]] = {}
        for variant in structures.fastest_variants(self.archive.store, candidate.structure, VARIANTS):
            for name, value in variant.knobs.items():
                knobs.setdefault(name, {}).setdefault(repr(value), variant.time_us or 0)
        counters: dict[str, list[str]] = {}
        for name, reading in profile.result.counters.items() if profile else ():
            kernel, _, counter = name.rpartition(": ")
            counters.setdefault(kernel, []).append(f"{counter}: {reading}")
        return Exhibit(
            candidate.id,
            candidate.note,
            source,
            features.language(source),
            self.archive.result(candidate),
            counters,
            {name: times for name, times in knobs.items() if len(times) > 1},
            program.knob_warnings(source),
            is_plain(self.archive, candidate),
        )

    def _compiled(self, parent: Candidate) -> Result | None:
        """The result of a seed that uses `torch.compile`, until the search has left it well behind."""
        for seed in self.archive.first_seeds():
            if (seed.score or seed.status == "wrong") and (result := self.archive.result(seed)).inductor:
                bar = OUTGROWN * (seed.score or REFUSED_SCORE)
                ahead = parent.origin != "seed" and parent.score and parent.score < bar
                return None if ahead else result
        return None

    def _reply(self, failure: Candidate) -> str | None:
        ticket = self.archive.store.by_id(Ticket, failure.ticket)
        return ticket.reply[-MAX_ASIDE:] if ticket and ticket.reply else None

    def _history(self) -> list[Attempt]:
        machine = self.archive.machine
        rows = tickets.history(self.archive.store, machine.baseline_us if machine else None, RECENT, FASTEST)
        return [Attempt(self._idea(self.archive.candidate(id)), *outcome) for id, *outcome in rows]

    def _idea(self, candidate: Candidate) -> str:
        """A repair's own note names only its fix, so the note of the first attempt goes ahead of it."""
        first, store = candidate, self.archive.store
        while (ticket := store.by_id(Ticket, first.ticket)) and ticket.operator == "repair":
            parent = self.archive.candidate(ticket.parent)
            if parent.status not in FAILURES or not parent.ticket:
                break
            first = parent
        return candidate.note if first is candidate else f"{first.note} | Repaired: {candidate.note}"


def _fenced(text: str, label: str = "") -> str:
    """In a fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{label}\n{text.rstrip()}\n{fence}"
