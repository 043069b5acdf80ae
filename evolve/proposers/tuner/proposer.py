"""The tuner: chooses which structure is worth another trial, and turns its knobs."""

import json
import math
import random
from dataclasses import dataclass, field, replace

from ...programs import program
from ...search.archive import Archive
from ...search.population import HOPELESS
from ...search.proposals import Proposer
from ...settings import Settings
from ...storage import structures
from ...storage.records import Candidate, Evaluation, Structure
from .sampling import Family, Grid, Point

FIRST_TRIALS = 3  # Before a structure is judged.
CONTENDERS = 24


@dataclass
class Subject:
    """A structure that is being tuned."""

    grid: Grid
    family: Family
    taken: set[Point] = field(default_factory=set)
    waiting: dict[int, Point] = field(default_factory=dict)  # By the candidate's number.
    read: int = 0  # The last candidate that it knows of.

    def learn(self, trials: list[structures.Trial]) -> None:
        settings, results = json.loads(f"[{','.join(trial[1] for trial in trials)}]"), []
        for (number, _, status, score), setting in zip(trials, settings, strict=True):
            point = self.grid.point(setting) if number > self.read else self.waiting.pop(number, None)
            if point is None:
                continue
            self.taken.add(point)
            if status == "queued":
                self.waiting[number] = point
            elif status != "infra_error":
                results.append((point, score or math.inf))
        self.read = max(self.read, trials[-1][0] if trials else 0)
        self.family.tell(self.grid, results)


class Tuner(Proposer):
    share = 2.0

    def __init__(self, archive: Archive, settings: Settings) -> None:
        super().__init__(archive, settings)
        self.store, seed = archive.store, settings.random_seed or 0
        self.chance = random.Random(f"{seed} {self.store.next_number(Candidate) - 1}")
        self.subjects: dict[str, Subject] = {}
        self.next_evaluation = self.store.next_number(Evaluation)

    @property
    def stuck(self) -> bool:
        return not structures.tunable(self.store, 1)

    def propose(self) -> bool:
        while contenders := structures.tunable(self.store, CONTENDERS):
            structure = self._choose(contenders)
            self._catch_up([*contenders, structure])
            subject = self.subjects[structure.id]
            if len(subject.taken) < subject.grid.size:
                subject.taken.add(point := subject.family.ask(subject.grid, subject.taken))
                parent, setting = self.archive.candidate(structure.best), subject.grid.setting(point)
                turned = [
                    f"{name} = {value!r}" for name, value in setting.items() if value != parent.knobs[name]
                ]
                source = program.with_knobs(self.archive.source(parent), setting)
                self.archive.add(source, "tuner", ", ".join(turned), parent)
                return True
            with self.store.transaction():
                if exhausted := self.archive.population.structure(structure.id):
                    self.store.save(replace(exhausted, untried=0))
        return False

    def _choose(self, contenders: list[Structure]) -> Structure:
        """A few trials for each newcomer, and after that by promise."""
        if newcomer := structures.least_tuned(self.store, FIRST_TRIALS, HOPELESS * contenders[0].score):
            return newcomer
        return self.chance.choices(contenders, [_promise(each, contenders) for each in contenders])[0]

    def _catch_up(self, wanted: list[Structure]) -> None:
        """Tell the sampler of the new results in the archive. After a resume, that is all of them."""
        if self.archive.any_failed_after_screening(self.next_evaluation):
            self.subjects = {}  # The sampler took that candidate for a good one, so it learns afresh.
        self.next_evaluation = self.store.next_number(Evaluation)
        self.subjects = {each.id: self.subjects[each.id] for each in wanted if each.id in self.subjects}
        for structure in wanted:
            subject = self.subjects.get(structure.id) or self._admit(structure)
            since = min(subject.waiting, default=subject.read + 1)
            subject.learn(structures.trials(self.store, structure.id, since))

    def _admit(self, structure: Structure) -> Subject:
        grid = Grid(program.knobs(self.archive.source(self.archive.candidate(structure.best))))
        relatives = (other.family for other in self.subjects.values() if other.family.takes(grid))
        self.subjects[structure.id] = Subject(grid, next(relatives, None) or Family(grid, self.chance))
        return self.subjects[structure.id]


def _promise(structure: Structure, contenders: list[Structure]) -> float:
    """More for being near the front, for a large grid, and for a recent gain.

    Nearness is first of all to the best in its own language, so that no language goes untuned.
    """
    language = structure.cell.split()[0]
    front = next(other.score for other in contenders if other.cell.split()[0] == language)
    gap, language_gap = structure.score / front - 1, front / contenders[0].score - 1
    size = structure.tried + structure.untried
    nearness = 1 / ((1 + (gap / 0.02) ** 2) * (1 + language_gap / 0.05))
    return nearness * math.pow(min(size, 2000), 0.7) / (1 + structure.stale**2 / min(size, 1000))
