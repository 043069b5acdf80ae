"""The tuner: chooses which structure is worth another trial, and turns its knobs."""

from __future__ import annotations

import json
import math
import random
from collections import Counter

from .. import program
from ..archive import Archive
from ..records import Structure
from .knobs import KnobSearch

FIRST_TRIALS = 4  # Before a structure is judged.
HOPELESS = 3.0  # Times the best score: no setting of the knobs closes such a gap.
CONTENDERS = 24


class Tuner:
    name, share = "tuner", 2.0
    under_way, will_return, trouble = (), False, None

    def __init__(self, archive: Archive, seed: int) -> None:
        self.archive, self.store, self.made = archive, archive.store, 0
        self.chance = random.Random(f"{seed} {self.store.value('SELECT max(number) FROM candidates')}")
        self.searches: dict[str, KnobSearch] = {}

    @property
    def stuck(self) -> bool:
        return self.store.first(Structure, "WHERE untried > 0") is None

    def collect(self) -> None:
        """Its proposals go straight to the queue."""

    def propose(self, hungry: bool) -> bool:
        """Only when the executor would wait: the later a setting is chosen, the more is known."""
        while hungry and (structure := self._choose()):
            parent = self.archive.candidate(structure.best)
            source = self.archive.source(parent)
            if setting := self._search(structure, source).ask():
                turned = (
                    f"{name} = {value!r}" for name, value in setting.items() if value != parent.knobs[name]
                )
                self.archive.add(program.with_knobs(source, setting), "tuner", ", ".join(turned), parent)
                self.made += 1
                return True
            with self.store.transaction():
                self.store.execute("UPDATE structures SET untried = 0 WHERE id = ?", structure.id)
        return False

    def _choose(self) -> Structure | None:
        """A few trials for each newcomer; then by nearness to the front, and against fruitless trials."""
        contenders = self.store.select(Structure, "WHERE untried > 0 ORDER BY score LIMIT ?", CONTENDERS)
        if not contenders:
            return None
        best = contenders[0].score
        young = "INDEXED BY untuned WHERE untried > 0 AND tried <= ? AND score < ? ORDER BY tried, score"
        if newcomer := self.store.first(Structure, young, FIRST_TRIALS, HOPELESS * best):
            return newcomer
        ranks: Counter[str] = Counter()
        weights = []
        for structure in contenders:  # Ranked within its language, so that each language's best is tuned.
            ranks[language := structure.cell.split()[0]] += 1
            gap = structure.score / best - 1
            weights.append(1 / (ranks[language] * (1 + 20 * gap) * (1 + (structure.stale / 20) ** 2)))
        return self.chance.choices(contenders, weights)[0]

    def _search(self, structure: Structure, source: str) -> KnobSearch:
        """The archive is the tuner's memory, so a resumed run goes on where it was."""
        search = self.searches.pop(structure.id, None)
        search = search or KnobSearch(program.knobs(source), self.chance.getrandbits(32))
        self.searches[structure.id] = search
        if len(self.searches) > 2 * CONTENDERS:
            del self.searches[next(iter(self.searches))]
        trials = "SELECT knobs_json, status, score FROM candidates WHERE structure = ? ORDER BY number"
        for knobs, status, score in self.store.rows(trials, structure.id):
            search.tell(json.loads(knobs), None if status in ("queued", "infra_error") else score or math.inf)
        return search
