"""The living part of the archive: islands, each a MAP-Elites grid of structures.

A structure has one place, that of its fastest setting, so that its knob variants crowd nothing out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from ..evaluator.protocol import Result
from ..programs import features, program
from ..programs.knobs import Knob
from ..storage.records import Candidate, Structure
from ..storage.store import Store

ISLANDS = 4
HOPELESS = 3.0  # A ratio of scores. No knob closes such a gap, and the slower has nothing to teach.
DEPTH = 3  # A cell keeps its runners-up, since tuning can move its elite to another cell.
ON_ISLAND = "JOIN residents ON structure = id WHERE island = ? ORDER BY score"


def grid_size(knobs: Mapping[str, Knob]) -> int:
    """The number of settings, up to what SQLite can hold."""
    return min(math.prod(len(knob.choices) for knob in knobs.values()), 1 << 62)


class Population:
    def __init__(self, store: Store) -> None:
        self.store = store

    def structure(self, name: str | None) -> Structure | None:
        return self.store.first(Structure, "WHERE id = ?", name)

    def elites(self, island: int | None = None) -> list[Structure]:
        """The fastest of each cell, fastest first: on one island, or over all of them."""
        if island is None:
            everywhere = "WHERE id IN (SELECT structure FROM residents) ORDER BY score"
            residents = self.store.select(Structure, everywhere)
        else:
            residents = self.store.select(Structure, ON_ISLAND, island)
        cells: dict[str, Structure] = {}
        for resident in residents:
            cells.setdefault(resident.cell, resident)
        return list(cells.values())

    def count(self, name: str) -> None:
        """One more setting of a structure is in the queue."""
        counts = "tried = tried + 1, untried = max(0, untried - 1), stale = stale + 1"
        self.store.execute(f"UPDATE structures SET {counts} WHERE id = ?", name)

    def update(self, name: str, result_of: Callable[[Candidate], Result]) -> None:
        """Bring a structure up to date with its candidates' scores."""
        store, known = self.store, self.structure(name)
        best = store.first(Candidate, "WHERE structure = ? AND score IS NOT NULL ORDER BY score", name)
        if best is None:
            store.execute("DELETE FROM structures WHERE id = ?", name)
            return
        assert best.digest and best.score
        if known and known.best == best.id:
            if known.score != best.score:
                store.save(replace(known, score=best.score))
            return
        since = "SELECT count(*) FROM candidates WHERE structure = ? AND number > ?"
        tried, stale = (
            known.tried if known else store.value(since, name, 0),
            store.value(since, name, best.number),
        )
        source = store.read_program(best.digest)
        settings = grid_size(program.knobs(source))
        cell, asked = features.cell(source, result_of(best)), known.asked if known else 0
        untried = max(0, settings - tried)
        store.save(Structure(name, best.id, best.score, cell, tried, untried, stale, asked))
        self._settle(name, cell, best.island)

    def migrate(self) -> None:
        """Each island's fastest structure also settles on the next."""
        leaders = [self.store.first(Structure, ON_ISLAND, island) for island in range(ISLANDS)]
        for island, leader in enumerate(leaders):
            if leader:
                self._settle(leader.id, leader.cell, (island + 1) % ISLANDS)

    def _settle(self, name: str, cell: str, island: int) -> None:
        self.store.execute("INSERT OR IGNORE INTO residents VALUES (?, ?)", island, name)
        neighbours = [
            other for other in self.store.select(Structure, ON_ISLAND, island) if other.cell == cell
        ]
        for evicted in neighbours[DEPTH:]:
            self.store.execute("DELETE FROM residents WHERE island = ? AND structure = ?", island, evicted.id)
